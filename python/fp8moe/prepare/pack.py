"""The one path from a problem to packed tensors, for `prepare_*`, `update` and the pack ops alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8moe.backends.base import Backend, Layout, Packing
from fp8moe.prepare import selection, shared_expert
from fp8moe.prepare.validation import validate_weights
from fp8moe.spec.problem import Problem


class Packed(NamedTuple):
    """Holds no reference to the weights that it was made from."""

    backend: Backend
    requested: str
    layout: Layout
    tensors: list[Tensor]
    contents: str
    explanation: str


def pack(problem: Problem, requested: str) -> Packed:
    backend = selection.choose_checked(problem, requested)
    packing = _plan(problem, backend, requested, None)
    return _write(problem, backend, requested, packing, packing.layout.allocate(problem.device))


def repack(problem: Problem, old: Packed) -> Packed:
    """Writes into the old tensors, which a refusal leaves intact."""
    mismatch = f"update: expected weights that pack like {old.contents}, got {problem}; prepare them afresh"
    is_alike = (
        problem.device == old.tensors[0].device and bool(problem.shared) == old.layout.descriptor.has_shared_expert
    )
    if not is_alike or old.backend.refusals(problem, forced=True):
        raise ValueError(mismatch)
    packing = _plan(problem, old.backend, old.requested, old.layout)
    if packing.layout != old.layout:
        raise ValueError(f"{mismatch}, for {packing.summary}")
    return _write(problem, old.backend, old.requested, packing, old.tensors)


def predict_layout(problem: Problem, requested: str) -> Layout:
    """That of `pack`, for weights that have no values."""
    return selection.choose_checked(problem, requested).layout(problem)


# Inference mode may write to tensors made in any mode, and records no gradients.
@torch.inference_mode()
def _plan(problem: Problem, backend: Backend, requested: str, current: Layout | None) -> Packing:
    """Everything that can refuse a value happens here, before anything is written."""
    validate_weights(problem)
    if problem.shared:
        return shared_expert.plan(problem, problem.shared, backend, requested, current)
    return backend.plan(problem, current)


@torch.inference_mode()
def _write(problem: Problem, backend: Backend, requested: str, packing: Packing, tensors: list[Tensor]) -> Packed:
    packing.write(tensors)
    explanation = selection.explain(problem, requested, backend, packing)
    return Packed(backend, requested, packing.layout, tensors, str(problem), explanation)
