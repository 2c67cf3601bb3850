"""The twins of the routing kernels."""

import math

import torch
from torch import Tensor

_FLOAT32 = torch.finfo(torch.float32)
_SUM_GUARD = 1e-20  # DeepSeek's, which keeps scores that are all zero from giving NaN


def _sanitized(values: Tensor) -> Tensor:
    return values.nan_to_num(nan=-math.inf, posinf=_FLOAT32.max, neginf=-math.inf)


def _scores(logits: Tensor, scoring: str) -> Tensor:
    """In float64, then rounded: in float32, a CPU's vector and scalar code can score equal logits differently."""
    logits = logits.double()
    if scoring == "softmax":
        scores = logits.softmax(dim=1).nan_to_num(nan=0.0)  # NaN comes from a row of -Inf
    elif scoring == "sigmoid":
        scores = logits.sigmoid()
    else:
        scores = torch.nn.functional.softplus(logits).sqrt()
    return scores.masked_fill(scores < _FLOAT32.tiny, 0.0).float()  # the kernel's exp flushes subnormals


def _best_first(values: Tensor) -> Tensor:
    """Indices, the lower first among equals, which `topk` does not promise. Adding zero makes -0 tie with +0."""
    return (values + 0.0).argsort(dim=-1, descending=True, stable=True)


def _group_scores(ranked: Tensor, summed: Tensor, group_score: str) -> Tensor:
    """Both are [T, groups, size]. A masked expert adds nothing to a sum, and a group with no other is masked."""
    best = ranked.amax(dim=2)
    if group_score == "max":
        return best
    top_two = ranked.topk(min(2, ranked.shape[2]), dim=2)
    sums = summed.gather(2, top_two.indices).masked_fill(top_two.values.isneginf(), 0.0).sum(dim=2)
    return sums.masked_fill(best.isneginf(), -math.inf)


def route(
    logits: Tensor,
    bias: Tensor | None,
    scoring: str,
    renormalize: bool,
    groups: int,
    top_groups: int,
    group_score: str,
    scale: float,
    topk_weights: Tensor,
    topk_ids: Tensor,
) -> None:
    logits = _sanitized(logits.float())
    scores = _scores(logits, scoring)
    if bias is None:
        ranked, summed = logits, scores  # scores may saturate or underflow, and tie
    else:
        ranked = summed = _sanitized(scores + bias.float()).masked_fill(logits.isneginf(), -math.inf)

    grid = (groups, logits.shape[1] // groups)
    group_scores = _group_scores(ranked.unflatten(1, grid), summed.unflatten(1, grid), group_score)
    kept_groups = _best_first(group_scores)[:, :top_groups].sort(dim=1).values
    eligible = torch.arange(logits.shape[1], device=logits.device).view(grid)[kept_groups].flatten(1)
    ids = eligible.gather(1, _best_first(ranked.gather(1, eligible))[:, : topk_ids.shape[1]])

    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + _SUM_GUARD)
    topk_weights.copy_(weights * scale)
    topk_ids.copy_(ids)


def append_shared_slots(
    topk_weights: Tensor,
    topk_ids: Tensor,
    scale: float,
    gate_logits: Tensor | None,
    routed_experts: int,
    slot_weights: Tensor,
    slot_ids: Tensor,
) -> None:
    top_k, slots = topk_ids.shape[1], slot_ids.shape[1]
    slot_ids[:, :top_k] = topk_ids.masked_fill((topk_ids < 0) | (topk_ids >= routed_experts), -1)
    slot_ids[:, top_k:] = routed_experts + torch.arange(slots - top_k, device=slot_ids.device)
    slot_weights[:, :top_k] = topk_weights.float() * scale
    slot_weights[:, top_k:] = 1.0 if gate_logits is None else _scores(gate_logits.sum(0)[:, None], "sigmoid")
