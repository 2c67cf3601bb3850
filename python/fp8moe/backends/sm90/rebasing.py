"""Turns MXFP8 into fp8_channel, since Hopper has no block-scaled MMA.

A row takes the largest exponent among its non-zero blocks, and the other blocks' codes shift down to match. Only codes
that land among e4m3's subnormals can change.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fp8moe.backends import panel_tables
from fp8moe.backends.sm90.batches import batches
from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import E4M3, decode_e8m0
from fp8moe.spec.problem import Matrix, Problem

REBASED_FORMAT = "mxfp8"
ERROR_LIMIT = 1e-4

# Every code is zero long before this shift. Stopping here keeps a shifted code's square a normal float32.
_LONGEST_SHIFT = 50
# A value takes 5 bytes of scratch, so a tenth of an expert needs half of its size. Launches set the time, so past 64
# experts a batch grows with the layer.
_BATCHES_PER_EXPERT = 10
_MOST_BATCHES = 64 * _BATCHES_PER_EXPERT
_LEAST_BATCH_VALUES = 1 << 18


class WorstRow(NamedTuple):
    error: float  # relative L2
    matrix: str
    expert: int
    row: int

    def __str__(self) -> str:
        return f"a relative error of {self.error:.1e} to row {self.row} of expert {self.expert} of {self.matrix}"


def needs_rebasing(problem: Problem) -> bool:
    return any(_has_mxfp8(matrix) for matrix in problem.matrices)


class Rebasing:
    """Measures a validated problem, with one host sync if it has any MXFP8. Codes are shifted as they are packed.

    `scaled` has the problem's matrices with fp8_channel scales in place of MXFP8's. Their codes are not shifted.
    """

    def __init__(self, problem: Problem) -> None:
        experts = problem.matrices[0].experts
        values = experts * sum(matrix.rows * matrix.columns for matrix in problem.matrices)
        self.batch_values = max(values // min(_BATCHES_PER_EXPERT * experts, _MOST_BATCHES), _LEAST_BATCH_VALUES)
        self._row_exponents: dict[QTensor, Tensor] = {}
        self.scaled = list(problem.matrices)
        measured: list[tuple[Matrix, Tensor]] = []
        for i, matrix in enumerate(problem.matrices):
            if _has_mxfp8(matrix):
                self.scaled[i], worst = self._measure_matrix(matrix)
                measured.append((matrix, worst))
        self.worst = _worst_row(measured) if measured else None

    def write_codes(self, piece: QTensor, experts: slice, rows: slice, target: Tensor) -> None:
        """Fills uint8 `target` with some of a piece's codes, shifted if it is MXFP8."""
        data = piece.data.view(torch.uint8)[experts, rows]
        if piece.format != REBASED_FORMAT:
            target.copy_(data)
            return
        exponents, row_exponents = (
            piece.scale.view(torch.uint8)[experts, rows],
            self._row_exponents[piece][experts, rows],
        )
        for batch in batches(data, self.batch_values):
            shifted = _shift(_blocks(data[batch], piece.grid.width), exponents[batch], row_exponents[batch])
            target[batch].view(E4M3).copy_(shifted[..., : data.shape[2]])
            del shifted  # or two batches would be alive at once

    def _measure_matrix(self, matrix: Matrix) -> tuple[Matrix, Tensor]:
        """The matrix for `scaled`, and its worst row as (error, index among all experts' rows)."""
        errors = torch.zeros((matrix.experts, matrix.rows), dtype=torch.float32, device=matrix.device)
        pieces = tuple(
            self._measure_piece(piece, errors[:, start:end]) if piece.format == REBASED_FORMAT else piece
            for piece, start, end in matrix.spans()
        )
        scaled = dataclasses.replace(matrix, pieces=pieces)
        error, index = errors.masked_fill_(panel_tables.vanishing_rows(scaled), 1.0).flatten().max(0)
        return scaled, torch.stack([error.double(), index.double()])

    def _measure_piece(self, piece: QTensor, errors: Tensor) -> QTensor:
        data, exponents = piece.data.view(torch.uint8), piece.scale.view(torch.uint8)
        row_exponents = self._row_exponents[piece] = exponents.new_empty((*errors.shape, 1))
        for batch in batches(data, self.batch_values):
            row_exponents[batch], errors[batch] = _measure_rows(data[batch], exponents[batch], piece.grid.width)
        is_zero = errors.isnan()
        errors.masked_fill_(is_zero, 0.0)
        return QTensor(piece.data, decode_e8m0(row_exponents).masked_fill_(is_zero[..., None], 0.0), "fp8_channel")


def _worst_row(measured: list[tuple[Matrix, Tensor]]) -> WorstRow:
    found = torch.stack([worst for _, worst in measured]).tolist()
    return max(
        WorstRow(error, matrix.name, *divmod(int(index), matrix.rows))
        for (matrix, _), (error, index) in zip(measured, found, strict=True)
    )


def _has_mxfp8(matrix: Matrix) -> bool:
    return any(piece.format == REBASED_FORMAT for piece in matrix.pieces)


def _blocks(data: Tensor, width: int) -> Tensor:
    """Codes [n, rows, K] as new values [n, rows, blocks, width]. bf16 holds them exactly, shifted or not."""
    if ragged := -data.shape[2] % width:
        data = torch.nn.functional.pad(data, (0, ragged))
    values = data.view(E4M3).to(torch.bfloat16, memory_format=torch.contiguous_format)
    return values.view(*data.shape[:2], -1, width)


def _shift(blocks: Tensor, exponents: Tensor, row_exponents: Tensor) -> Tensor:
    """In place, and returned as [n, rows, padded K]. The subtraction wraps for zero blocks only, which stay zero."""
    shifts = (row_exponents - exponents).clamp_(max=_LONGEST_SHIFT)
    return blocks.mul_(shifts.bfloat16().neg_().exp2_()[..., None]).flatten(2)


def _measure_rows(data: Tensor, exponents: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each row's exponent, and the relative error of shifting to it. That is NaN for a row of zeros."""
    blocks = _blocks(data, width)
    row_exponents = (exponents * blocks.any(3)).amax(2, keepdim=True)
    shifted = _shift(blocks, exponents, row_exponents)
    sizes = torch.linalg.vector_norm(shifted, dim=2, dtype=torch.float32)
    lost = shifted.sub_(shifted.to(E4M3).bfloat16())
    return row_exponents, torch.linalg.vector_norm(lost, dim=2, dtype=torch.float32).div_(sizes)
