"""Refuses weights whose values would poison a layer: NaN codes, and scales that are negative, NaN or infinite."""

from collections.abc import Callable

import torch
from torch import Tensor

from fp8moe.formats.minifloats import decode_scale
from fp8moe.spec.problem import Problem

# Experts smaller than this are validated several at a time, to save launches.
_CHUNK_ELEMENTS = 1 << 18
_SCALE_FAULT = "expected finite values that are not negative, got a negative, NaN or infinite one"


def validate_weights(problem: Problem) -> None:
    """Syncs with the host once."""
    faults: list[tuple[str, Tensor]] = []
    for matrix in problem.matrices:
        for piece in matrix.pieces:
            codes = piece.code_type
            if codes.is_nan:
                fault = f"data of {matrix.name}: expected finite {codes.name} values, got a NaN code"
                faults.append((fault, _flag_experts(piece.data, codes.is_nan)))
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
