"""The float32 logits of a router, and of a shared expert's gate."""

import torch
from torch import Tensor

from fp8moe.impls.register import binary_serves

LOGIT_PARTS = 4  # our kernel leaves a logit as this many sums, each over a part of K, for the next kernel to add
_MOST_TOKENS = 64  # with more, cuBLAS is the faster
_launch = torch.ops.fp8moe._router_logits.default


def router_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, batch_invariant: bool
) -> tuple[Tensor, Tensor | None]:
    """[parts, tokens, experts], and the gate's [parts, tokens]."""
    if not binary_serves(x.device):
        logits = x.double() @ weight.double().T
    elif len(x) > _MOST_TOKENS and weight.dtype == x.dtype and not batch_invariant:
        logits = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:
        both = x.new_empty(LOGIT_PARTS, len(x), len(weight) + (gate is not None), dtype=torch.float32)
        _launch(x, weight, bias, gate, both)
        return both[..., : len(weight)], None if gate is None else both[..., -1]
    return (logits if bias is None else logits.add_(bias)).float()[None], gate_logits(x, gate)


def gate_logits(x: Tensor, gate: Tensor | None) -> Tensor | None:
    """[parts, tokens]."""
    if gate is None:
        return None
    if not binary_serves(x.device):
        return (gate.double() @ x.double().T).float()
    logits = x.new_empty(LOGIT_PARTS, len(x), 1, dtype=torch.float32)
    _launch(x, None, None, gate, logits)
    return logits[..., 0]
