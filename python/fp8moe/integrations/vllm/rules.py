"""vLLM's routers as `route`'s arguments. Each is known by its exact name, as a subclass may route otherwise."""

from collections.abc import Callable
from typing import Any

_Rule = dict[str, Any] | None
_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


def _plain(router: Any) -> _Rule:
    return {}


def _biased(router: Any) -> _Rule:
    if router._hash_indices_table is not None or router.bias_vl is not None:  # these go by the token's id
        return None
    return {"bias": router.e_score_correction_bias, "scale": router.routed_scaling_factor}


def _grouped(router: Any) -> _Rule:
    groups, bias = router.num_expert_group, router.e_score_correction_bias
    if router.global_num_experts <= groups or router.global_num_experts % groups:  # vLLM then drops part of the rule
        return None
    return {
        "bias": bias,
        "groups": groups,
        "top_groups": router.topk_group,
        "group_score": "max" if bias is None else "top2_sum",
        "scale": router.routed_scaling_factor,
    }


_RULES: dict[str, Callable[[Any], _Rule]] = {
    "FusedTopKRouter": _plain,
    "FusedTopKBiasRouter": _biased,
    "GroupedTopKRouter": _grouped,
}


def rule_of(router: Any) -> _Rule:
    """None if the router does anything else, such as recording or remapping its choices."""
    read = _RULES.get(type(router).__name__)
    if read is None or router.scoring_func not in _SCORINGS or vars(router).get("num_fused_shared_experts"):
        return None
    if router.eplb_state is not None or router.capture_fn is not None or router._routing_replay_out is not None:
        return None
    if (rule := read(router)) is None:
        return None
    return {"scoring": _SCORINGS[router.scoring_func], "renormalize": bool(router.renormalize), **rule}
