"""What dispatch needs from a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fp8moe.descriptor import Descriptor
from fp8moe.problem import Problem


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


class Backend(Protocol):
    name: str

    def refusals(self, problem: Problem, forced: bool) -> list[str]:
        """Everything that keeps this back end from taking the problem, each with its remedy."""

    def layout(self, problem: Problem) -> Layout:
        """Depends on shapes, formats and options, never on values."""

    def pack(self, problem: Problem, packed: Sequence[Tensor]) -> None:
        """Writes every element of tensors that match `layout(problem)`."""

    def workspace_bytes(self, descriptor: Descriptor, tokens: int, top_k: int) -> int:
        """Never shrinks as `tokens` grows."""

    def summary(self, problem: Problem) -> str:
        """How the packed operand will run, for `explain()`."""
