"""One of transformers' MoE blocks as a single `moe_block` call."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules
from transformers.utils import output_capturing

from fp8moe.api.block import moe_block
from fp8moe.api.gradients import refusing_backward
from fp8moe.integrations.transformers import routers
from fp8moe.integrations.transformers.families import Family
from fp8moe.integrations.transformers.modules import RoutedExperts

_RECORDED_OUTSIDE_BLOCKS = ("hidden_states", "_hidden_states_layers", "attentions")


class OneCall(torch.nn.Module):
    """Goes before the block's own class, by which transformers still finds it."""

    experts: RoutedExperts
    family: Family
    part_types: dict[str, type]  # of the children that the call stands for
    holds_shared: bool  # `experts` then adds the shared expert, which has no module

    def forward(self, hidden_states: Tensor, *others: Any, **options: Any) -> Any:
        family, router = self.family, getattr(self, self.family.router)
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        if self._can_skip_parts(x, router):
            rule = family.rule(self)
            y, weights, _ = moe_block(x, self.experts.packed, router.weight, router.top_k, return_routing=True, **rule)
            y = refusing_backward(y, x, router.weight)
        elif self.holds_shared:
            _, weights, ids = router(hidden_states)
            y = self.experts(x, ids, weights)
        else:
            return super().forward(hidden_states, *others, **options)
        if family.shared and not self.holds_shared:
            shared = getattr(self, family.shared)(x)
            y = y + (getattr(self, family.shared_gate)(x).sigmoid() * shared if family.shared_gate else shared)
        y = y.view(hidden_states.shape)
        return (y, weights.to(y.dtype)) if family.returns_weights else y

    def _can_skip_parts(self, x: Tensor, router: Any) -> bool:
        if self.training or torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
            return False
        for name, kind in self.part_types.items():
            part = getattr(self, name)
            if _is_watched(part) or type(part) is not kind:
                return False
        return x.dtype != torch.float32 and router.weight.dtype in (x.dtype, torch.float32)  # autocast mixes them

    def extra_repr(self) -> str:
        return "one moe_block call" + (", with the shared expert" if self.holds_shared else "")


def join(block: Any, family: Family, holds_shared: bool) -> None:
    """Changes the block in place. Its `experts` are already ours."""
    block.__class__ = _one_call_class(block.__class__)
    block.family, block.holds_shared = family, holds_shared
    block.part_types = {name: type(getattr(block, name)) for name in (family.router, "experts")}
    for name in (family.shared, family.shared_gate):
        if name and holds_shared:
            delattr(block, name)


@functools.cache
def _one_call_class(original: type) -> type:
    return type(original.__name__, (OneCall, original), {})


def _is_watched(module: torch.nn.Module) -> bool:
    """Whether anyone would notice that it was not called."""
    if "forward" in module.__dict__:
        return True
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if hook is not routers.widen_inputs and not _is_idle_recorder(hook):
            return True
    return False


def _is_idle_recorder(hook: object) -> bool:
    """transformers installs all of its hooks when any output is first asked for, and never removes them."""
    collector = getattr(output_capturing, "_active_collector", None)
    if collector is None or getattr(hook, "__name__", None) != "output_capturing_hook":
        return False
    return all(key in _RECORDED_OUTSIDE_BLOCKS for key in collector.get() or ())
