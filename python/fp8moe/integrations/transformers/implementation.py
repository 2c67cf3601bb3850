"""`experts_implementation="fp8moe"`, for models that transformers loaded itself."""

import contextlib
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fp8moe.api.gradients import refusing_backward
from fp8moe.api.moe import Experts, fused_moe, prepare_experts
from fp8moe.checkpoint.detection import detect
from fp8moe.formats import QTensor
from fp8moe.integrations.transformers import experts
from fp8moe.integrations.transformers.writes import reading, state_of
from fp8moe.spec.activation import Activation

_REMEDY = "fp8moe.load_model reads the checkpoint without this limit"

# Kept apart from the modules, so that those can still be pickled.
_prepared: weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, Experts]] = weakref.WeakKeyDictionary()


def run_fp8_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Under expert parallelism a remote expert's id is past the last local one, so it adds nothing."""
    result = fused_moe(hidden_states, _packed(module), top_k_weights, top_k_index)
    return refusing_backward(result, hidden_states, top_k_weights)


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
    names = (experts.first_projection(module), "down_proj")
    tensors = [getattr(module, name + suffix) for name in names for suffix in ("", "_scale_inv")]
    state, packed = _prepared.get(module, (None, None))
    if packed is not None and state == state_of(tensors):
        return packed
    if _repack not in module._load_state_dict_post_hooks.values():
        module.register_load_state_dict_post_hook(_repack)
    with reading(tensors):
        activation, (w13, w2) = _activation(module), _weights(module, tensors)
        packed = _updated(packed, w13, w2) or prepare_experts(w13, w2, activation=activation)
    _prepared[module] = state_of(tensors), packed
    return packed


def _repack(module: Any, keys: object) -> None:
    """At once, since a replay of a captured graph does not come through `_packed`."""
    _, packed = _prepared.get(module, (None, None))
    if packed is not None and all(parameter.device == packed.device for parameter in module.parameters()):
        _packed(module)


def _updated(packed: Experts | None, w13: QTensor, w2: QTensor) -> Experts | None:
    with contextlib.suppress(ValueError), torch.inference_mode():  # on another device, or of another shape
        if packed is not None:
            packed.update(w13, w2)
            return packed
    return None


def _activation(module: Any) -> Activation:
    name, activation = type(module).__name__, experts.activation_of(module)
    if activation is None:
        raise ValueError(f"fp8moe has no kernel for the activation of this {name}")
    if any(getattr(module.config, "swiglu_limits", None) or ()) and not getattr(module, "limit_after_act", False):
        raise ValueError(f"{name} drops the config's swiglu_limits; {_REMEDY}")
    return activation


def _weights(module: Any, tensors: list[Tensor]) -> tuple[QTensor, QTensor]:
    blocks = [] if module.block_size is None else [(module.block_size[0], module.block_size[1])]
    w13, w2 = (detect(data.detach(), scale.detach(), None, blocks) for data, scale in (tensors[:2], tensors[2:]))
    if module.has_gate and w13.format == "fp8_block" and w2.shape[-1] % w13.block[0]:
        raise ValueError(
            f"{type(module).__name__} joins the scales of gate and up, so it is unclear which rows they cover when "
            f"I = {w2.shape[-1]} is not a multiple of {w13.block[0]}; {_REMEDY}"
        )
    return w13, w2
