"""The integers that travel with packed tensors and tell an op how to read them."""

import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp8moe.spec.activation import KINDS, OPTIONS, Activation


class KernelFamily(enum.IntEnum):
    """Kernels that read one packed layout. A back end has one family or several."""

    REFERENCE = 0
    SM90_W8A8 = enum.auto()
    SM90_WEIGHT_ONLY = enum.auto()
    SM80 = enum.auto()
    TRITON = enum.auto()
    SM90_W4A8 = enum.auto()

    @property
    def label(self) -> str:
        return self.name.lower()


class Flags(enum.IntFlag):
    NONE = 0
    BATCH_INVARIANT = enum.auto()
    ROUNDS_ACTIVATIONS = enum.auto()  # the kernels multiply in 8 or 4 bits
    FINE_SCALES = enum.auto()  # sm90
    STAGED_INTERMEDIATE = enum.auto()  # triton: a kernel of its own quantizes the intermediate values
    FORCED_DENSE = enum.auto()  # the last integers are a ForcedDense
    SHARED_EXPERT = enum.auto()  # the extra integers are a SharedLayout


class ForcedDense(NamedTuple):
    """For tests and tuning. A field that is not -1 overrides the dense schedule's choice, as far as the call allows."""

    is_dense: int = -1
    most_tile_rows: int = -1
    splits: int = -1
    log2_parts: int = -1  # sm80
    stages: int = -1  # sm90
    tile_columns: int = -1  # of the persistent kernel, which this selects


_SIZES = ("experts", "output_width", "input_width", "intermediate_size")
FIELDS = ("family", *_SIZES, "flags", "activation", *OPTIONS)  # as encoded; the extra integers follow


@dataclass(frozen=True)
class Descriptor:
    family: KernelFamily
    experts: int
    output_width: int
    input_width: int
    intermediate_size: int  # 0 for a plain weight
    activation: Activation
    flags: Flags
    extra: tuple[int, ...] = ()  # the family's own

    @property
    def rounds_activations(self) -> bool:
        return Flags.ROUNDS_ACTIVATIONS in self.flags

    @property
    def has_shared_expert(self) -> bool:
        return Flags.SHARED_EXPERT in self.flags

    def encode(self) -> list[int]:
        fields = {name: getattr(self, name) for name in _SIZES}
        fields |= {"family": int(self.family), "flags": int(self.flags)}
        fields["activation"] = list(KINDS).index(self.activation.kind)
        fields |= {name: _to_bits(value) for name, value in (OPTIONS | self.activation.options).items()}
        return [*(fields[name] for name in FIELDS), *self.extra]

    @classmethod
    def decode(cls, values: Sequence[int]) -> "Descriptor":
        try:
            fields = dict(zip(FIELDS, values[: len(FIELDS)], strict=True))
            family, kind = KernelFamily(fields["family"]), list(KINDS)[fields["activation"]]
            stored = {name: _from_bits(fields[name]) for name in OPTIONS}
        except (ValueError, IndexError, struct.error):
            raise ValueError(f"descriptor: expected one made by a pack op, got {list(values)}") from None
        defaults = KINDS[kind].defaults
        options = {name: stored[name] for name in defaults if defaults[name] or stored[name] != OPTIONS[name]}
        return cls(
            family,
            **{name: fields[name] for name in _SIZES},
            activation=Activation(kind, **options),
            flags=Flags(fields["flags"]),
            extra=tuple(values[len(FIELDS) :]),
        )


def _to_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def _from_bits(bits: int) -> float:
    return float(struct.unpack("<f", struct.pack("<I", bits))[0])
