"""A whole mixture-of-experts block, from tokens to its output."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from fp8moe.api.moe import Experts, check_experts, identity_terms
from fp8moe.api.routing import rule_arguments
from fp8moe.runtime import ops
from fp8moe.runtime.checks import check_flag, shape_error
from fp8moe.spec.arguments import check_buffers, check_expert_map, check_router, check_rows


@overload
def moe_block(
    x: Tensor, experts: Experts, router_weight: Tensor, top_k: int, *, return_routing: Literal[True], **options: Any
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def moe_block(
    x: Tensor,
    experts: Experts,
    router_weight: Tensor,
    top_k: int,
    *,
    return_routing: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
def moe_block(
    x: Tensor,
    experts: Experts,
    router_weight: Tensor,
    top_k: int,
    *,
    router_bias: Tensor | None = None,
    return_routing: bool = False,
    expert_map: Tensor | None = None,
    weight_on_input: bool | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    **rule: Any,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`fused_moe(x, experts, *route(x @ router_weight.T + router_bias, top_k, **rule))`, with float32 logits.

    x is [T, H] in 16 bits, and `router_weight` [E, H] in its dtype or in float32. With `return_routing`, the result is
    (y, topk_weights, topk_ids). The other arguments are `fused_moe`'s.
    """
    check_experts(experts)
    device, hidden, identity = experts.device, experts._input_width, experts.identity_ids
    check_rows(x, None, hidden, device)
    check_router(x, router_weight, router_bias)
    check_flag("return_routing", return_routing)
    if expert_map is None:
        expert_map = experts.expert_map
    if weight_on_input is None:
        weight_on_input = experts.weight_on_input
    check_expert_map(expert_map, device)
    check_buffers(x, hidden, out, workspace, device)
    ids = max(experts._experts if expert_map is None else expert_map.shape[0], identity.stop)
    if router_weight.shape[0] != ids:
        expected = f"[{ids}, {hidden}], a row for each {'expert' if expert_map is None else 'entry of expert_map'}"
        raise shape_error("router_weight", expected, router_weight.shape)
    passes_tokens_on = identity.stop > identity.start  # torch 2.11 cannot compile a range's truth
    tokens = x.clone() if passes_tokens_on and out is not None else x  # `out` may be x
    if out is None:
        out = torch.empty(x.shape[0], hidden, dtype=x.dtype, device=device)
    layer = (experts._packed, experts._descriptor, router_weight, router_bias, expert_map, weight_on_input)
    topk_weights, topk_ids = ops.moe_block(x, *layer, out, workspace, *rule_arguments(top_k, **rule))
    if passes_tokens_on:
        out.detach().add_(identity_terms(tokens, topk_weights, topk_ids, identity))
    return (out, topk_weights, topk_ids) if return_routing else out
