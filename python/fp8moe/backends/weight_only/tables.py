"""The scales and the bias that the weight-only kernels read, in plain torch.

Per-row tables are [E, slabs, 8, 4], with zeros in the padding: a thread's four rows are adjacent. They are
consecutive rows of a plain matrix, and (gate, up, gate, up) for two columns of a gated one.

    row_scale  a factor for each row's sum; [E, slabs, 1, 4] where it cannot differ between threads
               MX formats and INT4: a byte for each row, which the binary chooses
    bias       [E, 0] if there is none
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8moe.backends.base import TensorSpec
from fp8moe.backends.weight_only import decoders
from fp8moe.backends.weight_only.decoders import BYTE_ROW_SCALES, FLOAT_GRIDS, FP8, SLAB_ROWS, Decoder
from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import decode_scale, floor_to_power_of_two
from fp8moe.formats.table import ceil_div
from fp8moe.spec.problem import Matrix

THREAD_ROWS = 4
ROW_GROUPS = SLAB_ROWS // THREAD_ROWS

# Experts with fewer rows and scales than this are packed several at a time, to save launches.
_BATCH_ELEMENTS = 1 << 16


def slabs(matrix: Matrix) -> int:
    return ceil_div(matrix.part_rows, SLAB_ROWS // matrix.parts)


def table_specs(matrix: Matrix, decoder: Decoder) -> list[TensorSpec]:
    """row_scale and bias."""
    per_row = (matrix.experts, slabs(matrix), ROW_GROUPS, THREAD_ROWS)
    if decoder in BYTE_ROW_SCALES:
        row_scale = TensorSpec(per_row, torch.uint8)
    elif decoders.on_slab_edges(matrix, [_factor_height(piece) for piece in matrix.pieces]):
        row_scale = TensorSpec((matrix.experts, slabs(matrix), 1, THREAD_ROWS), torch.float32)
    else:
        row_scale = TensorSpec(per_row, torch.float32)
    return [row_scale, TensorSpec((matrix.experts, 0) if matrix.bias is None else per_row, torch.float32)]


def expert_batches(matrix: Matrix) -> list[slice]:
    """Slices of the expert axis whose float32 temporaries stay small."""
    elements = matrix.rows + sum(piece.scale.numel() for piece in matrix.pieces) // matrix.experts
    step = max(1, _BATCH_ELEMENTS // elements)
    return [slice(first, first + step) for first in range(0, matrix.experts, step)]


def fill_tables(matrix: Matrix, decoder: Decoder, experts: slice, tables: Sequence[Tensor]) -> None:
    """Writes every element of these experts, in tensors that match `table_specs`."""
    row_scale, bias = tables
    if decoder in BYTE_ROW_SCALES:
        row_scale[experts] = 0
    else:
        factors = torch.cat([_row_factors(piece, experts) for piece in matrix.pieces], 1)
        row_scale[experts] = _slab_order(matrix, factors)[:, :, : row_scale.shape[2]]
    if matrix.bias is not None:
        bias[experts] = _slab_order(matrix, matrix.bias[experts])


def block_scales(piece: QTensor, decoder: Decoder, experts: slice) -> Tensor | None:
    """What the binary packs beside a piece's values. With the row's factor, it makes up the piece's scale."""
    scale = piece.scale[experts]
    if decoder is FP8:
        return None
    if decoder.record_bytes:
        return scale.float()
    if decoder not in FLOAT_GRIDS:
        return scale.view(torch.uint8)
    if piece.format in FP8.formats:
        return scale.new_ones((len(scale), 1, 1), dtype=torch.float32)
    grid = decode_scale(scale)
    return grid / _grid_factors(grid)


def _grid_factors(grid: Tensor) -> Tensor:
    """[n, grid rows, 1]. Dividing by these is exact and leaves scales under 2, whatever their own range."""
    return floor_to_power_of_two(grid.amax(2, keepdim=True))


def _factor_height(piece: QTensor) -> int:
    """How many rows share a factor."""
    return piece.grid.height if piece.global_scale is None else piece.shape[1]


def _row_factors(piece: QTensor, experts: slice) -> Tensor:
    """[n, the piece's rows]."""
    factors = decode_scale((piece.scale if piece.global_scale is None else piece.global_scale)[experts])
    if piece.format in ("fp8_block", "fp8_group"):
        factors = _grid_factors(factors)
    return factors.reshape(len(factors), -1).repeat_interleave(_factor_height(piece), 1)[:, : piece.shape[1]]


def _slab_order(matrix: Matrix, values: Tensor) -> Tensor:
    """[n, rows] to [n, slabs, 8, 4]."""
    by_part = values.reshape(len(values), matrix.parts, matrix.part_rows)
    padded = torch.nn.functional.pad(by_part, (0, -matrix.part_rows % (SLAB_ROWS // matrix.parts)))
    return padded.transpose(1, 2).reshape(len(values), -1, ROW_GROUPS, THREAD_ROWS)
