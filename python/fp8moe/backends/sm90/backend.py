"""The Hopper back end, which has three families of wgmma kernels.

W8A8: each matrix packs as five tensors, its bytes, in the order that the binary chooses, and the four of
`panel_tables`. MXFP8 is re-based on the way.

Weight-only, W8A16 and W4A16: the operand is that of `weight_only`.

W4A8: the same operand, with a decoder that both it and the weight-only family read. Each call takes the faster.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8moe.backends import panel_tables
from fp8moe.backends.base import Layout, Packing, TensorSpec, family_refusals, native_workspace_bytes
from fp8moe.backends.sm90.folding import FOLDED_FORMAT, FOLDED_OCTAVES, widest_row
from fp8moe.backends.sm90.rebasing import ERROR_LIMIT, REBASED_FORMAT, Rebasing, needs_rebasing
from fp8moe.backends.weight_only import packing
from fp8moe.backends.weight_only.decoders import MXFP4_INDEXED, SLAB_ROWS, Decoder
from fp8moe.formats.table import round_up
from fp8moe.runtime import binary, device
from fp8moe.runtime.checks import either
from fp8moe.spec.descriptor import Descriptor, Flags, KernelFamily
from fp8moe.spec.problem import Matrix, Problem

_ARCH = 90
_W8A8_FORMATS = ("fp8_block", "fp8_channel", "fp8_tensor", REBASED_FORMAT)
_ROW_MULTIPLE = 8
_COLUMN_MULTIPLE = 64
_PANEL_SLABS = panel_tables.PANEL_ROWS // SLAB_ROWS
_REBASING = "re-basing MXFP8 to one scale a row"


class Forced(NamedTuple):
    """For tests and tuning. Appended to a descriptor, it overrides the chosen strategy in the fields not left -1."""

    is_small_batch: int = -1
    tile_rows: int = -1
    cluster: int = -1
    leaving_ctas: int = -1
    discards_rows: int = -1
    prefetches: int = -1
    ctas_per_sm: int = -1
    sorts_input: int = -1


class Sm90:
    name = "sm90"
    families = (KernelFamily.SM90_W8A8, KernelFamily.SM90_WEIGHT_ONLY, KernelFamily.SM90_W4A8)

    def refusals(self, problem: Problem, forced: bool) -> list[str]:
        if why_weight_only(problem):
            reasons = _weight_only_refusals(problem)
        elif _is_mxfp4(problem):
            reasons = _weight_only_refusals(problem) or _machine_refusals(problem.device, KernelFamily.SM90_W4A8)
        else:
            reasons = _machine_refusals(problem.device, KernelFamily.SM90_W8A8)
        if problem.options.fp4_activations:
            reasons.append("Hopper has no FP4 tensor cores; pass fp4_activations=False")
        return reasons

    def rounds_activations(self, problem: Problem) -> bool:
        return why_weight_only(problem) is None

    def values_choose_layout(self, problem: Problem) -> bool:
        is_rescaled = _is_mxfp4(problem) or needs_rebasing(problem)
        return is_rescaled and not why_weight_only(problem) and not packing.refusals(problem)

    def load_kernels(self, problem: Problem) -> None:
        pass

    def layout(self, problem: Problem) -> Layout:
        if why_weight_only(problem):
            return _weight_only_layout(problem)
        if _is_mxfp4(problem):
            return _w4a8_layout(problem)  # the weight-only one has the same tensors, and a descriptor as long
        if self.values_choose_layout(problem):
            raise RuntimeError(
                f"sm90 chooses a layout for {problem} by the error that {_REBASING} adds, so it needs the values, and "
                "fake tensors have none; pack outside torch.compile and torch.export, or pass weight_only=True"
            )
        return _w8a8_layout(problem)

    def plan(self, problem: Problem, current: Layout | None = None) -> Packing:
        if why := why_weight_only(problem):
            return _weight_only_packing(problem, why)
        refusals = _weight_only_refusals(problem)
        if not refusals and current == _weight_only_layout(problem):
            return _weight_only_packing(problem, "the weights that were first prepared needed them")
        if _is_mxfp4(problem):
            return _mxfp4_packing(problem)
        rebasing = Rebasing(problem)
        if rebasing.worst is None or rebasing.worst.error <= ERROR_LIMIT:
            return _w8a8_packing(problem, rebasing)
        why = f"{_REBASING} would add {rebasing.worst}, over the limit of {ERROR_LIMIT:.0e}"
        if refusals:
            raise ValueError(f"sm90 needs its weight-only kernels for {problem}, because {why}; but {refusals[0]}")
        return _weight_only_packing(problem, why)

    def workspace_bytes(self, descriptor: Descriptor, tokens: int, top_k: int) -> int:
        return native_workspace_bytes(descriptor, tokens, top_k)


def _machine_refusals(where: torch.device, family: KernelFamily) -> list[str]:
    gpu = device.describe(where)
    if gpu is None:
        return [f"it runs on a Hopper GPU, and the weights are on {where}"]
    if gpu.capability != divmod(_ARCH, 10):
        return [f"it needs capability 9.0 (an H100 or H200), and {device.identify(where)}"]
    return binary.build_refusals(gpu, "9.0", _ARCH) or family_refusals(gpu, family)


def _weight_only_refusals(problem: Problem) -> list[str]:
    return _machine_refusals(problem.device, KernelFamily.SM90_WEIGHT_ONLY) + packing.refusals(problem)


def why_weight_only(problem: Problem) -> str | None:
    """The reason, if there is one that no value changes."""
    if problem.options.weight_only:
        return "weight_only=True"
    if _is_mxfp4(problem):
        return None if problem.options.weight_only is False else "mxfp4 takes FP8 ones only with weight_only=False"
    for matrix in problem.matrices:
        for piece in matrix.pieces:
            if piece.format not in _W8A8_FORMATS:
                return f"{matrix.name} is {piece.format}, and the W8A8 kernels take {either(_W8A8_FORMATS)}"
    return None


def _is_mxfp4(problem: Problem) -> bool:
    return all(piece.format == FOLDED_FORMAT for matrix in problem.matrices for piece in matrix.pieces)


def _weight_only_layout(problem: Problem) -> Layout:
    descriptor = problem.descriptor(KernelFamily.SM90_WEIGHT_ONLY, Flags.NONE, packing.descriptor_fields(problem))
    return Layout(descriptor, packing.tensor_specs(problem))


def _weight_only_packing(problem: Problem, why: str) -> Packing:
    decoders = packing.describe_decoders(problem)
    summary = f"weight-only wgmma kernels with 16-bit activations, because {why}; {decoders}"
    return Packing(_weight_only_layout(problem), summary, functools.partial(packing.pack, problem, _PANEL_SLABS))


def _indexed(_: Matrix) -> Decoder:
    return MXFP4_INDEXED


def _w4a8_layout(problem: Problem) -> Layout:
    fields = packing.descriptor_fields(problem, _indexed)
    descriptor = problem.descriptor(KernelFamily.SM90_W4A8, Flags.ROUNDS_ACTIVATIONS, fields)
    return Layout(descriptor, packing.tensor_specs(problem, _indexed))


def _mxfp4_packing(problem: Problem) -> Packing:
    widest = widest_row(problem)
    if widest.octaves > FOLDED_OCTAVES:
        return _weight_only_packing(problem, f"{widest}, and e4m3 holds MXFP4 exactly over {FOLDED_OCTAVES}")
    few = "every batch" if problem.options.batch_invariant else "all but the smallest batches, which keep 16-bit ones"
    summary = (
        f"W4A8 wgmma kernels with FP8 activations for {few}, because weight_only=False; the weights are exact in "
        f"e4m3, since no row's scales span more than {widest.octaves} of its {FOLDED_OCTAVES} octaves"
    )
    write = functools.partial(packing.pack, problem, _PANEL_SLABS, choose=_indexed)
    return Packing(_w4a8_layout(problem), summary, write)


def _w8a8_layout(problem: Problem) -> Layout:
    fine = _uses_fine_scales(problem)
    specs = [spec for m in problem.matrices for spec in (_data_spec(m), *panel_tables.table_specs(m, fine))]
    flags = Flags.ROUNDS_ACTIVATIONS | (Flags.FINE_SCALES if fine else Flags.NONE)
    return Layout(problem.descriptor(KernelFamily.SM90_W8A8, flags), tuple(specs))


def _w8a8_packing(problem: Problem, rebasing: Rebasing) -> Packing:
    summary = "wgmma kernels with FP8 activations, because they are the faster and take these formats"
    if rebasing.worst is not None:
        summary += (
            f"; {_REBASING} adds a relative error of {rebasing.worst.error:.1e} to the worst row, within the limit of "
            f"{ERROR_LIMIT:.0e}"
        )
    if _uses_fine_scales(problem):
        summary += (
            "; fine scales, which are slower, because the blocks are smaller than 128x128 or a boundary between "
            "weights (gate and up, say) falls inside one"
        )
    return Packing(_w8a8_layout(problem), summary, functools.partial(_pack_w8a8, problem, rebasing))


def _uses_fine_scales(problem: Problem) -> bool:
    return any(panel_tables.needs_fine_scales(matrix) for matrix in problem.matrices)


def _data_spec(matrix: Matrix) -> TensorSpec:
    rows, columns = round_up(matrix.part_rows, _ROW_MULTIPLE), round_up(matrix.columns, _COLUMN_MULTIPLE)
    return TensorSpec((matrix.experts, matrix.parts, rows * columns), torch.uint8)


def _pack_w8a8(problem: Problem, rebasing: Rebasing, packed: Sequence[Tensor]) -> None:
    fine = _uses_fine_scales(problem)
    per_matrix = len(packed) // len(problem.matrices)
    for i, matrix in enumerate(problem.matrices):
        data, *tables = packed[i * per_matrix : (i + 1) * per_matrix]
        for part, target in enumerate(data.unbind(1)):
            _pack_part(matrix, part, rebasing, target)
        panel_tables.fill_tables(rebasing.scaled[i], fine, tables)


def _pack_part(matrix: Matrix, part: int, rebasing: Rebasing, target: Tensor) -> None:
    pack = torch.ops.fp8moe._w8a8_pack.default
    first, last = part * matrix.part_rows, (part + 1) * matrix.part_rows
    sources = [
        (piece, slice(max(first, start) - start, min(last, end) - start))
        for piece, start, end in matrix.spans()
        if start < last and end > first
    ]
    (piece, rows), *others = sources
    if not others and piece.format != REBASED_FORMAT:
        pack(piece.data.view(torch.uint8)[:, rows], target)
        return
    # Joining and re-basing both copy, so they go an expert or a few at a time.
    step = max(1, rebasing.batch_values // (matrix.part_rows * matrix.columns))
    scratch = target.new_empty((min(step, matrix.experts), matrix.part_rows, matrix.columns))
    for expert in range(0, matrix.experts, step):
        experts, codes = slice(expert, expert + step), scratch[: matrix.experts - expert]
        by_piece = codes.split([rows.stop - rows.start for _, rows in sources], 1)
        for (piece, rows), piece_codes in zip(sources, by_piece, strict=True):
            rebasing.write_codes(piece, experts, rows, piece_codes)
        pack(codes, target[experts])
