"""Refuses weights whose values would poison a layer: NaN codes, and scales that are negative, NaN or infinite."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp8moe.backends.base import Backend, Layout, Packing
from fp8moe.formats.minifloats import E4M3, decode_scale, is_e4m3_nan
from fp8moe.spec.problem import Problem

# Experts smaller than this are validated several at a time, to save launches.
_CHUNK_ELEMENTS = 1 << 18
_CODE_FAULT = "expected finite e4m3 values, got a NaN code"
_SCALE_FAULT = "expected finite values that are not negative, got a negative, NaN or infinite one"


def _validate_weights(problem: Problem) -> None:
    """Syncs with the host once."""
    faults: list[tuple[str, Tensor]] = []
    for matrix in problem.matrices:
        for piece in matrix.pieces:
            if piece.data.dtype == E4M3:
                faults.append((f"data of {matrix.name}: {_CODE_FAULT}", _flag_experts(piece.data, is_e4m3_nan)))
            for name, scale in (("scale", piece.scale), ("global_scale", piece.global_scale)):
                if scale is not None:
                    faults.append((f"{name} of {matrix.name}: {_SCALE_FAULT}", _flag_experts(scale, _is_bad_scale)))
    flags = torch.stack([flag for _, flag in faults]).tolist()
    for (message, _), experts in zip(faults, flags, strict=True):
        if any(experts):
            others = f" and {sum(experts) - 1} more" if sum(experts) > 1 else ""
            raise ValueError(f"{message} in expert {experts.index(True)}{others}")


def _is_bad_scale(scale: Tensor) -> Tensor:
    values = decode_scale(scale)
    return ~((values >= 0) & (values < torch.inf))


def _flag_experts(tensor: Tensor, is_bad: Callable[[Tensor], Tensor]) -> Tensor:
    """bool [E], using scratch for one chunk only."""
    step = max(1, _CHUNK_ELEMENTS // tensor[0].numel())
    chunks = tensor.detach().split(step)
    return torch.cat([is_bad(chunk).reshape(len(chunk), -1).amax(1) for chunk in chunks]).bool()


# Inference mode may write to tensors made in any mode, and records no gradients.
@torch.inference_mode()
def plan(problem: Problem, backend: Backend, current: Layout | None = None) -> Packing:
    """Everything that can refuse a value happens here, before anything is written."""
    _validate_weights(problem)
    return backend.plan(problem, current)


@torch.inference_mode()
def write(packing: Packing, packed: Sequence[Tensor]) -> None:
    packing.write(packed)
