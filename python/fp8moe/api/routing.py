"""From a router's logits to each token's experts and their weights."""

from torch import Tensor

from fp8moe.impls.route import GROUP_SCORES, SCORINGS
from fp8moe.runtime import ops
from fp8moe.runtime.checks import (
    FLOAT_DTYPES,
    VALUE_DTYPES,
    check_choice,
    check_flag,
    check_number,
    check_size,
    check_tensor,
)


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_score: str = "max",
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """float32 weights and int32 ids, both [T, top_k], from logits [T, E]: best first, with ties to the lower id.

    `scoring` is "softmax", "sigmoid" or "sqrt_softplus". `bias` [E] is added to the scores for choosing only. With
    `groups`, experts come from the best `top_groups` runs of E / groups, by `group_score`: "max" or "top2_sum". The
    weights are the chosen scores, over their sum if `renormalize`, times `scale`.

    A logit or bias of NaN or -Inf masks its expert, which loses to every other. The ids are always valid and distinct.
    """
    check_tensor("logits", logits, FLOAT_DTYPES, None)
    rule = rule_arguments(top_k, scoring, renormalize, bias, groups, top_groups, group_score, scale)
    weights, ids = ops.route(logits, *rule)
    return weights, ids


def rule_arguments(
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_score: str = "max",
    scale: float = 1.0,
) -> tuple[object, ...]:
    """The ops check the values. These are the mistakes that a schema would refuse less clearly, or let through."""
    check_size("top_k", top_k, least=1)
    check_choice("scoring", scoring, SCORINGS)
    check_flag("renormalize", renormalize)
    if bias is not None:
        check_tensor("bias", bias, VALUE_DTYPES, None)
    if groups is not None:
        check_size("groups", groups, least=1)
    if top_groups is not None:
        check_size("top_groups", top_groups, least=1)
    check_choice("group_score", group_score, GROUP_SCORES)
    check_number("scale", scale)
    return top_k, scoring, renormalize, bias, groups, top_groups, group_score, scale
