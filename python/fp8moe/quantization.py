"""`quantize`, and `quantize_experts` for a checkpoint that is read one expert at a time."""

from collections.abc import Iterable, Sequence, Sized

import torch
from torch import Tensor

from fp8moe import ops
from fp8moe.checks import VALUE_DTYPES, check_choice, check_flag, check_positive, check_size, check_tensor, shape_error
from fp8moe.formats import FORMATS, ROUNDINGS, QTensor


def quantize(
    tensor: Tensor | QTensor,
    format: str,
    *,
    scale: float | Tensor | None = None,
    rounding: str | None = None,
    swizzle: bool = False,
) -> QTensor:
    """Quantizes each matrix of [..., N, K] values to `format`. A QTensor is converted.

    `scale` fixes fp8_tensor's scale or nvfp4's global scale; values beyond its range saturate. `rounding` makes
    scales powers of two: "up" never clips, and "floor" is the OCP rule. MX formats default to "up". `swizzle` writes
    MX and NVFP4 scales in the 128x4 layout.
    """
    _check_source("tensor", tensor)
    check_choice("format", format, FORMATS)
    check_choice("rounding", rounding, ROUNDINGS)
    check_flag("swizzle", swizzle)
    if scale is not None and not isinstance(scale, Tensor):
        check_positive("scale", scale)
        scale = torch.full((), scale, dtype=torch.float32, device=tensor.device)
    if isinstance(tensor, QTensor):
        stored = (tensor.data, tensor.scale, tensor.global_scale, tensor.format, tensor.block[0])
        return _from_tensors(ops.convert(*stored, format, scale, rounding, swizzle), format)
    return _from_tensors(ops.quantize(tensor, format, scale, rounding, swizzle), format)


def quantize_experts(
    matrices: Iterable[Tensor | QTensor],
    format: str,
    *,
    device: torch.device | str | int,
    experts: int | None = None,
    rounding: str | None = None,
    swizzle: bool = False,
) -> QTensor:
    """Quantizes [N, K] matrices from any device into one [E, N, K] QTensor on `device`, holding one at a time.

    `experts` is their number, which is needed only if `matrices` has no length.
    """
    if experts is None:
        if not isinstance(matrices, Sized):
            raise TypeError(f"experts: expected an int, since a {type(matrices).__name__} has no length, got None")
        experts = len(matrices)
    check_size("experts", experts, least=1)
    stacked, done = None, 0
    for matrix in matrices:  # enumerate would hold each matrix while the next is read
        name = f"matrices[{done}]"
        if done == experts:
            raise ValueError(f"matrices: expected {experts}, got more")
        _check_source(name, matrix)
        if len(matrix.shape) != 2 or (stacked is not None and matrix.shape != stacked.shape[1:]):
            raise shape_error(name, "[N, K]" if stacked is None else str(list(stacked.shape[1:])), matrix.shape)
        parts = quantize(matrix.to(torch.device(device)), format, rounding=rounding, swizzle=swizzle).tensors()
        if stacked is None:
            stacked = _from_tensors([part.new_empty((experts, *part.shape)) for part in parts], format)
        for target in stacked.tensors():
            target[done] = parts.pop(0)
        done += 1
        del matrix
    if stacked is None or done < experts:
        raise ValueError(f"matrices: expected {experts}, got {done}")
    return stacked


def _check_source(name: str, tensor: object) -> None:
    if not isinstance(tensor, QTensor):
        check_tensor(name, tensor, VALUE_DTYPES, None)


def _from_tensors(tensors: Sequence[Tensor], format: str) -> QTensor:
    return QTensor(tensors[0], tensors[1], format, tensors[2] if len(tensors) > 2 else None)
