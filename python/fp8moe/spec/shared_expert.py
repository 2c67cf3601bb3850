"""How a layer's packed tensors and descriptor hold a shared expert too."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fp8moe.spec.arguments import MAX_TOP_K
from fp8moe.spec.descriptor import Descriptor, Flags


class SharedLayout(NamedTuple):
    """The routed experts' tensors come first, then the shared expert's, and then the gate if there is one.

    A folded shared expert has no tensors of its own. It is cut into slices as wide as a routed expert, which follow
    those in their tensors, so that one launch runs both.
    """

    routed: Descriptor
    shared: Descriptor  # its experts are the slices
    routed_tensors: int
    is_folded: bool
    has_gate: bool

    @classmethod
    def of(cls, descriptor: Descriptor) -> "SharedLayout":
        routed_tensors, is_folded, has_gate, length, *rest = descriptor.extra
        flags = descriptor.flags & ~Flags.SHARED_EXPERT
        routed = dataclasses.replace(descriptor, flags=flags, extra=tuple(rest[length:]))
        return cls(routed, Descriptor.decode(rest[:length]), routed_tensors, bool(is_folded), bool(has_gate))

    def descriptor(self) -> Descriptor:
        shared = self.shared.encode()
        extra = (self.routed_tensors, int(self.is_folded), int(self.has_gate), len(shared), *shared, *self.routed.extra)
        return dataclasses.replace(self.routed, flags=self.routed.flags | Flags.SHARED_EXPERT, extra=extra)

    @property
    def folded(self) -> Descriptor:
        return dataclasses.replace(self.routed, experts=self.routed.experts + self.shared.experts)

    def has_slots_after(self, top_k: int) -> bool:
        """Whether a token can name the slices as well as `top_k` routed experts."""
        return self.is_folded and top_k + self.shared.experts <= MAX_TOP_K

    def first_tensors(self, packed: Sequence[Tensor]) -> list[Tensor]:
        return list(packed[: self.routed_tensors])

    def tensors_of_routed(self, packed: Sequence[Tensor]) -> list[Tensor]:
        return [tensor[: self.routed.experts] for tensor in self.first_tensors(packed)]

    def tensors_of_shared(self, packed: Sequence[Tensor]) -> list[Tensor]:
        if self.is_folded:
            return [tensor[self.routed.experts :] for tensor in self.first_tensors(packed)]
        return list(packed[self.routed_tensors : len(packed) - self.has_gate])

    def gate(self, packed: Sequence[Tensor]) -> Tensor | None:
        return packed[-1] if self.has_gate else None
