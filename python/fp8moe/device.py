"""What a GPU is. Asked on first use, since asking initialises CUDA."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most that a block can opt in to

    @property
    def arch(self) -> int:
        """What follows sm_ in its name."""
        return 10 * self.capability[0] + self.capability[1]

    def __str__(self) -> str:
        return f"{self.name} (capability {self.capability[0]}.{self.capability[1]})"


@functools.cache
def describe(device: torch.device) -> Gpu | None:
    """None for anything but a CUDA device."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stubs omit it
    return Gpu(properties.name, (properties.major, properties.minor), shared_bytes)


def accepted_gpu(device: torch.device) -> Gpu:
    """For code that runs after a back end's refusals, which turn away any other device."""
    gpu = describe(device)
    assert gpu is not None
    return gpu
