"""The MoE blocks of transformers whose routing `moe_block` knows."""

from collections.abc import Callable
from typing import Any, NamedTuple

Rule = dict[str, Any]  # keyword arguments of `moe_block`


class Family(NamedTuple):
    """`router`, `shared` and `shared_gate` name children of the block."""

    rule: Callable[[Any], Rule]  # of the block, at each call, since users change a router's settings
    router: str = "gate"
    shared: str | None = None
    shared_gate: str | None = None
    returns_weights: bool = False


def _softmax(block: Any) -> Rule:
    return {}


def _qwen(block: Any) -> Rule:
    return {"renormalize": bool(block.gate.norm_topk_prob)}


def _gpt_oss(block: Any) -> Rule:
    return {"router_bias": block.router.bias}


def _minimax_m2(block: Any) -> Rule:
    return {"scoring": "sigmoid", "bias": block.e_score_correction_bias}


def _deepseek_v2(block: Any) -> Rule:
    gate = block.gate
    groups = {} if gate.topk_method == "greedy" else {"groups": gate.num_group, "top_groups": gate.topk_group}
    return {"renormalize": False, "scale": gate.routed_scaling_factor, **groups}


def _deepseek_v3(block: Any) -> Rule:
    gate = block.gate
    return {
        "scoring": "sigmoid",
        "renormalize": bool(gate.norm_topk_prob),
        "bias": gate.e_score_correction_bias,
        "groups": gate.num_group,
        "top_groups": gate.topk_group,
        "group_score": "top2_sum",
        "scale": gate.routed_scaling_factor,
    }


def _deepseek_v4(block: Any) -> Rule:
    gate = block.gate  # one that looks ids up by token has no bias, and so fails its probe
    return {"scoring": "sqrt_softplus", "bias": gate.e_score_correction_bias, "scale": gate.routed_scaling_factor}


_ROWS = {
    "MixtralSparseMoeBlock MiniMaxSparseMoeBlock Qwen3VLMoeTextSparseMoeBlock": Family(_softmax),
    "GraniteMoeMoE GraniteMoeHybridMoE GraniteMoeSharedMoE": Family(_softmax, "router"),
    "Qwen3MoeSparseMoeBlock Qwen3OmniMoeThinkerTextSparseMoeBlock MellumSparseMoeBlock": Family(_qwen),
    "OlmoeSparseMoeBlock FlexOlmoSparseMoeBlock": Family(_qwen),
    "Qwen2MoeSparseMoeBlock Qwen3NextSparseMoeBlock Qwen4ExpTextSparseMoeBlock": Family(
        _qwen, shared="shared_expert", shared_gate="shared_expert_gate"
    ),
    "Qwen3_5MoeSparseMoeBlock": Family(_softmax, shared="shared_expert", shared_gate="shared_expert_gate"),
    "GptOssMLP": Family(_gpt_oss, "router", returns_weights=True),
    "MiniMaxM2SparseMoeBlock": Family(_minimax_m2),
    "DeepseekV2Moe DeepseekOcr2TextMoe": Family(_deepseek_v2, shared="shared_experts"),
    "DeepseekV3MoE DeepseekV32MoE Dots1MoE ExaoneMoeSparseMoEBlock HYV4MoE KimiLinearMoE SolarOpenMoE "
    "Glm4MoeMoE Glm4MoeLiteMoE Glm4vMoeTextMoE GlmMoeDsaMoE Glm5NextTextMoE": Family(
        _deepseek_v3, shared="shared_experts"
    ),
    "DeepseekV4SparseMoeBlock": Family(_deepseek_v4, shared="shared_experts"),
}
# By the name of the block's class.
FAMILIES = {name: family for names, family in _ROWS.items() for name in names.split()}
