"""Whether an engine's routing rule is within `route`'s limits."""

from typing import Any

import torch
from torch import Tensor

from fp8moe.api.routing import route


def takes_rule(experts: int, top_k: int, bias: Tensor | None = None, **rule: Any) -> bool:
    """`bias` need not be loaded yet."""
    zeros = None if bias is None else torch.zeros_like(bias, device="cpu")
    try:
        route(torch.zeros(1, experts, device="cpu"), top_k, bias=zeros, **rule)
    except (TypeError, ValueError):
        return False
    return True
