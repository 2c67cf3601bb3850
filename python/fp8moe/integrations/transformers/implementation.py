"""`experts_implementation="fp8moe"`, for models that transformers loaded itself."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fp8moe.checkpoint.detection import detect
from fp8moe.integrations.transformers import experts
from fp8moe.moe import Experts, fused_moe, prepare_experts

_REMEDY = "fp8moe.load_model reads the checkpoint without this limit"

# Kept apart from the modules, so that those can still be pickled.
_prepared: weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, Experts]] = weakref.WeakKeyDictionary()


def run_fp8_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Under expert parallelism a remote expert's id is past the last local one, so it adds nothing."""
    return fused_moe(hidden_states, _packed(module), top_k_weights, top_k_index)


def run_16_bit_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """Quantizing them here would change the model's results, which nobody asked for."""
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"fp8moe leaves {type(module).__name__} to transformers, since its weights are not quantized in memory; "
            "fp8moe.load_model keeps a checkpoint quantized on any device, and can quantize one",
            stacklevel=1,
        )
    return ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, hidden_states, top_k_index, top_k_weights)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _packed(module: Any) -> Experts:
    """A second copy of the weights, made again when they move or change."""
    state = [(p.device, p.data_ptr(), 0 if p.is_inference() else p._version) for p in module.parameters()]
    if module not in _prepared or _prepared[module][0] != state:
        _prepared[module] = state, _prepare(module)
    return _prepared[module][1]


def _prepare(module: Any) -> Experts:
    name, activation = type(module).__name__, experts.activation_of(module)
    if activation is None:
        raise ValueError(f"fp8moe has no kernel for the activation of this {name}")
    blocks = [] if module.block_size is None else [(module.block_size[0], module.block_size[1])]
    w13, w2 = (
        detect(getattr(module, weight).detach(), getattr(module, f"{weight}_scale_inv").detach(), None, blocks)
        for weight in (experts.first_projection(module), "down_proj")
    )
    if activation.gated and w13.format == "fp8_block" and w2.shape[-1] % w13.block[0]:
        raise ValueError(
            f"{name} joins the scales of gate and up, so it is unclear which rows they cover when I = {w2.shape[-1]} "
            f"is not a multiple of {w13.block[0]}; {_REMEDY}"
        )
    return prepare_experts(w13, w2, activation=activation)
