"""The operand of the kernels that decode weights in registers: sm80's, and sm90's weight-only family.

Each matrix packs as four tensors: its blocks, in the order that the binary chooses, the two of `tables`, and its
records, which are [E, 0] if it has none. The descriptor holds the `MatrixFields` of each.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8moe.backends.base import TensorSpec
from fp8moe.backends.weight_only import decoders, tables
from fp8moe.backends.weight_only.decoders import CHUNK_COLUMNS, DECODERS, FP8_ROW_BLOCKS, SCALE_COLUMNS, Decoder
from fp8moe.formats.table import ceil_div
from fp8moe.runtime.checks import either
from fp8moe.spec.problem import Matrix, Problem

Choice = Callable[[Matrix], Decoder]


class MatrixFields(NamedTuple):
    decoder: int
    scale_period: int


def refusals(problem: Problem) -> list[str]:
    reasons = []
    for matrix in problem.matrices:
        formats = dict.fromkeys(piece.format for piece in matrix.pieces)
        if unknown := formats.keys() - {format for decoder in DECODERS for format in decoder.formats}:
            reasons.append(f"it has no decoder for {either(sorted(unknown))}; fp8moe.quantize converts {matrix.name}")
        elif not decoders.candidates(matrix):
            reasons.append(
                f"with 16-bit activations only the fp8_* formats can share a matrix, and {matrix.name} joins "
                f"{' and '.join(formats)}; fp8moe.quantize converts them to one format, at the cost of a second "
                "rounding"
            )
    return reasons


def descriptor_fields(problem: Problem, choose: Choice = decoders.choose) -> list[int]:
    fields: list[int] = []
    for matrix in problem.matrices:
        fields += MatrixFields(DECODERS.index(choose(matrix)), decoders.scale_period(matrix))
    return fields


def tensor_specs(problem: Problem, choose: Choice = decoders.choose) -> tuple[TensorSpec, ...]:
    specs = []
    for matrix in problem.matrices:
        decoder = choose(matrix)
        shape = (
            matrix.experts,
            tables.slabs(matrix),
            ceil_div(matrix.columns, CHUNK_COLUMNS),
            decoder.block_bytes,
        )
        specs += [TensorSpec(shape, torch.uint8), *tables.table_specs(matrix, decoder), _records_spec(matrix, decoder)]
    return tuple(specs)


def pack(problem: Problem, panel_slabs: int, packed: Sequence[Tensor], choose: Choice = decoders.choose) -> None:
    """The blocks of `panel_slabs` consecutive slabs lie together, chunk by chunk."""
    per_matrix = len(packed) // len(problem.matrices)
    for i, matrix in enumerate(problem.matrices):
        data, row_scale, bias, records = packed[i * per_matrix : (i + 1) * per_matrix]
        decoder = choose(matrix)
        data.zero_()
        records.zero_()
        for experts in tables.expert_batches(matrix):
            tables.fill_tables(matrix, decoder, experts, (row_scale, bias))
            _pack_blocks(matrix, decoder, experts, panel_slabs, (data, row_scale, records))


def describe_decoders(problem: Problem, slow_note: str = "") -> str:
    """For `explain()`. `slow_note` adds what else the slow decoder costs on this back end."""
    chosen = dict.fromkeys(decoders.choose(matrix) for matrix in problem.matrices)
    text = f"decoding {' and '.join(decoder.name for decoder in chosen)}"
    if FP8_ROW_BLOCKS in chosen:
        text += (
            f"; {FP8_ROW_BLOCKS.name} is slower{slow_note}: it keeps scales for every row, because the format is "
            "fp8_group or the scales change inside a slab of 32 rows (16 of gate and up)"
        )
    return text


def _records_spec(matrix: Matrix, decoder: Decoder) -> TensorSpec:
    if not decoder.record_bytes:
        return TensorSpec((matrix.experts, 0), torch.uint8)
    groups = decoders.padded_columns(matrix) // (decoders.scale_period(matrix) * SCALE_COLUMNS)
    return TensorSpec((matrix.experts, tables.slabs(matrix), groups, decoder.record_bytes), torch.uint8)


def _pack_blocks(matrix: Matrix, decoder: Decoder, experts: slice, panel_slabs: int, packed: Sequence[Tensor]) -> None:
    for piece, start, _ in matrix.spans():
        torch.ops.fp8moe._weight_only_pack.default(
            piece.data.view(torch.uint8)[experts],
            tables.block_scales(piece, decoder, experts),
            None if piece.zero_point is None else piece.zero_point[experts],
            *decoders.grid_cell(piece),
            DECODERS.index(decoder),
            start,
            matrix.part_rows if matrix.gated else 0,
            panel_slabs,
            *(tensor[experts] for tensor in packed),
        )
