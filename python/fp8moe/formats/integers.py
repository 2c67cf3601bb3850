"""INT4 codes: unsigned nibbles, two a byte with the even column in the low one."""

import torch
from torch import Tensor

from fp8moe.formats.minifloats import CodeType
from fp8moe.formats.nibbles import pack_nibbles, unpack_nibbles

INT4_LAST_CODE = 15
INT4_MIDPOINT = 8  # the zero point of weights that store none
INT4_LAST_ZERO_POINT = 16  # GPTQ stores z - 1 in a nibble


def _encode(values: Tensor) -> Tensor:
    """Rounds to nearest even and saturates. NaN becomes 0."""
    codes = values.nan_to_num(0.0).round_().add_(INT4_MIDPOINT).clamp_(0, INT4_LAST_CODE).to(torch.uint8)
    return pack_nibbles(codes)


def _decode(packed: Tensor) -> Tensor:
    return unpack_nibbles(packed).float().sub_(INT4_MIDPOINT)


INT4_CODES = CodeType("int4", 4, torch.uint8, INT4_LAST_CODE - INT4_MIDPOINT, _encode, _decode)
