"""Scales in the layouts that other libraries' GEMMs read."""

import torch
from torch import Tensor

from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import BYTE_SCALE_DTYPES, E8M0_NAN, decode_scale, encode_e8m0
from fp8moe.runtime import ops
from fp8moe.runtime.checks import check_choice, check_size, check_tensor, either

# For each layout, the formats that DeepGEMM takes, and the sizes of fp8_block's blocks.
_DEEPGEMM = {
    "sm90": (("fp8_group", "fp8_block"), ((128, 128),)),
    "sm100": (("fp8_group", "fp8_block", "mxfp8", "mxfp4"), ((128, 128), (32, 32))),
}


def swizzle_scales(scale: Tensor) -> Tensor:
    """One-byte scales [..., rows, cols] as uint8 [..., bytes] in the 128x4 layout. Each matrix is padded with zeros."""
    check_tensor("scale", scale, BYTE_SCALE_DTYPES, None)
    swizzled: Tensor = ops.swizzle_scales(scale)
    return swizzled


def unswizzle_scales(swizzled: Tensor, rows: int, cols: int) -> Tensor:
    """The inverse of `swizzle_scales`: uint8 [..., rows, cols]."""
    check_tensor("swizzled", swizzled, BYTE_SCALE_DTYPES, None)
    check_size("rows", rows)
    check_size("cols", cols)
    plain: Tensor = ops.unswizzle_scales(swizzled, rows, cols)
    return plain


def swizzle_expert_scales(scale: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Swizzles [rows, cols] scales that are sorted by expert, with each run of `counts[e]` rows padded on its own.

    Returns the bytes, which have room for any counts, and int32 [E + 1]: each expert's first padded row, then the end.
    """
    check_tensor("scale", scale, BYTE_SCALE_DTYPES, None)
    check_tensor("counts", counts, (torch.int32,), None)
    swizzled, starts = ops.swizzle_expert_scales(scale, counts)
    return swizzled, starts


def deepgemm_scales(tensor: QTensor, layout: str) -> Tensor:
    """The scales of `tensor` as DeepGEMM reads them on "sm90" or "sm100".

    sm100 holds only powers of two. Any other scale raises on the CPU. Where a check would sync, it becomes NaN.
    """
    if not isinstance(tensor, QTensor):
        raise TypeError(f"tensor: expected a QTensor, got {type(tensor).__name__}")
    check_choice("layout", layout, _DEEPGEMM)
    formats, blocks = _DEEPGEMM[layout]
    if tensor.format not in formats:
        raise ValueError(f"tensor: expected {either(formats)} for the {layout} layout, got {tensor.format}")
    check_choice(f"block for the {layout} layout", tensor.block, blocks)
    if layout == "sm90" and tensor.format == "fp8_block":
        return decode_scale(tensor.scale.detach()).contiguous()
    if layout == "sm100" and tensor.device.type == "cpu" and not torch.compiler.is_compiling():
        _check_powers_of_two(decode_scale(tensor.scale.detach()))
    rows = tensor.shape[-2]
    words: Tensor = ops.transpose_scales(tensor.unswizzled().scale, rows, tensor.grid.height, layout == "sm100")
    return words.transpose(-2, -1)[..., :rows, :]


def _check_powers_of_two(scale: Tensor) -> None:
    others = scale[(encode_e8m0(scale) == E8M0_NAN) & ~scale.isnan()]
    if len(others):
        raise ValueError(
            f"tensor: expected scales that are powers of two for the sm100 layout, got {others[0].item():g}; "
            'quantize(tensor, format, rounding="up") makes them so'
        )
