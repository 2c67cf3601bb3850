"""Refuses weights whose values would poison a layer: NaN codes, bad scales, and zero points out of range."""

from collections.abc import Callable

import torch
from torch import Tensor

from fp8moe.formats.integers import INT4_LAST_ZERO_POINT
from fp8moe.formats.minifloats import decode_scale
from fp8moe.formats.table import FORMATS
from fp8moe.spec.problem import Problem

# Experts smaller than this are validated several at a time, to save launches.
_CHUNK_ELEMENTS = 1 << 18
_SCALE_FAULT = "expected finite values that are not negative, got a negative, NaN or infinite one"
_SIGNED_SCALE_FAULT = "expected finite values, got a NaN or infinite one"
_ZERO_POINT_FAULT = f"expected values from 0 to {INT4_LAST_ZERO_POINT}, got a larger one"


def validate_weights(problem: Problem) -> None:
    """Syncs with the host once."""
    faults: list[tuple[str, Tensor]] = []
    for matrix in problem.matrices:
        for piece in matrix.pieces:
            codes = piece.code_type
            if codes.is_nan:
                fault = f"data of {matrix.name}: expected finite {codes.name} values, got a NaN code"
                faults.append((fault, _flag_experts(piece.data, codes.is_nan)))
            is_signed = FORMATS[piece.format].has_signed_scales
            scale_rule = (_SIGNED_SCALE_FAULT, _is_not_finite) if is_signed else (_SCALE_FAULT, _is_bad_scale)
            for name, tensor, (fault, is_bad) in (
                ("scale", piece.scale, scale_rule),
                ("global_scale", piece.global_scale, scale_rule),
                ("zero_point", piece.zero_point, (_ZERO_POINT_FAULT, _is_bad_zero_point)),
            ):
                if tensor is not None:
                    faults.append((f"{name} of {matrix.name}: {fault}", _flag_experts(tensor, is_bad)))
    flags = torch.stack([flag for _, flag in faults]).tolist()
    for (message, _), experts in zip(faults, flags, strict=True):
        if any(experts):
            others = f" and {sum(experts) - 1} more" if sum(experts) > 1 else ""
            raise ValueError(f"{message} in expert {experts.index(True)}{others}")


def _is_bad_scale(scale: Tensor) -> Tensor:
    values = decode_scale(scale)
    return ~((values >= 0) & (values < torch.inf))


def _is_not_finite(scale: Tensor) -> Tensor:
    return ~scale.isfinite()


def _is_bad_zero_point(zero_point: Tensor) -> Tensor:
    return zero_point > INT4_LAST_ZERO_POINT


def _flag_experts(tensor: Tensor, is_bad: Callable[[Tensor], Tensor]) -> Tensor:
    """bool [E], using scratch for one chunk only."""
    step = max(1, _CHUNK_ELEMENTS // tensor[0].numel())
    chunks = tensor.detach().split(step)
    return torch.cat([is_bad(chunk).reshape(len(chunk), -1).amax(1) for chunk in chunks]).bool()
