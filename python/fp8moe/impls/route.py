"""The kernel and fake of the `route` op."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fp8moe.impls.register import binary_serves, implements
from fp8moe.reference import routing
from fp8moe.runtime.checks import FLOAT_DTYPES, VALUE_DTYPES, check_choice, check_shape, check_tensor, shape_error
from fp8moe.spec.arguments import MAX_TOP_K
from fp8moe.spec.problem import MAX_EXPERTS

SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
GROUP_SCORES = ("max", "top2_sum")

_MAX_TOKENS = 2**31 - 1
_launch = torch.ops.fp8moe._route.default


class Rule(NamedTuple):
    """In the order of the kernels' arguments."""

    bias: Tensor | None
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    group_score: str
    scale: float

    def encode(self) -> tuple[object, ...]:
        scoring, group_score = SCORINGS.index(self.scoring), GROUP_SCORES.index(self.group_score)
        return self.bias, scoring, self.renormalize, self.groups, self.top_groups, group_score, self.scale


def _checked_groups(experts: int, groups: int | None, top_groups: int | None) -> tuple[int, int]:
    if groups is None:
        if top_groups is not None:
            raise ValueError(f"top_groups: expected None without groups, got {top_groups}")
        return 1, 1
    if groups < 1 or experts % groups:
        raise ValueError(f"groups: expected a divisor of the {experts} experts, got {groups}")
    if top_groups is None or not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups: expected 1 to {groups} of the groups, got {top_groups}")
    return groups, top_groups


@functools.lru_cache  # a model asks for the same rule in every layer
def _checked_numbers(
    experts: int, top_k: int, scoring: str, groups: int | None, top_groups: int | None, group_score: str, scale: float
) -> tuple[int, int]:
    """Returns the groups and the top groups."""
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"logits: expected 1 to {MAX_EXPERTS} experts, got {experts}")
    check_choice("scoring", scoring, SCORINGS)
    check_choice("group_score", group_score, GROUP_SCORES)
    groups, top_groups = _checked_groups(experts, groups, top_groups)
    eligible = experts // groups * top_groups
    if not 1 <= top_k <= min(MAX_TOP_K, eligible):
        raise ValueError(f"top_k: expected 1 to {min(MAX_TOP_K, eligible)} of {eligible} eligible experts, got {top_k}")
    if not abs(scale) <= torch.finfo(torch.float32).max:
        raise ValueError(f"scale: expected a finite number in float32's range, got {scale}")
    return groups, top_groups


def checked_rule(
    experts: int,
    device: torch.device,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None,
    groups: int | None,
    top_groups: int | None,
    group_score: str,
    scale: float,
) -> Rule:
    groups, top_groups = _checked_numbers(experts, top_k, scoring, groups, top_groups, group_score, scale)
    if bias is not None:
        check_tensor("bias", bias, VALUE_DTYPES, device)
        check_shape("bias", bias, (experts,))
        bias = bias.float() if bias.dtype == torch.float64 else bias
    return Rule(bias, scoring, renormalize, groups, top_groups, group_score, scale)


@implements("route")
def _route(
    logits: Tensor,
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
    check_tensor("logits", logits, FLOAT_DTYPES, None)
    if logits.dim() != 2:
        raise shape_error("logits", "[tokens, experts]", logits.shape)
    (tokens, experts), device = logits.shape, logits.device
    rule = checked_rule(int(experts), device, top_k, scoring, renormalize, bias, groups, top_groups, group_score, scale)
    if not fake and tokens > _MAX_TOKENS:
        raise ValueError(f"logits: expected at most 2^31 - 1 tokens, got {tokens}")
    weights = torch.empty(tokens, top_k, dtype=torch.float32, device=device)
    ids = torch.empty(tokens, top_k, dtype=torch.int32, device=device)
    if fake:
        return weights, ids
    if binary_serves(device):
        _launch(logits, *rule.encode(), weights, ids)
    else:
        routing.route(logits, *rule, weights, ids)
    return weights, ids
