"""`quantize`, and `quantize_experts` for a checkpoint that is read one expert at a time."""

import itertools
from collections.abc import Iterable, Sequence, Sized

import torch
from torch import Tensor

from fp8moe.formats import QTensor
from fp8moe.formats.slicing import stack
from fp8moe.formats.table import FORMATS, ROUNDINGS
from fp8moe.runtime import ops
from fp8moe.runtime.checks import (
    VALUE_DTYPES,
    check_choice,
    check_flag,
    check_positive,
    check_size,
    check_tensor,
    shape_error,
)


def quantize(
    tensor: Tensor | QTensor,
    format: str,
    *,
    scale: float | Tensor | None = None,
    rounding: str | None = None,
    swizzle: bool = False,
    group_size: int | None = None,
    symmetric: bool = True,
) -> QTensor:
    """Quantizes each matrix of [..., N, K] values to `format`. A QTensor is converted.

    `scale` fixes fp8_tensor's scale or nvfp4's global scale; values beyond its range saturate. `rounding` makes
    scales powers of two: "up" never clips, and "floor" is the OCP rule. MX formats default to "up". `swizzle` writes
    MX and NVFP4 scales in the 128x4 layout.

    int4's `group_size` is 32, 64 or 128, or for one scale a row K or -1. The default is 32 if that divides K, and else
    the row. `symmetric=False` gives each group a zero point.
    """
    _check_source("tensor", tensor)
    check_choice("format", format, FORMATS)
    check_choice("rounding", rounding, ROUNDINGS)
    check_flag("swizzle", swizzle)
    check_flag("symmetric", symmetric)
    if not isinstance(group_size, (int, torch.SymInt, type(None))):
        raise TypeError(f"group_size: expected an int or None, got {type(group_size).__name__}")
    if scale is not None and not isinstance(scale, Tensor):
        check_positive("scale", scale)
        scale = torch.full((), scale, dtype=torch.float32, device=tensor.device)
    options = (scale, rounding, swizzle, group_size, symmetric)
    if isinstance(tensor, QTensor):
        stored = (tensor.data, tensor.scale, tensor.global_scale, tensor.format, tensor.block[0])
        return _from_tensors(ops.convert(*stored, format, *options, tensor.zero_point), format)
    return _from_tensors(ops.quantize(tensor, format, *options), format)


def quantize_experts(
    matrices: Iterable[Tensor | QTensor],
    format: str,
    *,
    device: torch.device | str | int,
    experts: int | None = None,
    rounding: str | None = None,
    swizzle: bool = False,
    group_size: int | None = None,
    symmetric: bool = True,
) -> QTensor:
    """Quantizes [N, K] matrices from any device into one [E, N, K] QTensor on `device`, holding one at a time.

    `experts` is their number, which is needed only if `matrices` has no length.
    """
    if experts is None:
        if not isinstance(matrices, Sized):
            raise TypeError(f"experts: expected an int, since a {type(matrices).__name__} has no length, got None")
        experts = len(matrices)
    check_size("experts", experts, least=1)
    target, names = torch.device(device), (f"matrices[{i}]" for i in itertools.count())

    def convert(name: str, matrix: Tensor | QTensor) -> QTensor:
        _check_source(name, matrix)
        if len(matrix.shape) != 2:
            raise shape_error(name, "[N, K]", matrix.shape)
        return quantize(
            matrix.to(target), format, rounding=rounding, swizzle=swizzle, group_size=group_size, symmetric=symmetric
        )

    # Unlike a loop's variable, map lets go of each matrix before the next is read.
    return stack(map(convert, names, matrices), experts, target)


def _check_source(name: str, tensor: object) -> None:
    if not isinstance(tensor, QTensor):
        check_tensor(name, tensor, VALUE_DTYPES, None)


def _from_tensors(tensors: Sequence[Tensor], format: str) -> QTensor:
    data, scale, third = tensors[0], tensors[1], tensors[2] if len(tensors) > 2 else None
    if FORMATS[format].takes_zero_point:
        return QTensor(data, scale, format, zero_point=third)
    return QTensor(data, scale, format, third)
