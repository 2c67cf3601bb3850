"""The weight-only back end, for Ampere and later: weights are decoded in registers and meet 16-bit activations.

Each matrix packs as three tensors: its blocks, in the order that the binary chooses, and the two of `sm80_tables`.
The descriptor's extra integers are the GPU's shared memory, and then (decoder, scale period) for each matrix.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8moe import device
from fp8moe.backends import native, sm80_decoders, sm80_tables
from fp8moe.backends.base import Layout, TensorSpec
from fp8moe.backends.sm80_decoders import CHUNK_COLUMNS, DECODERS, FP8_ROW_BLOCKS, Decoder
from fp8moe.descriptor import Descriptor, Flags
from fp8moe.formats import ceil_div
from fp8moe.problem import Matrix, Problem

_OLDEST_ARCH = 80
_MAJORS_WITH_MACHINE_CODE = (8, 9, 10, 12)
_LEAST_SHARED_KB = 99


class Sm80:
    name = "sm80"

    def refusals(self, problem: Problem, forced: bool) -> list[str]:
        reasons = _machine_refusals(problem.device)
        for matrix in problem.matrices:
            if not sm80_decoders.candidates(matrix):
                formats = " and ".join(dict.fromkeys(piece.format for piece in matrix.pieces))
                reasons.append(
                    f"only the fp8_* formats can share a matrix, and {matrix.name} joins {formats}; fp8moe.quantize "
                    "converts them to one format, at the cost of a second rounding"
                )
        if problem.options.fp4_activations:
            reasons.append("it keeps activations in 16 bits; pass fp4_activations=False")
        return reasons

    def layout(self, problem: Problem) -> Layout:
        gpu = device.describe(problem.device)
        assert gpu is not None  # or it was refused
        extra, specs = [gpu.shared_bytes], []
        for matrix in problem.matrices:
            decoder = sm80_decoders.choose(matrix)
            extra += [DECODERS.index(decoder), sm80_decoders.scale_period(matrix)]
            specs += [_data_spec(matrix, decoder), *sm80_tables.table_specs(matrix, decoder)]
        return Layout(problem.descriptor(self.name, Flags.NONE, extra), tuple(specs))

    def pack(self, problem: Problem, packed: Sequence[Tensor]) -> None:
        per_matrix = len(packed) // len(problem.matrices)
        for i, matrix in enumerate(problem.matrices):
            data, row_scale, bias = packed[i * per_matrix : (i + 1) * per_matrix]
            decoder = sm80_decoders.choose(matrix)
            data.zero_()
            for experts in sm80_tables.expert_batches(matrix):
                sm80_tables.fill_tables(matrix, decoder, experts, (row_scale, bias))
                _pack_data(matrix, decoder, experts, data, row_scale)

    def workspace_bytes(self, descriptor: Descriptor, tokens: int, top_k: int) -> int:
        return native.workspace_bytes(descriptor, tokens, top_k)

    def summary(self, descriptor: Descriptor) -> str:
        decoders = dict.fromkeys(DECODERS[index] for index in descriptor.extra[1::2])
        names = " and ".join(decoder.name for decoder in decoders)
        summary = f"weight-only mma.sync kernels with 16-bit activations, decoding {names}"
        if FP8_ROW_BLOCKS in decoders:
            summary += (
                f"; {FP8_ROW_BLOCKS.name} is slower, and its tiles stop at 64 tokens: it keeps scales for every row, "
                "because the format is fp8_group or the scales change inside a slab of 32 rows (16 of gate and up)"
            )
        return summary


def _machine_refusals(where: torch.device) -> list[str]:
    gpu = device.describe(where)
    if gpu is None:
        return [f"it runs on an NVIDIA GPU, and the weights are on {where}"]
    if gpu.capability < divmod(_OLDEST_ARCH, 10):
        return [f"it needs capability 8.0 (an A100) or later, and {where} is {gpu}"]
    major = gpu.capability[0]
    reasons = native.build_refusals(
        gpu, f"{major}.0" if major in _MAJORS_WITH_MACHINE_CODE else "8.0+PTX", _OLDEST_ARCH
    )
    if gpu.shared_bytes < _LEAST_SHARED_KB * 1024:
        reasons.append(
            f"it needs a GPU with {_LEAST_SHARED_KB} KB of shared memory a block, and {where} is {gpu} with "
            f"{gpu.shared_bytes // 1024} KB"
        )
    return reasons


def _data_spec(matrix: Matrix, decoder: Decoder) -> TensorSpec:
    chunks = ceil_div(matrix.columns, CHUNK_COLUMNS)
    return TensorSpec((matrix.experts, sm80_tables.slabs(matrix), chunks, decoder.block_bytes), torch.uint8)


def _pack_data(matrix: Matrix, decoder: Decoder, experts: slice, data: Tensor, row_scale: Tensor) -> None:
    for piece, start, _ in matrix.spans():
        torch.ops.fp8moe._sm80_pack.default(
            piece.data.view(torch.uint8)[experts],
            sm80_tables.block_scales(piece, decoder, experts),
            *sm80_decoders.grid_cell(piece),
            DECODERS.index(decoder),
            start,
            matrix.part_rows if matrix.gated else 0,
            1,
            data[experts],
            row_scale[experts],
        )
