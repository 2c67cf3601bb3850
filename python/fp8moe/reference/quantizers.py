"""Quantizing and dequantizing, one matrix at a time. The kernels in csrc/quant/ give the same bytes.

Nothing here divides: a kernel cannot afford to for each value, and on a GPU torch turns a division by a Python number
into a multiplication. Products and reciprocals are rounded correctly on every device.
"""

import math

import torch
from torch import Tensor

from fp8moe.formats import QTensor
from fp8moe.formats.integers import INT4_LAST_CODE, INT4_MIDPOINT
from fp8moe.formats.minifloats import (
    E2M1_MAX,
    E4M3_MAX,
    E8M0_BIAS,
    E8M0_NAN,
    decode_e8m0,
    decode_scale,
    encode_e4m3,
    unify_nans_,
)
from fp8moe.formats.table import FORMATS, matrix_indices
from fp8moe.reference import scale_layouts

# Keeps an all-zero block from dividing by zero, and survives hardware that flushes subnormals.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def quantize(source: Tensor | QTensor, rounding: str | None, is_given: bool, result: QTensor) -> None:
    """With `is_given`, fp8_tensor's scales or nvfp4's global scales are in `result` already."""
    spec, grid = FORMATS[result.format], result.grid
    for index in matrix_indices(source.shape):
        blocks = grid.split(_matrix_values(source, index) if isinstance(source, QTensor) else source[index].float())
        if result.zero_point is not None:
            steps, scales, zero_points = _asymmetric_groups(blocks, rounding)
            result.data[index] = spec.codes.encode(grid.join(steps))
            result.scale[index], result.zero_point[index] = scales.view(grid.shape), zero_points.view(grid.shape)
            continue
        maxima = blocks.abs().amax((1, 3), keepdim=True)
        if result.global_scale is not None:
            if not is_given:
                overall = maxima.amax() if maxima.numel() else maxima.new_zeros(())
                result.global_scale[index] = _proportional_scales(overall, E2M1_MAX * E4M3_MAX)
            scales, inverses = _nvfp4_scales(maxima, result.global_scale[index])
        elif spec.has_exponent_scales:
            scales, inverses = _mx_scales(maxima, spec.codes.largest, rounding)
        else:
            scales = result.scale[index].clone() if is_given else _float_scales(maxima, spec.codes.largest, rounding)
            inverses = _inverse(scales)
        result.data[index] = spec.codes.encode(grid.join(blocks * inverses))
        scales = scales.reshape(grid.stored_shape)
        if result.is_swizzled:
            scale_layouts.swizzle(scales.view(torch.uint8), result.scale[index])
        else:
            result.scale[index] = scales


def dequantize(source: QTensor, out: Tensor) -> None:
    for index in matrix_indices(source.shape):
        unify_nans_(out[index].copy_(_matrix_values(source, index)))


def _matrix_values(source: QTensor, index: tuple[int, ...]) -> Tensor:
    data, scale, grid = source.data[index], source.scale[index], source.grid
    if source.is_swizzled:
        swizzled, scale = scale, scale.new_empty(grid.shape, dtype=FORMATS[source.format].scale_dtypes[0])
        scale_layouts.unswizzle(swizzled.view(torch.uint8), scale.view(torch.uint8))
    values = source.code_type.decode(data)
    if source.has_scale_per_half:
        return values * decode_scale(scale).repeat_interleave(len(values) // 2)[:, None]
    blocks = grid.split(values)
    if source.zero_point is not None:
        blocks.sub_(grid.spread(source.zero_point[index].float() - INT4_MIDPOINT))
    values = grid.join(blocks.mul_(grid.spread(decode_scale(scale))))
    return values if source.global_scale is None else values * source.global_scale[index]


def _inverse(scales: Tensor) -> Tensor:
    return scales.clamp(min=SMALLEST_SCALE).reciprocal()


def _proportional_scales(maxima: Tensor, largest: float) -> Tensor:
    scales = (maxima * (1 / largest)).clamp(min=SMALLEST_SCALE)
    return unify_nans_(scales.masked_fill(maxima.isinf(), torch.nan))


def _float_scales(maxima: Tensor, largest: float, rounding: str | None) -> Tensor:
    if rounding is None:
        return _proportional_scales(maxima, largest)
    return unify_nans_(decode_e8m0(_e8m0_scales(maxima, largest, rounding)).clamp(min=SMALLEST_SCALE))


def _e8m0_scales(maxima: Tensor, largest: float, rounding: str | None) -> Tensor:
    """Compares mantissas instead of taking a logarithm, so that boundary cases are exact."""
    mantissa, exponent = torch.frexp(maxima)
    largest_mantissa, largest_exponent = math.frexp(largest)
    byte = exponent + (E8M0_BIAS - largest_exponent)
    if rounding != "floor":
        byte = byte + (mantissa > largest_mantissa)
    return byte.clamp(min=0).masked_fill(maxima == 0, 0).masked_fill(~maxima.isfinite(), E8M0_NAN).to(torch.uint8)


def _mx_scales(maxima: Tensor, largest: float, rounding: str | None) -> tuple[Tensor, Tensor]:
    """Byte 0 is a subnormal scale. As in torchao, its block is flushed when rounding up, and else scaled as for 1."""
    scales = _e8m0_scales(maxima, largest, rounding)
    inverses = _inverse(decode_e8m0(scales))
    return scales, inverses if rounding == "floor" else inverses.masked_fill(scales == 0, 0.0)


def _asymmetric_groups(blocks: Tensor, rounding: str | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each code less the midpoint, the scales and the zero points. A group's range includes 0, which stays exact."""
    lowest, highest = blocks.amin((1, 3), keepdim=True).clamp(max=0), blocks.amax((1, 3), keepdim=True).clamp(min=0)
    # Halves, since the whole range may overflow.
    scales = _float_scales(highest * 0.5 - lowest * 0.5, INT4_LAST_CODE / 2, rounding)
    inverses = _inverse(scales)
    zero_points = (-lowest * inverses).nan_to_num(INT4_MIDPOINT).round().clamp(max=INT4_LAST_CODE)
    return (blocks * inverses).round_().add_(zero_points - INT4_MIDPOINT), scales, zero_points.to(torch.uint8)


def _nvfp4_scales(maxima: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    scales = encode_e4m3(maxima * (_inverse(global_scale) * (1 / E2M1_MAX)))
    decoded = scales.float()
    return scales, _inverse(decoded * global_scale).masked_fill(decoded == 0, 0.0)
