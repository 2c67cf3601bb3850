"""Runs a block's own code on made-up values, since a config or a later release can change what its class computes."""

import copy
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8moe.api.routing import route
from fp8moe.integrations.transformers import experts
from fp8moe.integrations.transformers.families import FAMILIES, Family
from fp8moe.spec.activation import Activation

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_TOKENS, _NEAR_TIES = 32, 1


def family_of(block: torch.nn.Module) -> Family | None:
    """None unless the block computes what its row says."""
    family = FAMILIES.get(type(block).__name__)
    if family is None or not type(block).__module__.startswith("transformers."):
        return None
    try:
        return family if _follows(block, family) else None
    except (AttributeError, TypeError, ValueError):  # other parts than the row names, or a rule that `route` refuses
        return None


def is_an_expert(mlp: torch.nn.Module, activation: Activation) -> bool:
    """Whether three matrices and that activation are all there is to it."""
    if {*mlp.state_dict()} != {f"{name}.weight" for name in PROJECTIONS}:
        return False
    twin = _with_children(
        mlp,
        gate_proj=_Function(lambda x: x.chunk(2, -1)[0].clone()),
        up_proj=_Function(lambda x: x.chunk(2, -1)[1].clone()),
        down_proj=torch.nn.Identity(),
    )
    return experts.activation_of(types.SimpleNamespace(_apply_gate=twin), activation) == activation


@torch.no_grad()
def _follows(block: Any, family: Family) -> bool:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    router = copy.deepcopy(getattr(block, family.router)).float()
    count, hidden = router.weight.shape
    for tensor in router.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(random(*tensor.shape) * (hidden**-0.5 if tensor.dim() > 1 else 0.25))
    x, factors = random(_TOKENS, hidden), random(count)

    def routed(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return x * (factors[ids.long()] * weights).sum(1, keepdim=True)

    children = {family.router: router, "experts": _Function(routed)}
    expected = torch.zeros_like(x)
    if family.shared:
        children[family.shared], expected = _Function(torch.cos), x.cos()
    if family.shared_gate:
        children[family.shared_gate], expected = _Function(lambda x: x[..., :1]), expected * x[:, :1].sigmoid()
    twin = _with_children(block, **children)
    rule = family.rule(twin)
    logits = torch.nn.functional.linear(x, router.weight, rule.pop("router_bias", None))
    weights, ids = route(logits, router.top_k, **rule)
    expected += routed(x, ids, weights)

    y = twin(x[None].clone())
    if family.returns_weights:
        y, _ = y
    if not isinstance(y, Tensor) or y.shape != (1, *x.shape):
        return False
    return int((~torch.isclose(y[0], expected, rtol=1e-4, atol=1e-4).all(1)).sum()) <= _NEAR_TIES


def _with_children(module: torch.nn.Module, **children: torch.nn.Module) -> Any:
    twin = copy.copy(module)
    twin._modules, twin.training = {**module._modules, **children}, False
    return twin


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function
