"""What preparing needs from a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fp8moe.runtime import binary, device
from fp8moe.spec.descriptor import Descriptor, KernelFamily
from fp8moe.spec.problem import Problem


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Layout:
    """A packed operand without its values. Weights with equal layouts can replace each other in place."""

    descriptor: Descriptor
    tensors: tuple[TensorSpec, ...]

    def allocate(self, device: torch.device) -> list[Tensor]:
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.tensors]


@dataclass(frozen=True)
class Packing:
    """How one problem's weights will be packed. It refers to them, so it must not be kept."""

    layout: Layout
    summary: str  # which kernels will run, and why
    write: Callable[[Sequence[Tensor]], None]  # fills every element of tensors that match the layout


class Backend(Protocol):
    name: str

    @property
    def families(self) -> tuple[KernelFamily, ...]:
        """Those that its descriptors name."""

    def refusals(self, problem: Problem, forced: bool) -> list[str]:
        """Everything that keeps this back end from taking the problem, each with its remedy."""

    def rounds_activations(self, problem: Problem) -> bool:
        """Whether it multiplies in 8 or 4 bits, as far as is known without the values."""

    def values_choose_layout(self, problem: Problem) -> bool:
        """Whether other weights of these shapes and formats might pack differently."""

    def load_kernels(self, problem: Problem) -> None:
        """Compiles the kernels that are not in the binary, and raises if they cannot serve the GPU."""

    def layout(self, problem: Problem) -> Layout:
        """For callers that have no values. Raises where the values would choose."""

    def plan(self, problem: Problem, current: Layout | None = None) -> Packing:
        """May read the values, which have passed validation. Keeps the `current` layout if it can hold them."""

    def workspace_bytes(self, descriptor: Descriptor, tokens: int, top_k: int) -> int:
        """Never shrinks as `tokens` grows."""


def native_workspace_bytes(descriptor: Descriptor, tokens: int, top_k: int) -> int:
    return int(torch.ops.fp8moe._workspace_bytes.default(descriptor.encode(), tokens, top_k))


def family_refusals(gpu: device.Gpu, family: KernelFamily) -> list[str]:
    """A developer's build may have only some families."""
    build = binary.describe()
    if gpu.is_imagined or isinstance(build, str) or not build.omitted_families >> family & 1:
        return []
    return [f"the {family.label} kernels were left out of this build; rebuild fp8moe without FP8MOE_FAMILIES"]
