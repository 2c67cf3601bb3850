"""The operand of the Triton kernels. Each matrix packs as six tensors, and absent ones are [E, 0].

    codes            [E, steps, rows, bytes]: what one step along K reads of a tile is contiguous. Rows are in the
                     order of `panel_tables`, without the last panel's padding. K is padded to 128 with zeros.
    swizzled scales  the one-byte scales of the padded matrix, in the 128x4 layout

The other four are those of `panel_tables`. With one-byte scales only the last two are used: NVFP4's global scale, and
the bias.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8moe.backends import panel_tables
from fp8moe.backends.base import TensorSpec
from fp8moe.backends.panel_tables import tile_order
from fp8moe.backends.triton.variants import FP8_FINE, NVFP4, Mainloop
from fp8moe.formats.table import GROUP, round_up
from fp8moe.runtime import ops
from fp8moe.spec.problem import Matrix, Problem

_BATCH_VALUES = 1 << 22  # packing copies this much at a time, or one expert


def tensor_specs(problem: Problem, mainloops: Sequence[Mainloop]) -> tuple[TensorSpec, ...]:
    return tuple(spec for pair in zip(problem.matrices, mainloops, strict=True) for spec in _matrix_specs(*pair))


def pack(problem: Problem, mainloops: Sequence[Mainloop], packed: Sequence[Tensor]) -> None:
    per_matrix = len(packed) // len(mainloops)
    for i, (matrix, mainloop) in enumerate(zip(problem.matrices, mainloops, strict=True)):
        codes, swizzled, *tables = packed[i * per_matrix : (i + 1) * per_matrix]
        places = _places(matrix)
        batch = max(1, _BATCH_VALUES // (matrix.rows * matrix.columns))
        for experts in (slice(first, first + batch) for first in range(0, matrix.experts, batch)):
            _pack_codes(matrix, experts, places, codes[experts])
            if mainloop.scale_width:
                _pack_scales(matrix, experts, places, swizzled[experts])
        if mainloop.scale_width:
            _fill_row_tables(matrix, *tables[2:])
        else:
            panel_tables.fill_tables(matrix, mainloop == FP8_FINE, tables)


def _matrix_specs(matrix: Matrix, mainloop: Mainloop) -> list[TensorSpec]:
    def flat(size: int, dtype: torch.dtype) -> TensorSpec:
        return TensorSpec((matrix.experts, size), dtype)

    depth, padded_rows = round_up(matrix.columns, GROUP), panel_tables.padded_rows(matrix)
    rows = padded_rows // 2 + matrix.part_rows if matrix.gated else matrix.rows
    codes = TensorSpec((matrix.experts, depth // mainloop.depth, rows, mainloop.step_bytes), torch.uint8)
    if not mainloop.scale_width:
        return [codes, flat(0, torch.uint8), *panel_tables.table_specs(matrix, mainloop == FP8_FINE)]
    return [
        codes,
        flat(padded_rows * depth // mainloop.scale_width, torch.uint8),
        flat(0, torch.float32),
        flat(0, torch.int32),
        flat(padded_rows if mainloop == NVFP4 else 0, torch.float32),
        flat(0 if matrix.bias is None else padded_rows, torch.float32),
    ]


def _places(matrix: Matrix) -> Tensor:
    """Where each row goes in tile order."""
    numbers = torch.arange(1, matrix.rows + 1, device=matrix.device)  # from 1, so that the padding sorts first
    return tile_order(matrix, numbers[None])[0].argsort()[-matrix.rows :]


def _pack_codes(matrix: Matrix, experts: slice, places: Tensor, codes: Tensor) -> None:
    codes.zero_()
    by_row, step_bytes = codes.transpose(1, 2), codes.shape[3]
    for piece, start, end in matrix.spans():
        data = piece.data.view(torch.uint8)[experts]
        steps, rest = divmod(data.shape[2], step_bytes)
        by_row[:, places[start:end], :steps] = data[..., : steps * step_bytes].unflatten(2, (steps, step_bytes))
        if rest:
            by_row[:, places[start:end], steps, :rest] = data[..., -rest:]


def _pack_scales(matrix: Matrix, experts: slice, places: Tensor, swizzled: Tensor) -> None:
    plain = torch.zeros_like(swizzled).unflatten(1, (panel_tables.padded_rows(matrix), -1))
    for piece, start, end in matrix.spans():
        plain[:, places[start:end], : piece.scale.shape[2]] = piece.scale.view(torch.uint8)[experts]
    swizzled.copy_(ops.swizzle_scales(plain))


def _fill_row_tables(matrix: Matrix, row_scale: Tensor, bias: Tensor) -> None:
    by_piece = [p.global_scale[:, None].expand(p.shape[:2]) for p in matrix.pieces if p.global_scale is not None]
    if by_piece:
        row_scale.copy_(tile_order(matrix, torch.cat(by_piece, 1)))
    if matrix.bias is not None:
        bias.copy_(tile_order(matrix, matrix.bias))
