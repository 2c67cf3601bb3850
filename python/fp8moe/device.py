"""What a GPU is. Asked on first use, since asking initialises CUDA."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} (capability {self.capability[0]}.{self.capability[1]})"


@functools.cache
def describe(device: torch.device) -> Gpu | None:
    """None for anything but a CUDA device."""
    if device.type != "cuda":
        return None
    return Gpu(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))
