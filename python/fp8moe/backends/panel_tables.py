"""The scale and bias tables that sm90's W8A8 kernels and the Triton kernels read, in plain torch.

A matrix is cut into tiles of two 128-row panels. A gated tile pairs 128 gate rows with the same up rows; any other
tile is 256 consecutive rows. Per-row tables are in tile order, [E, tiles * 256], with zeros in the padding.

    block_scale  coarse: [E, tiles, ceil(K / 128), 4], each panel's scale and then two zeros
                 fine: [E, grid rows, 4 * ceil(K / 128)], a column for each 32 of K
    scale_row    fine only: each row's grid row
    row_scale    a further factor for each row, where there are per-row scales
    bias         if given

For sm90, MXFP8 has fp8_channel's shapes here, and its values must come from `sm90.rebasing`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8moe.backends.base import TensorSpec
from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import decode_scale, floor_to_power_of_two
from fp8moe.formats.table import GROUP, ceil_div
from fp8moe.spec.problem import Matrix

PANEL_ROWS = 128
PANELS = 2
K_BLOCK = GROUP
FINE_K_BLOCK = 32
COARSE_ENTRY = 4  # floats: 16 bytes, the least that a bulk copy moves
_SCALED_ALONG_K = ("fp8_block", "fp8_group")


def _tiles(matrix: Matrix) -> int:
    return ceil_div(matrix.part_rows, PANEL_ROWS * PANELS // matrix.parts)


def padded_rows(matrix: Matrix) -> int:
    return _tiles(matrix) * PANELS * PANEL_ROWS


def _on_panel_edges(matrix: Matrix, rows: Sequence[int]) -> bool:
    return all(row % matrix.part_rows % PANEL_ROWS == 0 for row in rows)


def _scales_each_row(matrix: Matrix, piece: QTensor, start: int, end: int) -> bool:
    """A per-tensor scale that changes inside a panel goes by row too, which is cheaper than fine mode."""
    if piece.format == "fp8_tensor":
        return not _on_panel_edges(matrix, (start, end))
    return piece.format not in _SCALED_ALONG_K


def needs_fine_scales(matrix: Matrix) -> bool:
    """Whether some panel meets more than one block scale within 128 of K."""
    return any(
        piece.grid.height != PANEL_ROWS or not _on_panel_edges(matrix, (*range(start, end, PANEL_ROWS), end))
        for piece, start, end in matrix.spans()
        if piece.format in _SCALED_ALONG_K
    )


def _common_factor(matrix: Matrix) -> Tensor:
    """[E, 1]: a power of two near an expert's largest row scale.

    It is applied along K, so that the accumulators have the size of the results and overflow no sooner.
    """
    by_row = [piece for piece, start, end in matrix.spans() if _scales_each_row(matrix, piece, start, end)]
    largest = torch.cat([piece.scale.float().reshape(matrix.experts, -1) for piece in by_row], 1).amax(1, keepdim=True)
    return floor_to_power_of_two(largest)


def vanishing_rows(matrix: Matrix) -> Tensor:
    """bool [E, rows]: those whose scale is not zero, but no normal float32 once the common factor is taken out."""
    least = _common_factor(matrix) * torch.finfo(torch.float32).tiny
    vanishing = torch.zeros((matrix.experts, matrix.rows), dtype=torch.bool, device=matrix.device)
    for piece, start, end in matrix.spans():
        if _scales_each_row(matrix, piece, start, end):
            scales = piece.scale.float().reshape(matrix.experts, -1)
            vanishing[:, start:end] = (scales > 0) & (scales < least)
    return vanishing


def _grid_rows(piece: QTensor) -> int:
    return piece.grid.shape[0] if piece.format in _SCALED_ALONG_K else 1


def _grid_shape(matrix: Matrix, k_block: int) -> tuple[int, int, int]:
    columns = ceil_div(matrix.columns, K_BLOCK) * (K_BLOCK // k_block)
    return matrix.experts, sum(_grid_rows(piece) for piece in matrix.pieces), columns


def table_specs(matrix: Matrix, fine: bool) -> list[TensorSpec]:
    """block_scale, scale_row, row_scale and bias."""

    def per_row(present: bool, dtype: torch.dtype) -> TensorSpec:
        return TensorSpec((matrix.experts, padded_rows(matrix) if present else 0), dtype)

    coarse_shape = (matrix.experts, _tiles(matrix), ceil_div(matrix.columns, K_BLOCK), COARSE_ENTRY)
    return [
        TensorSpec(_grid_shape(matrix, FINE_K_BLOCK) if fine else coarse_shape, torch.float32),
        per_row(fine, torch.int32),
        per_row(any(_scales_each_row(matrix, *span) for span in matrix.spans()), torch.float32),
        per_row(matrix.bias is not None, torch.float32),
    ]


def fill_tables(matrix: Matrix, fine: bool, tables: Sequence[Tensor]) -> None:
    """Writes every element of tensors that match `table_specs`."""
    block_scale, scale_row, row_scale, bias = tables
    if fine:
        _fill_grid(matrix, FINE_K_BLOCK, block_scale)
        scale_row.copy_(tile_order(matrix, _grid_row_of_each_row(matrix)))
    else:
        _fill_coarse(matrix, block_scale)
    if row_scale.numel():
        row_scale.copy_(tile_order(matrix, _row_scales(matrix)))
    if matrix.bias is not None:
        bias.copy_(tile_order(matrix, matrix.bias))


def tile_order(matrix: Matrix, values: Tensor) -> Tensor:
    """[n, rows] to [n, tiles * 256]."""
    tiles, rows_in_tile = _tiles(matrix), PANEL_ROWS * PANELS // matrix.parts
    by_part = values.reshape(len(values), matrix.parts, matrix.part_rows)
    padded = torch.nn.functional.pad(by_part, (0, tiles * rows_in_tile - matrix.part_rows))
    return padded.reshape(len(values), matrix.parts, tiles, rows_in_tile).transpose(1, 2).flatten(1)


def _fill_grid(matrix: Matrix, k_block: int, grid: Tensor) -> None:
    """Stacks the pieces' scale grids, with a column for each `k_block` of K."""
    columns = ceil_div(matrix.columns, k_block)
    grid.zero_()
    targets = grid[:, :, :columns].split([_grid_rows(piece) for piece in matrix.pieces], 1)
    for (piece, start, end), target in zip(matrix.spans(), targets, strict=True):
        if piece.format in _SCALED_ALONG_K:
            repeats = piece.grid.width // k_block
            target.copy_(decode_scale(piece.scale).repeat_interleave(repeats, 2)[:, :, :columns])
        elif _scales_each_row(matrix, piece, start, end):
            target.copy_(_common_factor(matrix)[:, :, None])
        else:
            target.copy_(piece.scale[:, None, None])


def _grid_row_of_each_row(matrix: Matrix) -> Tensor:
    """[1, rows]."""
    first, indices = 0, []
    for piece in matrix.pieces:
        height = piece.grid.height if piece.format in _SCALED_ALONG_K else piece.shape[1]
        indices.append(first + torch.arange(piece.shape[1], device=matrix.device) // height)
        first += _grid_rows(piece)
    return torch.cat(indices)[None]


def _fill_coarse(matrix: Matrix, block_scale: Tensor) -> None:
    grid = block_scale.new_empty(_grid_shape(matrix, K_BLOCK))
    _fill_grid(matrix, K_BLOCK, grid)
    # A leading row of zeros serves a panel that is all padding.
    grid = torch.nn.functional.pad(grid, (0, 0, 1, 0))
    panel_grid_rows = tile_order(matrix, _grid_row_of_each_row(matrix) + 1)[0, ::PANEL_ROWS]
    block_scale.zero_()
    for panel in range(PANELS):
        block_scale[..., panel] = grid[:, panel_grid_rows[panel::PANELS]]


def _row_scales(matrix: Matrix) -> Tensor:
    scales = torch.ones((matrix.experts, matrix.rows), dtype=torch.float32, device=matrix.device)
    for piece, start, end in matrix.spans():
        if _scales_each_row(matrix, piece, start, end):
            scales[:, start:end] = piece.scale.float().reshape(matrix.experts, -1) / _common_factor(matrix)
    return scales
