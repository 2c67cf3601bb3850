"""Conversions between float32 and the narrow number types: e4m3, e2m1 and e8m0."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8moe.formats.nibbles import pack_nibbles, unpack_nibbles

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
BYTE_SCALE_DTYPES = (torch.uint8, E8M0, E4M3)
E4M3_MAX = 448.0
E2M1_MAX = 6.0
E8M0_BIAS = 127
E8M0_NAN = 255
_FLOAT32_MANTISSA_BITS = 23


def encode_e4m3(values: Tensor) -> Tensor:
    """Rounds to nearest even and saturates, where torch's own cast may overflow to NaN. Every NaN gets one code."""
    codes = values.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3).view(torch.uint8)
    return codes.sub_(codes.clone().eq_(0xFF), alpha=0x80).view(E4M3)  # several times faster than masked_fill


def is_e4m3_nan(data: Tensor) -> Tensor:
    return (data.view(torch.uint8) | 0x80).eq_(0xFF)


def encode_e2m1(values: Tensor) -> Tensor:
    """Rounds to nearest even, saturates, and packs two values a byte with the even column in the low nibble.

    A zero keeps its sign, and NaN becomes +0.
    """
    size = values.abs().nan_to_num(0.0).clamp(max=E2M1_MAX)
    # The spacing is 0.5 below 2, 1 below 4, and 2 above.
    codes = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    codes = codes.to(torch.uint8) | ((values.signbit() & ~values.isnan()).to(torch.uint8) << 3)
    return pack_nibbles(codes)


@functools.cache
def _table(decode: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
    """What each byte decodes to, as one integer."""
    values = decode(torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype))
    return values.view(torch.int32 if len(values) == 256 else torch.int64)


def _decode_e2m1(packed: Tensor) -> Tensor:
    codes = unpack_nibbles(packed)
    index = (codes & 7).float()
    size = torch.maximum(index / 2, torch.maximum(index - 2, 2 * index - 8))
    return torch.where(codes >= 8, -size, size)


@dataclass(frozen=True)
class CodeType:
    """The numbers that a format's data holds. A dtype does not say: any packed type is uint8."""

    name: str
    bits: int
    dtype: torch.dtype
    largest: float
    encode: Callable[[Tensor], Tensor]
    to_float: Callable[[Tensor], Tensor]
    is_nan: Callable[[Tensor], Tensor] | None = None

    def decode(self, data: Tensor) -> Tensor:
        """As float32. On the CPU a table is four times faster than torch's cast."""
        if data.device.type != "cpu":
            return self.to_float(data)
        values = _table(self.to_float, self.dtype).index_select(0, data.view(torch.uint8).int().flatten())
        return values.view(data.shape).view(torch.float32)


E4M3_CODES, E2M1_CODES = CODE_TYPES = (
    CodeType("e4m3", 8, E4M3, E4M3_MAX, encode_e4m3, Tensor.float, is_e4m3_nan),
    CodeType("e2m1", 4, torch.uint8, E2M1_MAX, encode_e2m1, _decode_e2m1),
)


def decode_e8m0(data: Tensor) -> Tensor:
    """2^(byte - 127), built from bits so that it is exact on every device."""
    byte = data.view(torch.uint8).int()
    subnormal_bits = 1 << (_FLOAT32_MANTISSA_BITS - 1)
    powers = (byte << _FLOAT32_MANTISSA_BITS).clamp(min=subnormal_bits).view(torch.float32)
    return powers.masked_fill(byte == E8M0_NAN, torch.nan)


def encode_e8m0(values: Tensor) -> Tensor:
    """The bytes of float32 powers of two, with byte 0 for zero too. Any other value becomes NaN."""
    bits = values.view(torch.int32)
    byte = (bits >> _FLOAT32_MANTISSA_BITS & 0xFF).to(torch.uint8)
    return byte.masked_fill((bits != 0) & (bits != decode_e8m0(byte).view(torch.int32)), E8M0_NAN)


def floor_to_power_of_two(values: Tensor) -> Tensor:
    """For float32 that is not negative. The result is at least the smallest normal number, so it can be divided by."""
    exponent_only = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    return exponent_only.clamp(min=torch.finfo(torch.float32).tiny)


def unify_nans_(values: Tensor) -> Tensor:
    """Gives every NaN the bits that a GPU's arithmetic gives it. Those of a CPU depend on the operands."""
    if values.device.type == "cpu" and not values.sum().isnan():  # far quicker than the fill
        return values
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()]
    values.view(integers).masked_fill_(values.isnan(), torch.iinfo(integers).max)
    return values


def decode_scale(scale: Tensor) -> Tensor:
    """A scale of any stored type as float32. Plain bytes are e8m0."""
    return decode_e8m0(scale) if scale.dtype in (torch.uint8, E8M0) else scale.float()
