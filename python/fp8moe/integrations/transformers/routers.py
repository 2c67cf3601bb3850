"""Routers' float32 biases often lie in a narrow band on a large offset, so in 16 bits they choose other experts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fp8moe.checkpoint import names


def restore_biases(model: torch.nn.Module, stored: Iterable[tuple[str, Tensor]]) -> None:
    """`stored` has the float32 values of parameters that transformers may have rounded."""
    routers = set()
    for parameter, values in stored:
        path, _, leaf = parameter.rpartition(".")
        is_of_a_product = leaf == "bias" and names.is_router(path) and not names.is_tower(path)
        if is_of_a_product or names.ROUTING_TABLE.fullmatch(leaf):
            getattr(model.get_submodule(path), leaf).data = values.clone()
        if is_of_a_product:
            parts = path.split(".")
            routers.add(".".join(parts[: 1 + [*map(names.is_router, parts)].index(True)]))
    for path in routers:  # a linear layer takes operands of one dtype
        model.get_submodule(path).float().register_forward_pre_hook(widen_inputs, with_kwargs=True)


def widen_inputs(router: torch.nn.Module, *inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.float() if each.is_floating_point() else each, inputs)
