"""The integers that travel with packed tensors and tell an op how to read them."""

import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from fp8moe.spec.activation import KINDS, OPTIONS, Activation

BACKEND_IDS = ("reference", "sm90", "sm80", "triton")


class Flags(enum.IntFlag):
    NONE = 0
    BATCH_INVARIANT = 1
    FINE_SCALES = 2  # sm90
    ROUND_ACTIVATIONS = 4  # reference
    WEIGHT_ONLY = 8  # sm90: the kernels with 16-bit activations
    STAGED_INTERMEDIATE = 16  # triton: a kernel of its own quantizes the intermediate values
    FORCED_DENSE = 32  # for tests and tuning: the last integers are a ForcedDense of csrc/dense/arguments.h


@dataclass(frozen=True)
class Descriptor:
    """The C++ bindings read the encoded fields by position."""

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
            int(self.flags),
            *map(_to_bits, (OPTIONS | self.activation.options).values()),
            *self.extra,
        ]

    @classmethod
    def decode(cls, values: Sequence[int]) -> "Descriptor":
        try:
            backend_id, experts, output_width, input_width, intermediate, kind_id, flags, *rest = values
            backend, kind = BACKEND_IDS[backend_id], list(KINDS)[kind_id]
            stored = dict(zip(OPTIONS, map(_from_bits, rest[: len(OPTIONS)]), strict=True))
        except (ValueError, IndexError, struct.error):
            raise ValueError(f"descriptor: expected one made by a pack op, got {list(values)}") from None
        defaults = KINDS[kind].defaults
        options = {name: stored[name] for name in defaults if defaults[name] or stored[name] != OPTIONS[name]}
        activation, extra = Activation(kind, **options), tuple(rest[len(OPTIONS) :])
        return cls(backend, experts, output_width, input_width, intermediate, activation, Flags(flags), extra)


def _to_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def _from_bits(bits: int) -> float:
    return float(struct.unpack("<f", struct.pack("<I", bits))[0])
