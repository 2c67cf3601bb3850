"""The kernels and fakes of the ops that lay out scales."""

import torch
from torch import Tensor

from fp8moe.formats.minifloats import BYTE_SCALE_DTYPES, E8M0
from fp8moe.formats.table import SWIZZLE_ROWS, ceil_div, round_up, swizzled_bytes
from fp8moe.impls.register import as_stack, binary_serves, for_binary, implements
from fp8moe.reference import scale_layouts
from fp8moe.runtime.checks import FLOAT_DTYPES, check_size, check_tensor, shape_error

_VECTOR_BYTES = 16


@implements("swizzle_scales")
def _swizzle_scales(scale: Tensor, *, fake: bool = False) -> Tensor:
    check_tensor("scale", scale, BYTE_SCALE_DTYPES, None)
    if scale.dim() < 2:
        raise shape_error("scale", "[..., rows, cols]", scale.shape)
    *batch, rows, columns = scale.shape
    swizzled = scale.new_empty((*batch, swizzled_bytes(rows, columns)), dtype=torch.uint8)
    if fake:
        return swizzled
    plain = scale.view(torch.uint8)
    if binary_serves(scale.device):
        torch.ops.fp8moe._swizzle.default(as_stack(plain, len(batch)), as_stack(swizzled, len(batch)))
    else:
        scale_layouts.swizzle(plain, swizzled)
    return swizzled


@implements("unswizzle_scales")
def _unswizzle_scales(swizzled: Tensor, rows: int, cols: int, *, fake: bool = False) -> Tensor:
    check_tensor("swizzled", swizzled, BYTE_SCALE_DTYPES, None)
    check_size("rows", rows)
    check_size("cols", cols)
    if swizzled.dim() < 1 or swizzled.shape[-1] != swizzled_bytes(rows, cols):
        raise shape_error("swizzled", f"[..., {swizzled_bytes(rows, cols)}] for {rows} x {cols} scales", swizzled.shape)
    batch = swizzled.shape[:-1]
    plain = swizzled.new_empty((*batch, rows, cols), dtype=torch.uint8)
    if fake:
        return plain
    swizzled = swizzled.view(torch.uint8)
    if binary_serves(plain.device):
        if not swizzled.is_contiguous() or swizzled.data_ptr() % _VECTOR_BYTES:
            swizzled = swizzled.clone(memory_format=torch.contiguous_format)
        torch.ops.fp8moe._unswizzle.default(as_stack(swizzled, len(batch)), as_stack(plain, len(batch)))
    else:
        scale_layouts.unswizzle(swizzled, plain)
    return plain


@implements("swizzle_expert_scales")
def _swizzle_expert_scales(scale: Tensor, counts: Tensor, *, fake: bool = False) -> tuple[Tensor, Tensor]:
    check_tensor("scale", scale, BYTE_SCALE_DTYPES, None)
    check_tensor("counts", counts, (torch.int32,), scale.device)
    if scale.dim() != 2:
        raise shape_error("scale", "[rows, cols]", scale.shape)
    if counts.dim() != 1:
        raise shape_error("counts", "[experts]", counts.shape)
    (rows, columns), (experts,) = scale.shape, counts.shape
    most_rows = (rows + experts * (SWIZZLE_ROWS - 1)) // SWIZZLE_ROWS * SWIZZLE_ROWS
    swizzled = scale.new_empty(swizzled_bytes(most_rows, columns), dtype=torch.uint8)
    starts = counts.new_empty(experts + 1)
    if fake:
        return swizzled, starts
    plain = scale.view(torch.uint8)
    if binary_serves(scale.device):
        torch.ops.fp8moe._swizzle_experts.default(plain[None], counts.contiguous(), swizzled[None], starts)
    else:
        scale_layouts.swizzle_experts(plain, counts, swizzled, starts)
    return swizzled, starts


@implements("transpose_scales")
def _transpose_scales(scale: Tensor, rows: int, height: int, pack_exponents: bool, *, fake: bool = False) -> Tensor:
    check_tensor("scale", scale, (*FLOAT_DTYPES, torch.uint8, E8M0), None)
    check_size("rows", rows)
    check_size("height", height, least=1)
    if scale.dim() < 2 or scale.shape[-2] != ceil_div(rows, height):
        raise shape_error("scale", f"[..., {ceil_div(rows, height)}, cols] for {rows} rows", scale.shape)
    *batch, _, columns = scale.shape
    words, dtype = (ceil_div(columns, 4), torch.int32) if pack_exponents else (columns, torch.float32)
    out = scale.new_empty((*batch, words, round_up(rows, _VECTOR_BYTES // 4)), dtype=dtype)
    if fake:
        return out
    if binary_serves(scale.device):
        stack = as_stack(for_binary(scale), len(batch))
        torch.ops.fp8moe._transpose_scales.default(stack, rows, height, as_stack(out, len(batch)))
    else:
        scale_layouts.transpose(scale, rows, height, out)
    return out
