"""The kernel and fake of the `moe_block` op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8moe.impls import route
from fp8moe.impls.logits import router_logits
from fp8moe.impls.register import binary_serves, implements
from fp8moe.impls.shared_expert import Routing, empty_slots, read_descriptor
from fp8moe.reference import routing as twin
from fp8moe.runtime import ops
from fp8moe.spec import arguments
from fp8moe.spec.descriptor import Flags

_route = torch.ops.fp8moe._route_block.default


@implements("moe_block")
def _moe_block(
    x: Tensor,
    packed: Sequence[Tensor],
    encoded: Sequence[int],
    router_weight: Tensor,
    router_bias: Tensor | None,
    expert_map: Tensor | None,
    weight_on_input: bool,
    out: Tensor,
    workspace: Tensor | None,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_score: str = "max",
    scale: float = 1.0,
    *,
    fake: bool = False,
) -> tuple[Tensor, Tensor]:
    descriptor, layer = read_descriptor(tuple(map(int, encoded)))
    device = packed[0].device
    arguments.check_rows(x, None, descriptor.input_width, device)
    arguments.check_router(x, router_weight, router_bias)
    arguments.check_expert_map(expert_map, device)
    arguments.check_buffers(x, descriptor.output_width, out, workspace, device)
    experts = int(router_weight.shape[0])
    rule = route.checked_rule(
        experts, device, top_k, scoring, renormalize, bias, groups, top_groups, group_score, scale
    )
    weights, ids = (
        x.new_empty(x.shape[0], top_k, dtype=torch.float32),
        x.new_empty(x.shape[0], top_k, dtype=torch.int32),
    )
    if fake:
        return weights, ids
    arguments.check_batch_size(len(x), top_k)

    gate = layer.parts.gate(packed) if layer else None
    logits, gate_logits = router_logits(x, router_weight, router_bias, gate, Flags.BATCH_INVARIANT in descriptor.flags)
    routing = Routing(weights, ids, expert_map, 1.0, weight_on_input)
    if not binary_serves(device):
        twin.route(logits[0], *rule, weights, ids)
    elif layer and layer.folds(routing):
        slots = empty_slots(x, top_k + layer.parts.shared.experts)
        _route(logits, *rule.encode(), weights, ids, gate_logits, descriptor.experts, *slots)
        layer.run_folded(x, None, packed, Routing(*slots, weight_on_input=weight_on_input), out, workspace)
        return weights, ids
    else:
        _route(logits, *rule.encode(), weights, ids, None, 0, None, None)
    if layer:
        layer.run(x, None, packed, routing, gate_logits, out, workspace)
    else:
        ops.fused_moe(x, None, packed, encoded, *routing, out, workspace)
    return weights, ids
