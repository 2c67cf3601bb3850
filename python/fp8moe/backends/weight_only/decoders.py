"""The weight-only kernels' decoders, and which one reads a matrix.

A matrix is cut into slabs of 32 rows and chunks of 64 columns. A gated slab holds 16 gate rows and the same up rows.
The values of one slab and chunk, with their scales, are a block. INT4's scales lie apart, in a record for each slab and
group.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fp8moe.formats import QTensor
from fp8moe.formats.table import round_up
from fp8moe.spec.problem import Matrix

SLAB_ROWS = 32
CHUNK_COLUMNS = 64
SCALE_COLUMNS = 32  # the unit of a scale period


class Decoder(NamedTuple):
    name: str
    block_bytes: int
    formats: tuple[str, ...]
    record_bytes: int = 0


FP8 = Decoder("fp8", 2048, ("fp8_tensor", "fp8_channel"))
FP8_BLOCKS = Decoder("fp8_blocks", 2048 + 32, (*FP8.formats, "fp8_block"))
FP8_ROW_BLOCKS = Decoder("fp8_row_blocks", 2048 + 256, (*FP8_BLOCKS.formats, "fp8_group"))
MXFP8 = Decoder("mxfp8", 2048 + 64, ("mxfp8",))
NVFP4 = Decoder("nvfp4", 1024 + 128, ("nvfp4",))
MXFP4 = Decoder("mxfp4", 1024 + 64, ("mxfp4",))
# sm90's W4A8 kernels read only this one, and its weight-only kernels read it more slowly.
MXFP4_INDEXED = MXFP4._replace(name="mxfp4_indexed")
INT4 = Decoder("int4", 1024, ("int4",), 64)
INT4_ZERO_POINTS = Decoder("int4_zero_points", 1024, ("int4",), 128)

# Of two that take the same formats, the faster comes first.
DECODERS = (FP8, FP8_BLOCKS, FP8_ROW_BLOCKS, MXFP8, NVFP4, MXFP4, MXFP4_INDEXED, INT4, INT4_ZERO_POINTS)
FLOAT_GRIDS = (FP8_BLOCKS, FP8_ROW_BLOCKS)
BYTE_ROW_SCALES = (MXFP8, MXFP4, MXFP4_INDEXED, INT4, INT4_ZERO_POINTS)


def candidates(matrix: Matrix) -> list[Decoder]:
    """The decoders that take the format of every piece."""
    return [decoder for decoder in DECODERS if all(piece.format in decoder.formats for piece in matrix.pieces)]


def choose(matrix: Matrix) -> Decoder:
    """The fastest decoder for a matrix that has candidates."""
    decoder = candidates(matrix)[0]
    if decoder is FP8_BLOCKS and not on_slab_edges(matrix, [grid_cell(piece)[0] for piece in matrix.pieces]):
        return FP8_ROW_BLOCKS
    if any(piece.zero_point is not None for piece in matrix.pieces):
        return INT4_ZERO_POINTS
    return decoder


def grid_cell(piece: QTensor) -> tuple[int, int]:
    """The rows and columns that one of a block's scales covers. Scales that K does not change stay out of blocks."""
    return (piece.shape[1], piece.shape[2]) if piece.format in FP8.formats else (piece.grid.height, piece.grid.width)


def scale_period(matrix: Matrix) -> int:
    """How much of K shares a scale in every row."""
    if choose(matrix).record_bytes:
        return min(piece.group_size or padded_columns(matrix) for piece in matrix.pieces) // SCALE_COLUMNS
    if choose(matrix) not in FLOAT_GRIDS:
        return 1
    return min(piece.grid.width for piece in matrix.pieces if piece.format not in FP8.formats) // SCALE_COLUMNS


def padded_columns(matrix: Matrix) -> int:
    return round_up(matrix.columns, CHUNK_COLUMNS)


def on_slab_edges(matrix: Matrix, heights: Sequence[int]) -> bool:
    """Whether runs of rows, of one height for each piece, all start where a slab does."""
    return all(
        row % matrix.part_rows % (SLAB_ROWS // matrix.parts) == 0
        for (_, start, end), height in zip(matrix.spans(), heights, strict=True)
        for row in range(start, end, height)
    )
