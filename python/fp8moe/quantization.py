"""`quantize`, in plain torch."""

import math

import torch
from torch import Tensor

from fp8moe.checks import FLOAT_DTYPES, check_choice, check_positive, check_tensor, shape_error
from fp8moe.formats import FORMATS, Format, QTensor, ScaleGrid, matrix_indices
from fp8moe.minifloats import E2M1_MAX, E4M3, E4M3_MAX, E8M0_BIAS, E8M0_NAN, decode_e8m0, encode_e2m1, encode_e4m3

# Keeps an all-zero block from dividing by zero, and survives hardware that flushes subnormals.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def quantize(
    tensor: Tensor | QTensor,
    format: str,
    *,
    scale: float | Tensor | None = None,
    rounding: str | None = None,
    swizzle: bool = False,
) -> QTensor:
    """Quantizes [..., N, K] values to `format`, one matrix at a time. A QTensor is converted.

    `scale` fixes fp8_tensor's scale or nvfp4's global scale; values beyond its range saturate. `rounding` makes
    scales powers of two: "up" never clips, and "floor" is the OCP rule. MX formats default to "up".
    """
    _check_options(format, scale is not None, rounding, swizzle)
    spec = FORMATS[format]
    if not isinstance(tensor, QTensor):
        check_tensor("tensor", tensor, (*FLOAT_DTYPES, torch.float64), None)
    if len(tensor.shape) < 2 or tensor.shape[-1] % spec.values_per_byte:
        expected = "[..., N, K]" if spec.values_per_byte == 1 else f"[..., N, K] with an even K for {format}"
        raise shape_error("tensor", expected, tensor.shape)

    batch, rows, columns, device = tuple(tensor.shape[:-2]), tensor.shape[-2], tensor.shape[-1], tensor.device
    given = None if scale is None else _given_scales(scale, batch, device)
    grid = ScaleGrid(format, rows, columns)
    data = torch.empty((*batch, rows, columns // spec.values_per_byte), dtype=spec.data_dtype, device=device)
    scales = torch.empty((*batch, *grid.stored_shape), dtype=spec.scale_dtypes[0], device=device)
    global_scales = torch.empty(batch, dtype=torch.float32, device=device) if spec.has_global_scale else None
    encode = encode_e4m3 if spec.data_dtype == E4M3 else encode_e2m1

    for index in matrix_indices(tensor.shape):
        matrix = tensor.dequantize_matrix(index) if isinstance(tensor, QTensor) else tensor[index].detach().float()
        blocks = grid.split(matrix)
        fixed = None if given is None else given[index]
        if global_scales is not None:
            scaled, stored, global_scales[index] = _scale_in_two_levels(blocks, fixed)
        elif fixed is not None:
            scaled, stored = blocks / fixed.clamp(min=SMALLEST_SCALE), fixed
        else:
            scaled, stored = _scale_by_maximum(blocks, spec, rounding)
        data[index] = encode(grid.join(scaled))
        scales[index] = stored.reshape(grid.stored_shape)
    return QTensor(data, scales, format, global_scales)


def _check_options(format: str, has_scale: bool, rounding: str | None, swizzle: bool) -> None:
    check_choice("format", format, FORMATS)
    check_choice("rounding", rounding, (None, "up", "floor"))
    if swizzle:
        raise NotImplementedError("swizzle: expected False, got True; swizzled scales are not in this release")
    if has_scale and format not in ("fp8_tensor", "nvfp4"):
        raise ValueError(f"scale: expected None for {format}, which has no per-tensor scale, got a value")
    if rounding is not None and format == "nvfp4":
        raise ValueError(f"rounding: expected None for nvfp4, whose scales are e4m3, got {rounding!r}")
    if rounding is not None and has_scale:
        raise ValueError(f"rounding: expected None when scale is given, got {rounding!r}")


def _given_scales(scale: float | Tensor, batch: tuple[int, ...], device: torch.device) -> Tensor:
    """One float32 scale a matrix. A tensor's values go unchecked, since reading them would sync."""
    if not isinstance(scale, Tensor):
        check_positive("scale", scale)
        return torch.full(batch, scale, dtype=torch.float32, device=device)
    check_tensor("scale", scale, FLOAT_DTYPES, device)
    if scale.numel() == 1:
        scale = scale.reshape(())
    elif scale.shape != batch:
        raise shape_error("scale", f"{list(batch)} or a single value", scale.shape)
    return scale.detach().float().expand(batch)


def _block_maxima(blocks: Tensor) -> Tensor:
    return blocks.abs().amax((1, 3), keepdim=True)


def _scale_by_maximum(blocks: Tensor, spec: Format, rounding: str | None) -> tuple[Tensor, Tensor]:
    """The scaled values, and the scales as `spec` stores them."""
    maxima = _block_maxima(blocks)
    largest = E4M3_MAX if spec.data_dtype == E4M3 else E2M1_MAX
    if spec.scale_dtypes[0] == torch.uint8:
        exponents = _e8m0_scales(maxima, largest, rounding)
        # Multiply by the reciprocal: the smallest e8m0 is subnormal in float32.
        return blocks * decode_e8m0(2 * E8M0_BIAS - exponents), exponents
    scales = maxima / largest if rounding is None else decode_e8m0(_e8m0_scales(maxima, largest, rounding))
    scales = scales.clamp(min=SMALLEST_SCALE)
    return blocks / scales, scales


def _e8m0_scales(maxima: Tensor, largest: float, rounding: str | None) -> Tensor:
    """Compares mantissas instead of taking a logarithm, so that boundary cases are exact."""
    mantissa, exponent = torch.frexp(maxima)
    largest_mantissa, largest_exponent = math.frexp(largest)
    byte = exponent + (E8M0_BIAS - largest_exponent)
    if rounding != "floor":
        byte = byte + (mantissa > largest_mantissa)
    return byte.clamp(min=0).masked_fill(maxima == 0, 0).masked_fill(~maxima.isfinite(), E8M0_NAN).to(torch.uint8)


def _scale_in_two_levels(blocks: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """NVFP4: the scaled values, their e4m3 scales, and the float32 scale that brings those into e4m3's range."""
    maxima = _block_maxima(blocks)
    if global_scale is None:
        overall = maxima.amax() if maxima.numel() else maxima.new_zeros(())
        global_scale = (overall / (E2M1_MAX * E4M3_MAX)).clamp(min=SMALLEST_SCALE)
    scales = encode_e4m3(maxima / global_scale / E2M1_MAX)
    divisors = scales.float()
    return torch.where(divisors > 0, blocks / global_scale / divisors, 0.0), scales, global_scale
