"""The Hopper back end: FP8 weights times FP8 activations on wgmma.

Each matrix packs as five tensors: its bytes, in the order that the binary chooses, and the four of `sm90_tables`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8moe import device
from fp8moe.backends import native, sm90_tables, weight_only
from fp8moe.backends.base import Layout, TensorSpec
from fp8moe.descriptor import Descriptor, Flags
from fp8moe.formats import ceil_div
from fp8moe.problem import Matrix, Problem

_ARCH = 90
_FORMATS = ("fp8_block", "fp8_channel", "fp8_tensor")
_ROW_MULTIPLE = 8
_COLUMN_MULTIPLE = 64
_PANEL_SLABS = 4


class Forced(NamedTuple):
    """For tests and tuning. Appended to a descriptor, it overrides csrc/sm90/strategy.h in the fields not left -1."""

    is_direct: int = -1
    tile_rows: int = -1
    cluster: int = -1
    leaving_ctas: int = -1
    discards_rows: int = -1
    long_runs: int = -1
    prefetches: int = -1


class Sm90:
    name = "sm90"

    def refusals(self, problem: Problem, forced: bool) -> list[str]:
        reasons = _machine_refusals(problem.device) + weight_only.refusals(problem)
        if problem.options.fp4_activations:
            reasons.append("Hopper has no FP4 tensor cores; pass fp4_activations=False")
        return reasons

    def layout(self, problem: Problem) -> Layout:
        if _why_weight_only(problem):
            descriptor = problem.descriptor(self.name, Flags.WEIGHT_ONLY, weight_only.descriptor_fields(problem))
            return Layout(descriptor, weight_only.tensor_specs(problem))
        fine = _uses_fine_scales(problem)
        specs = [spec for m in problem.matrices for spec in (_data_spec(m), *sm90_tables.table_specs(m, fine))]
        flags = Flags.FINE_SCALES if fine else Flags.NONE
        if len(problem.matrices) == 2 and all(piece.format != "fp8_block" for piece in problem.matrices[0].pieces):
            flags |= Flags.ROW_SCALES_ONLY
        return Layout(problem.descriptor(self.name, flags), tuple(specs))

    def pack(self, problem: Problem, packed: Sequence[Tensor]) -> None:
        if _why_weight_only(problem):
            weight_only.pack(problem, packed, _PANEL_SLABS)
            return
        fine = _uses_fine_scales(problem)
        per_matrix = len(packed) // len(problem.matrices)
        for i, matrix in enumerate(problem.matrices):
            data, *tables = packed[i * per_matrix : (i + 1) * per_matrix]
            _pack_data(matrix, data)
            sm90_tables.fill_tables(matrix, fine, tables)

    def workspace_bytes(self, descriptor: Descriptor, tokens: int, top_k: int) -> int:
        return native.workspace_bytes(descriptor, tokens, top_k)

    def summary(self, problem: Problem) -> str:
        if why := _why_weight_only(problem):
            return f"weight-only wgmma kernels with 16-bit activations, because {why}; {weight_only.describe_decoders(problem)}"
        summary = "Hopper wgmma kernels with FP8 activations"
        if _uses_fine_scales(problem):
            summary += (
                "; fine scales, which are slower, because the blocks are smaller than 128x128 or a boundary between "
                "weights (gate and up, say) falls inside one"
            )
        return summary


def _machine_refusals(where: torch.device) -> list[str]:
    gpu = device.describe(where)
    if gpu is None:
        return [f"it runs on a Hopper GPU, and the weights are on {where}"]
    if gpu.capability != divmod(_ARCH, 10):
        return [f"it needs capability 9.0 (an H100 or H200), and {where} is {gpu}"]
    return native.build_refusals(gpu, "9.0", _ARCH)


def _why_weight_only(problem: Problem) -> str | None:
    if problem.options.weight_only:
        return "weight_only=True"
    for matrix in problem.matrices:
        if others := [format for format in weight_only.formats(matrix) if format not in _FORMATS]:
            return f"the FP8 kernels do not take {matrix.name} in {others[0]}"
    return None


def _uses_fine_scales(problem: Problem) -> bool:
    return any(sm90_tables.needs_fine_scales(matrix) for matrix in problem.matrices)


def _data_spec(matrix: Matrix) -> TensorSpec:
    rows = ceil_div(matrix.part_rows, _ROW_MULTIPLE) * _ROW_MULTIPLE
    columns = ceil_div(matrix.columns, _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE
    return TensorSpec((matrix.experts, matrix.parts, rows * columns), torch.uint8)


def _pack_data(matrix: Matrix, data: Tensor) -> None:
    pack = torch.ops.fp8moe._sm90_pack.default
    rows = matrix.part_rows
    for part, target in enumerate(data.unbind(1)):
        first, last = part * rows, (part + 1) * rows
        sources = [
            piece.data.view(torch.uint8)[:, max(first - start, 0) : last - start]
            for piece, start, end in matrix.spans()
            if start < last and end > first
        ]
        if len(sources) == 1:
            pack(sources[0], target)
            continue
        for expert in range(matrix.experts):  # Joining copies, so it goes one expert at a time.
            pack(torch.cat([source[expert : expert + 1] for source in sources], 1), target[expert : expert + 1])
