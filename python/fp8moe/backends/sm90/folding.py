"""Whether MXFP4 weights are exact in e4m3 once each block's scale, over its row's largest, is folded into its codes."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8moe.backends.sm90.batches import batches
from fp8moe.formats import QTensor
from fp8moe.spec.problem import Problem

FOLDED_FORMAT = "mxfp4"
FOLDED_OCTAVES = 14  # between e4m3's largest multiple of the code 6 and its smallest of the code 0.5

_MAGNITUDE_BITS = 0x77
# A byte of codes takes about one and a half of scratch, which must stay under an expert's size.
_BATCHES_PER_EXPERT = 2
_LEAST_BATCH_BYTES = 1 << 18


class WidestRow(NamedTuple):
    octaves: int
    matrix: str
    expert: int
    row: int

    def __str__(self) -> str:
        return f"the scales in row {self.row} of expert {self.expert} of {self.matrix} span {self.octaves} octaves"


def widest_row(problem: Problem) -> WidestRow:
    """Blocks of zeros do not count, whatever their scales. It takes one host sync."""
    found = []
    for matrix in problem.matrices:
        octaves, index = torch.cat([_spans(piece) for piece in matrix.pieces], 1).flatten().max(0)
        found.append(torch.stack([octaves.long(), index]))
    return max(
        WidestRow(octaves, matrix.name, *divmod(index, matrix.rows))
        for matrix, (octaves, index) in zip(problem.matrices, torch.stack(found).tolist(), strict=True)
    )


def _spans(piece: QTensor) -> Tensor:
    """[experts, rows], as uint8."""
    data, exponents = piece.data.view(torch.uint8), piece.scale.view(torch.uint8)
    spans = exponents.new_empty(data.shape[:2])
    for batch in batches(data, max(data[0].numel() // _BATCHES_PER_EXPERT, _LEAST_BATCH_BYTES)):
        is_zero = _zero_blocks(data[batch], piece.grid.width // 2)
        largest = exponents[batch].masked_fill(is_zero, 0).amax(2)
        spans[batch] = largest - torch.minimum(exponents[batch].masked_fill(is_zero, 255).amin(2), largest)
    return spans


def _zero_blocks(data: Tensor, block_bytes: int) -> Tensor:
    if ragged := -data.shape[2] % block_bytes:
        data = torch.nn.functional.pad(data, (0, ragged))
    return (data & _MAGNITUDE_BITS).reshape(*data.shape[:2], -1, block_bytes).amax(3) == 0
