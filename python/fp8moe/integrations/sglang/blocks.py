"""Runs a block's gate, top-k and experts as one `moe_block` call, and leaves the rest of the block to SGLang.

SGLang has no layer that owns all three. So the gate and top-k only hand the experts a note of their call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.environ import envs
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from torch import Tensor

from fp8moe.api.block import moe_block
from fp8moe.integrations.serving.routing import takes_rule
from fp8moe.integrations.sglang import settings
from fp8moe.integrations.sglang.moe import MoEMethod


class _Family(NamedTuple):
    block: str
    gate_returns_bias: bool


# By the model's class. Others reuse these blocks, and read their logits or their choices.
_FAMILIES = {
    "Qwen3MoeForCausalLM": _Family("Qwen3MoeSparseMoeBlock", gate_returns_bias=True),
    **dict.fromkeys(("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM"), _Family("DeepseekV2MoE", False)),
}
# These record the choices, remap them, or route tokens apart from their experts.
_SWITCHES_OF_ROUTING = (
    *("enable_return_routed_experts", "expert_distribution_recorder_mode", "enable_expert_distribution_metrics"),
    *("enable_eplb", "ep_num_redundant_experts", "ep_dispatch_algorithm", "enable_waterfill"),
    "enable_two_batch_overlap",
)


class _Postponed(NamedTuple):
    """It is no tensor, so code that we do not know of fails on it."""

    tokens: Tensor
    run: Callable[[], Any]  # SGLang's own way to the result
    format: Any = TopKOutputFormat.STANDARD


def join_blocks(model: torch.nn.Module) -> None:
    """Before the weights are loaded."""
    family = _FAMILIES.get(type(model).__name__)
    if family is None or _is_routing_watched():
        return
    for block in model.modules():
        if type(block).__name__ == family.block and _is_local_and_plain(block) and (rule := _rule_of(block)):
            _OneCall(block, family, rule).install()


class _OneCall:
    def __init__(self, block: Any, family: _Family, rule: dict[str, Any]) -> None:
        self._block, self._family, self._rule = block, family, rule
        self._gate, self._topk, self._experts = block.gate.forward, block.topk.forward, block.experts.forward

    def install(self) -> None:
        block = self._block
        block.gate.forward, block.topk.forward, block.experts.forward = self.gate, self.topk, self.experts
        block.experts.quant_method.last_is_shared = bool(block.experts.num_fused_shared_experts)

    def gate(self, x: Tensor, *others: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():  # SGLang's compiler splits its graphs at its own op
            return self._gate(x, *others, **options)
        if self._family.gate_returns_bias:
            return _Postponed(x, lambda: self._gate(x, *others, **options)[0]), None
        return _Postponed(x, lambda: self._gate(x, *others, **options))

    def topk(self, x: Tensor, logits: Any, **options: Any) -> Any:
        if not isinstance(logits, _Postponed):
            return self._topk(x, logits, **options)
        choices = _Postponed(logits.tokens, lambda: self._topk(x, logits.run(), **options))
        return choices if all(option is None for option in options.values()) else choices.run()

    def experts(self, hidden_states: Tensor, topk_output: Any, **options: Any) -> Any:
        if isinstance(topk_output, _Postponed):
            if topk_output.tokens is hidden_states:
                gate, packed = self._block.gate, self._block.experts.quant_method.ready_experts()
                bias = self._block.topk.topk_config.correction_bias
                return moe_block(hidden_states, packed, gate.weight, bias=bias, **self._rule)
            topk_output = topk_output.run()
        return self._experts(hidden_states, topk_output, **options)


def _is_routing_watched() -> bool:
    arguments = settings.current()
    return (
        any(getattr(arguments, name, None) for name in _SWITCHES_OF_ROUTING)
        or dp_attention.is_dp_attention_enabled()
        or arguments.init_expert_location != "trivial"
        or not utils.get_moe_a2a_backend().is_none()
        or bool(envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get() or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get())
    )


def _is_local_and_plain(block: Any) -> bool:
    experts, gate = block.experts, block.gate
    if type(experts) is not FusedMoE or type(block.topk) is not TopK or not isinstance(experts.quant_method, MoEMethod):
        return False
    config = experts.moe_runner_config
    return (
        experts.moe_ep_size == 1
        and not (experts.reduce_results or config.apply_router_weight_on_input)
        and not experts.should_fuse_routed_scaling_factor_in_topk
        and {name for name, _ in gate.named_parameters()} <= {"weight", "e_score_correction_bias"}
        and gate.weight.dtype in (config.params_dtype, torch.float32)
        and gate.weight.shape == (experts.num_local_experts - experts.num_fused_shared_experts, experts.hidden_size)
    )


def _rule_of(block: Any) -> dict[str, Any] | None:
    """`moe_block`'s arguments but for the bias, which loading may replace."""
    config, shared = block.topk.topk_config, block.experts.num_fused_shared_experts
    has_bias = config.correction_bias is not None
    if config.custom_routing_function is not None or config.apply_routed_scaling_factor_on_output:
        return None
    if config.scoring_func != ("sigmoid" if has_bias else "softmax") or (has_bias and not config.use_grouped_topk):
        return None
    factor = block.experts.moe_runner_config.routed_scaling_factor
    # Only then does every version give a fused shared expert the weight 1.
    if shared and not (shared == 1 and config.renormalize and config.routed_scaling_factor == factor):
        return None
    rule = {"top_k": config.top_k - shared, "scoring": config.scoring_func, "renormalize": bool(config.renormalize)}
    rule["scale"] = 1.0 if factor is None else factor
    if config.use_grouped_topk:
        rule |= {"groups": config.num_expert_group, "top_groups": config.topk_group}
        rule["group_score"] = "top2_sum" if has_bias else "max"
    return rule if takes_rule(len(block.gate.weight), bias=config.correction_bias, **rule) else None
