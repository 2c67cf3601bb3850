"""Plans a layer that has a shared expert, which is folded into the routed experts where it packs as they do."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from torch import Tensor, float32

from fp8moe.backends import registry
from fp8moe.backends.base import Backend, Layout, Packing, TensorSpec
from fp8moe.formats import QTensor
from fp8moe.formats.slicing import stack, take_columns, take_rows
from fp8moe.formats.table import GROUP
from fp8moe.prepare import selection
from fp8moe.prepare.validation import validate_weights
from fp8moe.spec.arguments import MAX_TOP_K
from fp8moe.spec.problem import MAX_EXPERTS, Matrix, Problem, SharedExpert
from fp8moe.spec.shared_expert import SharedLayout

_ALIGNMENT = 16  # of a packed tensor, in bytes


def plan(problem: Problem, shared: SharedExpert, backend: Backend, requested: str, current: Layout | None) -> Packing:
    """As `Backend.plan`. `backend` takes the routed experts."""
    apart = Problem(shared.matrices, shared.options)
    validate_weights(apart)
    if shared.gate is not None and not shared.gate.float().isfinite().all():
        raise ValueError("shared_gate: expected finite values in float32's range")
    kept = SharedLayout.of(current.descriptor) if current else None
    routed = backend.plan(problem, _routed_layout(kept, current) if kept and current else None)
    folded = _plan_folded(problem, apart, backend, routed.layout) if kept is None or kept.is_folded else None
    own = folded or _plan_apart(apart, requested, _own_layout(kept, current) if kept and current else None)

    has_gate, first = shared.gate is not None, routed.layout
    parts = SharedLayout(first.descriptor, own.layout.descriptor, len(first.tensors), folded is not None, has_gate)
    specs = _resized(first, parts.folded.experts).tensors if folded else first.tensors + own.layout.tensors
    if has_gate:
        specs += (TensorSpec((1, first.descriptor.input_width), float32),)

    def write(packed: Sequence[Tensor]) -> None:
        routed.write(parts.tensors_of_routed(packed))
        own.write(parts.tensors_of_shared(packed))
        if shared.gate is not None:
            packed[-1].copy_(shared.gate)

    how = "runs in their launches" if folded else f"has launches of its own: {own.summary}"
    return Packing(Layout(parts.descriptor(), specs), f"{routed.summary}\n  the shared expert {how}", write)


def _plan_apart(shared: Problem, requested: str, current: Layout | None) -> Packing:
    backend = registry.OWNERS[current.descriptor.family] if current else None
    if backend is None or backend.refusals(shared, forced=True):
        return selection.choose_checked(shared, requested).plan(shared)
    return backend.plan(shared, current)


def _plan_folded(routed: Problem, shared: Problem, backend: Backend, layout: Layout) -> Packing | None:
    experts, width = layout.descriptor.experts, layout.descriptor.intermediate_size
    count, rest = divmod(shared.matrices[1].columns, width)
    if rest or count >= MAX_TOP_K or experts + count > MAX_EXPERTS or (count > 1 and width % GROUP):
        return None
    if any(math.prod(shape) * dtype.itemsize % _ALIGNMENT for shape, dtype in layout.tensors):
        return None  # the slices are also run alone, as views
    matrices = shared.matrices if count == 1 else _slices(shared, width, count)
    sliced = Problem(tuple(map(_with_bias_like, matrices, routed.matrices)), shared.options)
    if backend.refusals(sliced, forced=True):
        return None
    wanted = _resized(layout, count)
    packing = backend.plan(sliced, wanted)
    return packing if packing.layout == wanted else None


def _slices(shared: Problem, width: int, count: int) -> tuple[Matrix, Matrix]:
    first, second = shared.matrices
    starts = range(0, count * width, width)

    def stacked(slices: Iterable[QTensor]) -> QTensor:
        return stack((each.map(lambda part: part[0]) for each in slices), count, shared.device)

    offsets = range(0, first.rows if len(first.pieces) == 1 else 1, first.part_rows)
    pieces = [
        stacked(take_rows(piece, range(offset + start, offset + start + width)) for start in starts)
        for piece in first.pieces
        for offset in offsets
    ]
    down = stacked(take_columns(second.pieces[0], range(start, start + width)) for start in starts)
    return dataclasses.replace(first, pieces=tuple(pieces)), dataclasses.replace(second, pieces=(down,))


def _with_bias_like(matrix: Matrix, routed: Matrix) -> Matrix:
    bias = None if routed.bias is None else routed.bias.new_zeros(matrix.experts, matrix.rows)
    return dataclasses.replace(matrix, bias=bias)


def _resized(layout: Layout, experts: int) -> Layout:
    specs = (TensorSpec((experts, *shape[1:]), dtype) for shape, dtype in layout.tensors)
    return Layout(dataclasses.replace(layout.descriptor, experts=experts), tuple(specs))


def _routed_layout(parts: SharedLayout, whole: Layout) -> Layout:
    return _resized(Layout(parts.routed, whole.tensors[: parts.routed_tensors]), parts.routed.experts)


def _own_layout(parts: SharedLayout, whole: Layout) -> Layout | None:
    specs = whole.tensors[parts.routed_tensors : len(whole.tensors) - parts.has_gate]
    return Layout(parts.shared, specs) if specs else None
