"""A weight's format, from the dtypes and shapes of its tensors. It reads no values, so meta tensors serve too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import E4M3, E8M0
from fp8moe.formats.table import BLOCKS, GROUP, MX_GROUP, ceil_div
from fp8moe.runtime.checks import FLOAT_DTYPES, either

PACKED_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
INTEGERS_READ = "only INT4 is supported, where the config says pack-quantized, awq, gptq or w4afp8"
_EXPONENT_DTYPES = (torch.uint8, E8M0)


def detect(data: Tensor, scale: Tensor, global_scale: Tensor | None, blocks: Sequence[tuple[int, int]]) -> QTensor:
    """`data` is [..., N, K] in e4m3, or packed. `blocks` are the block sizes that the config gives.

    The result holds views. A ValueError says why the tensors make no format.
    """
    if data.dtype in PACKED_DTYPES:
        return _fp4(data.view(torch.uint8), scale, global_scale)
    if global_scale is not None:
        raise ValueError("it is FP8 with a global scale, which no supported format has")
    if scale.dtype not in (*FLOAT_DTYPES, *_EXPONENT_DTYPES):
        raise ValueError(f"it is FP8 with scales in {scale.dtype}, which is not supported")
    *experts, rows, columns = data.shape
    if scale.dim() == data.dim() + 2 and scale.shape[-1] == scale.shape[-3] == 1:  # ModelOpt's blocks
        scale = scale[..., 0, :, 0]

    def grid(block: tuple[int, int]) -> tuple[int, ...]:
        return (*experts, ceil_div(rows, block[0]), ceil_div(columns, block[1]))

    is_float = scale.dtype in FLOAT_DTYPES
    if not is_float and scale.shape == grid((1, MX_GROUP)):
        return QTensor(data, scale, "mxfp8")
    block = next((block for block in blocks if scale.shape == grid(block)), None)
    if block is not None and block in BLOCKS:
        return QTensor(data, scale if is_float else scale.view(E8M0), "fp8_block", block=block)
    if is_float:
        if block is None and (one_each := _one_for_each_matrix(scale, experts)) is not None:
            return QTensor(data, one_each, "fp8_tensor")
        if scale.shape in ((*experts, rows), (*experts, rows, 1)):
            return QTensor(data, scale.reshape(*experts, rows, 1), "fp8_channel")
        if experts and scale.shape in ((*experts, 2), (*experts, 2, 1)) and block is None:
            return QTensor(data, scale.reshape(*experts, 2), "fp8_tensor")
        if block in (None, (1, GROUP)) and scale.shape == grid((1, GROUP)):
            return QTensor(data, scale, "fp8_group")
    if block is not None:
        supported = either(f"{height}x{width}" for height, width in BLOCKS)
        raise ValueError(f"its {block[0]}x{block[1]} blocks of {scale.dtype} scales are not supported; {supported} are")
    stated = either(f"{list(grid(block))} for {block[0]}x{block[1]} blocks" for block in blocks)
    raise ValueError(
        f"its scales are {scale.dtype} {list(scale.shape)}, which fits no format for FP8 values {list(data.shape)}: "
        f"expected {stated}, one a matrix, one a row, or MXFP8's"
    )


def _fp4(data: Tensor, scale: Tensor, global_scale: Tensor | None) -> QTensor:
    if scale.dtype in FLOAT_DTYPES:
        raise ValueError(f"it holds integers with float scales, as INT4 and INT8 do; {INTEGERS_READ}")
    if scale.dim() != data.dim():  # a QTensor would take them for swizzled, which nothing in a file can confirm
        raise ValueError(f"expected a row of scales for each row of FP4 values, got shape {list(scale.shape)}")
    if global_scale is None:
        if scale.dtype == E4M3:
            raise ValueError("it is NVFP4, and its global scale (weight_scale_2 or weight_global_scale) is missing")
        return QTensor(data, scale, "mxfp4")
    one_each = _one_for_each_matrix(global_scale, data.shape[:-2])
    if one_each is None:
        raise ValueError(f"expected one global scale for each matrix, got shape {list(global_scale.shape)}")
    return QTensor(data, scale.view(E4M3) if scale.dtype == torch.uint8 else scale, "nvfp4", one_each.float())


def _one_for_each_matrix(scale: Tensor, experts: Sequence[int]) -> Tensor | None:
    if scale.numel() == 1:  # also when all experts share it
        return scale.reshape(()).expand(experts)
    return scale.reshape(experts) if experts and len(scale) == scale.numel() == experts[0] else None
