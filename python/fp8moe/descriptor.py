"""The integers that travel with packed tensors and tell an op how to read them."""

import enum
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from fp8moe.activation import KINDS, Activation

BACKEND_IDS = ("reference", "sm90", "sm80", "triton")


class Flags(enum.IntFlag):
    NONE = 0
    BATCH_INVARIANT = 1
    FINE_SCALES = 2  # sm90
    ROUND_ACTIVATIONS = 4  # reference
    ROW_SCALES_ONLY = 8  # sm90: no scale of w13 changes along K
    WEIGHT_ONLY = 16  # sm90: the kernels with 16-bit activations
    STAGED_HIDDEN = 32  # triton: a kernel of its own quantizes the hidden values
    FORCED_DENSE = 64  # for tests and tuning: the last integers are a ForcedDense of csrc/dense/arguments.h


@dataclass(frozen=True)
class Descriptor:
    """The C++ bindings read the encoded fields by position, so new ones go at the end."""

    backend: str
    experts: int
    output_width: int
    input_width: int
    intermediate: int  # 0 for a plain weight
    activation: Activation
    flags: Flags
    extra: tuple[int, ...] = ()  # the back end's own

    @property
    def rounds_activations(self) -> bool:
        """Whether the kernels multiply in 8 or 4 bits."""
        if self.backend == "sm90":
            return Flags.WEIGHT_ONLY not in self.flags
        return self.backend == "triton" or Flags.ROUND_ACTIVATIONS in self.flags

    def encode(self) -> list[int]:
        return [
            BACKEND_IDS.index(self.backend),
            self.experts,
            self.output_width,
            self.input_width,
            self.intermediate,
            list(KINDS).index(self.activation.kind),
            _to_bits(self.activation.limit or math.inf),
            _to_bits(self.activation.alpha or 1.0),
            int(self.flags),
            *self.extra,
        ]

    @classmethod
    def decode(cls, values: Sequence[int]) -> "Descriptor":
        try:
            backend_id, experts, output_width, input_width, intermediate, kind_id, limit, alpha, flags, *extra = values
            backend, kind = BACKEND_IDS[backend_id], list(KINDS)[kind_id]
            stored = {"limit": _from_bits(limit), "alpha": _from_bits(alpha)}
        except (ValueError, IndexError, struct.error):
            raise ValueError(f"descriptor: expected one made by a pack op, got {list(values)}") from None
        activation = Activation(kind, **{name: stored[name] for name in KINDS[kind] if stored[name] != math.inf})
        return cls(backend, experts, output_width, input_width, intermediate, activation, Flags(flags), tuple(extra))


def _to_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def _from_bits(bits: int) -> float:
    return float(struct.unpack("<f", struct.pack("<I", bits))[0])
