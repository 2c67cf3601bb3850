"""The kernels and fakes of the ops quantize, convert and dequantize."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8moe.formats import QTensor, from_storage
from fp8moe.formats.minifloats import CODE_TYPES, E4M3
from fp8moe.formats.table import FORMATS, KERNEL_FORMATS, ROUNDINGS, ScaleGrid, swizzled_bytes
from fp8moe.impls.register import as_stack, binary_serves, for_binary, implements
from fp8moe.reference import quantizers
from fp8moe.runtime.checks import (
    FLOAT_DTYPES,
    VALUE_DTYPES,
    check_choice,
    check_tensor,
    check_value_dtype,
    either,
    shape_error,
)


class _Target(NamedTuple):
    """What the ops quantize and convert are asked for."""

    format: str
    given_scale: Tensor | None
    rounding: str | None
    swizzle: bool
    group_size: int | None
    symmetric: bool


@implements("quantize")
def _quantize(
    tensor: Tensor,
    format: str,
    given_scale: Tensor | None = None,
    rounding: str | None = None,
    swizzle: bool = False,
    group_size: int | None = None,
    symmetric: bool = True,
    *,
    fake: bool = False,
) -> list[Tensor]:
    check_tensor("tensor", tensor, VALUE_DTYPES, None)
    return _quantize_source(tensor, _Target(format, given_scale, rounding, swizzle, group_size, symmetric), fake)


@implements("convert")
def _convert(
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    format: str,
    block: int,
    new_format: str,
    given_scale: Tensor | None = None,
    rounding: str | None = None,
    swizzle: bool = False,
    group_size: int | None = None,
    symmetric: bool = True,
    zero_point: Tensor | None = None,
    *,
    fake: bool = False,
) -> list[Tensor]:
    source = from_storage(data, scale, format, global_scale, block, zero_point)
    return _quantize_source(source, _Target(new_format, given_scale, rounding, swizzle, group_size, symmetric), fake)


@implements("dequantize")
def _dequantize(
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    format: str,
    block: int,
    dtype: torch.dtype,
    zero_point: Tensor | None = None,
    *,
    fake: bool = False,
) -> Tensor:
    check_value_dtype(dtype)
    source = from_storage(data, scale, format, global_scale, block, zero_point)
    out = data.new_empty(source.shape, dtype=dtype)
    if fake:
        return out
    if _runs_in_binary(source, out):
        torch.ops.fp8moe._dequantize.default(*_source_arguments(source), as_stack(out, out.dim() - 2))
    else:
        quantizers.dequantize(source, out)
    return out


def _quantize_source(source: Tensor | QTensor, target: _Target, fake: bool) -> list[Tensor]:
    format, given_scale, rounding = target.format, target.given_scale, target.rounding
    is_given = given_scale is not None
    _check_options(target)
    result = _allocate(source, target)
    if given_scale is not None:
        _fill_matrix_scales(result.scale if result.global_scale is None else result.global_scale, given_scale)
    if fake:
        return result.tensors()
    if _runs_in_binary(source, result):
        codes, scales, *global_scales = (as_stack(tensor, len(source.shape) - 2) for tensor in result.tensors())
        options = (list(KERNEL_FORMATS).index(format), ROUNDINGS.index(rounding), is_given)
        outputs = (codes, scales, global_scales[0] if global_scales else None)
        torch.ops.fp8moe._quantize.default(*_source_arguments(source), *options, *outputs)
    else:
        quantizers.quantize(source, rounding, is_given, result)
    return result.tensors()


def _check_options(target: _Target) -> None:
    format, rounding, is_given = target.format, target.rounding, target.given_scale is not None
    check_choice("format", format, FORMATS)
    check_choice("rounding", rounding, ROUNDINGS)
    if target.swizzle and not FORMATS[format].can_swizzle:
        able = either(name for name, spec in FORMATS.items() if spec.can_swizzle)
        raise ValueError(f"swizzle: expected False for {format}, got True; it takes the one-byte scales of {able}")
    if is_given and not FORMATS[format].has_matrix_scale:
        raise ValueError(f"scale: expected None for {format}, which has no per-tensor scale, got a value")
    if rounding is not None and FORMATS[format].scale_dtypes == (E4M3,):
        raise ValueError(f"rounding: expected None for {format}, whose scales are e4m3, got {rounding!r}")
    if rounding is not None and is_given:
        raise ValueError(f"rounding: expected None when scale is given, got {rounding!r}")
    if target.group_size is not None and not FORMATS[format].group_sizes:
        raise ValueError(f"group_size: expected None for {format}, which has no choice, got {target.group_size}")
    if not target.symmetric and not FORMATS[format].takes_zero_point:
        raise ValueError(f"symmetric: expected True for {format}, which has no zero points, got False")


def _allocate(source: Tensor | QTensor, target: _Target) -> QTensor:
    format = target.format
    spec, shape, device = FORMATS[format], source.shape, source.device
    if len(shape) < 2 or shape[-1] % spec.values_per_byte:
        expected = "[..., N, K]" if spec.values_per_byte == 1 else f"[..., N, K] with an even K for {format}"
        raise shape_error("tensor", expected, shape)
    *batch, rows, columns = shape
    grid = ScaleGrid(format, rows, columns, group_size=spec.choose_group_size(target.group_size, columns))
    data = torch.empty((*batch, rows, columns // spec.values_per_byte), dtype=spec.codes.dtype, device=device)
    if target.swizzle:
        scale = torch.empty((*batch, swizzled_bytes(*grid.shape)), dtype=torch.uint8, device=device)
    else:
        scale = torch.empty((*batch, *grid.stored_shape), dtype=spec.scale_dtypes[0], device=device)
    global_scale = torch.empty(batch, dtype=torch.float32, device=device) if spec.has_global_scale else None
    zero_point = None if target.symmetric else torch.empty_like(scale, dtype=torch.uint8)
    return QTensor(data, scale, format, global_scale, zero_point)


def _fill_matrix_scales(target: Tensor, scale: Tensor) -> None:
    """The values go unchecked, since reading them would sync."""
    check_tensor("scale", scale, FLOAT_DTYPES, target.device)
    if scale.numel() == 1:
        scale = scale.reshape(())
    elif scale.shape != target.shape:
        raise shape_error("scale", f"{list(target.shape)} or a single value", scale.shape)
    target.copy_(scale.detach())


def _runs_in_binary(source: Tensor | QTensor, result: Tensor | QTensor) -> bool:
    """The kernels know neither float64 nor integer codes. For those, the reference runs on the GPU."""
    are_known = all(
        side.format in KERNEL_FORMATS if isinstance(side, QTensor) else side.dtype != torch.float64
        for side in (source, result)
    )
    return are_known and source.shape.numel() > 0 and binary_serves(source.device)


def _source_arguments(source: Tensor | QTensor) -> tuple[Tensor, int | None, Tensor | None, Tensor | None, int, int]:
    """Values and their code type, scales, global scales, and the height and width that one scale covers."""
    leading_dims = len(source.shape) - 2
    if not isinstance(source, QTensor):
        return as_stack(source, leading_dims), None, None, None, 1, 1
    data, scale = as_stack(source.data, leading_dims), as_stack(for_binary(source.scale), leading_dims)
    grid = source.grid
    height = grid.height
    if source.format == "fp8_tensor":
        scale = scale.reshape(len(data), -1, 1)
        height //= scale.shape[1]
    elif source.is_swizzled:
        scale = scale.contiguous().view(FORMATS[source.format].scale_dtypes[0])
    global_scale = None if source.global_scale is None else source.global_scale.flatten().contiguous()
    return data, CODE_TYPES.index(source.code_type), scale, global_scale, height, grid.width
