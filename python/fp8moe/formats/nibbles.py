"""How every 4-bit format holds its codes: two a byte, with the even column in the low nibble."""

import torch
from torch import Tensor


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
