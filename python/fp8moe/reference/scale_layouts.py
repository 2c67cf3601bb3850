"""The layouts of scales. Each function fills its last arguments, and none reads a value on the host."""

import torch
from torch import Tensor
from torch.nn import functional

from fp8moe.formats.minifloats import decode_scale, encode_e8m0, unify_nans_
from fp8moe.formats.table import SWIZZLE_COLUMNS, SWIZZLE_ROWS, ceil_div, round_up

_LINES = 32  # of 16 bytes in a tile


def _tiles(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, SWIZZLE_ROWS), ceil_div(columns, SWIZZLE_COLUMNS)


def swizzle(plain: Tensor, swizzled: Tensor) -> None:
    *batch, rows, columns = plain.shape
    down, across = _tiles(rows, columns)
    padded = plain.new_zeros(*batch, down * SWIZZLE_ROWS, across * SWIZZLE_COLUMNS)
    padded[..., :rows, :columns] = plain
    tiles = padded.view(*batch, down, SWIZZLE_ROWS // _LINES, _LINES, across, SWIZZLE_COLUMNS)
    swizzled.copy_(tiles.transpose(-4, -2).flatten(-5))


def unswizzle(swizzled: Tensor, plain: Tensor) -> None:
    rows, columns = plain.shape[-2:]
    tiles = swizzled.unflatten(-1, (*_tiles(rows, columns), _LINES, SWIZZLE_ROWS // _LINES, SWIZZLE_COLUMNS))
    plain.copy_(tiles.transpose(-4, -2).flatten(-2).flatten(-4, -2)[..., :rows, :columns])


def swizzle_experts(plain: Tensor, counts: Tensor, swizzled: Tensor, starts: Tensor) -> None:
    rows, columns = plain.shape
    plain_starts = functional.pad(counts.clamp(min=0).cumsum(0).clamp(max=rows), (1, 0))
    padded_counts = (plain_starts.diff() + SWIZZLE_ROWS - 1) // SWIZZLE_ROWS * SWIZZLE_ROWS
    starts.copy_(functional.pad(padded_counts.cumsum(0), (1, 0)))
    if not columns:
        return
    # Rows that no expert owns go to one spare row.
    spare = len(swizzled) // round_up(columns, SWIZZLE_COLUMNS)
    row = torch.arange(rows, device=plain.device)
    expert = torch.searchsorted(plain_starts, row, right=True) - 1
    padded = plain.new_zeros(spare + 1, columns)
    padded[(row - plain_starts[expert] + starts[expert]).masked_fill(expert == len(counts), spare)] = plain
    swizzle(padded[:spare], swizzled)


def transpose(scale: Tensor, rows: int, height: int, out: Tensor) -> None:
    """`out` is [..., words, padded rows]: float32 scales, or int32 that hold the exponents of four."""
    words = unify_nans_(decode_scale(scale).repeat_interleave(height, -2)[..., :rows, :])
    if out.dtype == torch.int32:
        exponents = out.new_zeros(*words.shape[:-1], out.shape[-2] * 4)
        exponents[..., : words.shape[-1]] = encode_e8m0(words)
        words = (
            exponents[..., 0::4] | exponents[..., 1::4] << 8 | exponents[..., 2::4] << 16 | exponents[..., 3::4] << 24
        )
    out.zero_()[..., :rows] = words.mT
