"""Checks on the arguments of a call. They run on every eager call, so they read metadata only, and little of it."""

import torch
from torch import Tensor

from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import E4M3
from fp8moe.formats.table import GROUP, ceil_div
from fp8moe.runtime.checks import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    check_number,
    check_shape,
    check_tensor,
    either,
    shape_error,
)
from fp8moe.spec.problem import MAX_EXPERTS

MAX_TOP_K = 32
ROW_LIMIT = 2**31
INDEX_DTYPES = (torch.int32, torch.int64)

_TOKEN_FORMATS = ("fp8_group", "fp8_channel", "fp8_tensor")


def split_tokens(x: Tensor | QTensor) -> tuple[Tensor, Tensor | None]:
    """`x` and `x_scale` as the ops take them."""
    if not isinstance(x, QTensor):
        return x, None
    if x.format not in _TOKEN_FORMATS:
        raise ValueError(f"x: expected a QTensor in {either(_TOKEN_FORMATS)}, got {x.format}")
    if x.has_scale_per_half:
        raise shape_error("scale of x", f"[{x.data.shape[0]}]", x.scale.shape)
    scale = x.scale.float()
    if x.format == "fp8_tensor":
        scale = scale[..., None, None].expand(*x.data.shape[:-1], 1)
    return x.data, scale


def join_tokens(x: Tensor, x_scale: Tensor) -> QTensor:
    """The inverse of `split_tokens`."""
    return QTensor(x, x_scale, "fp8_channel" if x_scale.shape[-1] == 1 else "fp8_group")


def as_rows(tensor: Tensor) -> Tensor:
    """[..., width] as [rows, width]: a view where the strides allow one."""
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def check_batch_size(tokens: int, top_k: int) -> None:
    if not 1 <= top_k <= MAX_TOP_K:
        raise ValueError(f"top_k: expected 1 to {MAX_TOP_K} experts a token, got {top_k}")
    if not 0 <= tokens * top_k < ROW_LIMIT:
        raise ValueError(f"tokens * top_k: expected at least 0 and below 2^31, got {tokens} * {top_k}")


def check_rows(x: Tensor, x_scale: Tensor | None, width: int, device: torch.device) -> None:
    """x is [rows, width]."""
    _check_values(x, x_scale, device)
    shape = x.shape
    if len(shape) != 2 or shape[1] != width:
        raise shape_error("x", f"[tokens, {width}]", shape)


def check_masked_rows(x: Tensor, x_scale: Tensor | None, experts: int, width: int, device: torch.device) -> None:
    """x is [experts, capacity, width]."""
    _check_values(x, x_scale, device)
    shape = x.shape
    if len(shape) != 3 or shape[0] != experts or shape[2] != width:
        raise shape_error("x", f"[{experts}, capacity, {width}]", shape)


def check_dense_rows(x: Tensor, x_scale: Tensor | None, width: int, device: torch.device) -> None:
    """x is [..., width]."""
    _check_values(x, x_scale, device)
    shape = x.shape
    if not shape or shape[-1] != width:
        raise shape_error("x", f"[..., {width}]", shape)
    check_row_count(x.numel() // width)


def check_row_count(rows: int) -> None:
    if rows >= ROW_LIMIT:
        raise ValueError(f"x: expected fewer than 2^31 rows, got {rows}")


def _check_values(x: Tensor, x_scale: Tensor | None, device: torch.device) -> None:
    if x_scale is None:
        check_tensor("x", x, HALF_DTYPES, device)
        return
    check_tensor("x", x, (E4M3,), device)
    check_tensor("x_scale", x_scale, (torch.float32,), device)
    if x.dim() > 0:
        per_token, per_group = (*x.shape[:-1], 1), (*x.shape[:-1], ceil_div(x.shape[-1], GROUP))
        if x_scale.shape != per_token and x_scale.shape != per_group:
            raise shape_error("x_scale", f"{list(per_token)} or {list(per_group)}", x_scale.shape)


def check_routing(
    tokens: int,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    output_scale: float,
    device: torch.device,
) -> None:
    check_tensor("topk_ids", topk_ids, INDEX_DTYPES, device)
    check_tensor("topk_weights", topk_weights, FLOAT_DTYPES, device)
    shape = topk_ids.shape
    if len(shape) != 2 or shape[0] != tokens:
        raise shape_error("topk_ids", f"[{tokens}, top_k]", shape)
    check_shape("topk_weights", topk_weights, shape)
    check_batch_size(tokens, shape[1])
    check_number("output_scale", output_scale)
    check_expert_map(expert_map, device)


def check_expert_map(expert_map: Tensor | None, device: torch.device) -> None:
    if expert_map is not None:
        check_tensor("expert_map", expert_map, INDEX_DTYPES, device)
        if expert_map.dim() != 1:
            raise shape_error("expert_map", "[global experts]", expert_map.shape)


def check_router(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_tensor("router_weight", weight, (x.dtype, torch.float32), x.device)
    if weight.dim() != 2 or weight.shape[1] != x.shape[1] or not 1 <= weight.shape[0] <= MAX_EXPERTS:
        raise shape_error("router_weight", f"[1 to {MAX_EXPERTS} experts, {x.shape[1]}]", weight.shape)
    if bias is not None:
        check_tensor("router_bias", bias, FLOAT_DTYPES, x.device)
        check_shape("router_bias", bias, (weight.shape[0],))


def check_counts(counts: Tensor, experts: int, rows: int, device: torch.device) -> None:
    check_tensor("counts", counts, (torch.int32,), device)
    check_shape("counts", counts, (experts,))
    check_row_count(rows)


def check_one_matrix(name: str, experts: int) -> None:
    if experts != 1:
        raise ValueError(f"{name}: expected one [N, K] matrix, got {experts} experts; grouped_gemm takes those")


def check_bias(bias: Tensor | None, width: int, device: torch.device) -> None:
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, device)
        check_shape("bias", bias, (width,))


def default_out_dtype(x: Tensor) -> torch.dtype:
    return torch.bfloat16 if x.dtype == E4M3 else x.dtype


def check_buffers(x: Tensor, width: int, out: Tensor | None, workspace: Tensor | None, device: torch.device) -> None:
    if out is not None:
        check_tensor("out", out, HALF_DTYPES if x.dtype == E4M3 else (x.dtype,), device)
        check_shape("out", out, (*x.shape[:-1], width))
        if not out.is_contiguous() and any(step == 0 and out.shape[i] > 1 for i, step in enumerate(out.stride())):
            raise ValueError(f"out: expected elements that do not share memory, got strides {out.stride()}")
    if workspace is not None:
        check_tensor("workspace", workspace, (torch.uint8,), device)
        if not workspace.is_contiguous():
            raise ValueError(f"workspace: expected a contiguous tensor, got strides {workspace.stride()}")
