"""From what each of SGLang's dispatchers delivers to what its combine takes."""

from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe import token_dispatcher, utils
from torch import Tensor

from fp8moe.api.moe import Experts, fused_moe, masked_moe
from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import decode_scale
from fp8moe.formats.table import GROUP
from fp8moe.integrations.serving.options import can_send_fp8_tokens
from fp8moe.integrations.sglang import FLAG
from fp8moe.spec.arguments import join_tokens


def has_masked_rows() -> bool:
    return not utils.get_moe_a2a_backend().is_none() and utils.get_deepep_mode().enable_low_latency()


def check_deepep() -> None:
    is_normal = utils.get_moe_a2a_backend().is_deepep() and utils.get_deepep_mode().enable_normal()
    if is_normal and not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM:
        raise ValueError(f"SGLang combines DeepEP's normal mode only where DeepGEMM is enabled, even with {FLAG}")


def choose_token_dtype(layer: Any, packed: Experts, w2: QTensor) -> None:
    is_fp8 = can_send_fp8_tokens(packed, w2, layer.hidden_size)
    layer.dispatcher.set_quant_config({"dispatcher_output_dtype": "fp8" if is_fp8 else "bf16"})


def run(layer: Any, packed: Experts, dispatched: Any) -> Any:
    """The result is never written over the tokens, which shared experts may be reading on another stream."""
    config, x = layer.moe_runner_config, _tokens(dispatched.hidden_states, dispatched.hidden_states_scale)
    out = torch.empty(x.shape, dtype=config.params_dtype if isinstance(x, QTensor) else x.dtype, device=x.device)
    options = {"weight_on_input": config.apply_router_weight_on_input, "out": out}
    if dispatched.format.is_standard():
        # Only here is the routed scaling factor ours to apply. After an all-to-all, the model applies it.
        factor = None if layer.should_fuse_routed_scaling_factor_in_topk else config.routed_scaling_factor
        weights, ids = dispatched.topk_output.topk_weights, dispatched.topk_output.topk_ids
        fused_moe(x, packed, weights, ids, output_scale=1.0 if factor is None else factor, **options)
        return token_dispatcher.StandardCombineInput(out)
    weights, ids = dispatched.topk_weights, dispatched.topk_ids
    if dispatched.format.is_deepep_normal():
        return token_dispatcher.DeepEPNormalCombineInput(fused_moe(x, packed, weights, ids, **options), ids, weights)
    if dispatched.format.is_deepep_ll():
        return token_dispatcher.DeepEPLLCombineInput(masked_moe(x, packed, dispatched.masked_m, out=out), ids, weights)
    raise ValueError(f"fp8moe does not take tokens in SGLang's {dispatched.format.value} format")


def _tokens(x: Tensor, scale: Tensor | None) -> Tensor | QTensor:
    if scale is None:
        return x
    if scale.dtype == torch.int32:  # on Blackwell, four exponents to a word
        exponents = scale.flatten().contiguous().view(torch.uint8).view(*scale.shape[:-1], 4 * scale.shape[-1])
        scale = decode_scale(exponents[..., : x.shape[-1] // GROUP])
    return join_tokens(x, scale)
