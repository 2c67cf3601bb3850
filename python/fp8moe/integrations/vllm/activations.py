"""vLLM's activations as fp8moe's."""

import math
from typing import Any

from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from fp8moe.integrations.serving.parameters import RowOrder
from fp8moe.spec.activation import Activation

KINDS = {
    MoEActivation.SILU: "silu",
    MoEActivation.GELU: "gelu",
    MoEActivation.GELU_TANH: "gelu_tanh",
    MoEActivation.SWIGLUOAI: "swiglu_oai",
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: "swiglu_oai",
    MoEActivation.SWIGLUSTEP: "swiglustep",
    MoEActivation.SITU: "situ",
    MoEActivation.RELU2_NO_MUL: "relu2",
    MoEActivation.SILU_NO_MUL: "silu_no_mul",
    MoEActivation.GELU_NO_MUL: "gelu_no_mul",
    MoEActivation.GELU_TANH_NO_MUL: "gelu_tanh_no_mul",
}


def row_order(moe: Any) -> RowOrder:
    return RowOrder(moe.w13_num_shards, is_interleaved=moe.activation == MoEActivation.SWIGLUOAI)


def activation_of(moe: Any) -> Activation:
    kind = KINDS.get(moe.activation)
    if kind is None:
        raise ValueError(f"fp8moe does not support the activation {moe.activation.value} in vLLM")
    match moe.activation:
        case MoEActivation.SILU | MoEActivation.SWIGLUSTEP:
            return Activation(kind, limit=moe.swiglu_limit)
        case MoEActivation.SWIGLUOAI_UNINTERLEAVE:
            if moe.swiglu_limit is None:
                raise ValueError(f"{moe.activation.value} needs a swiglu_limit, got None")
            return Activation(kind, limit=moe.swiglu_limit, alpha=moe.swiglu_alpha or 1.0, beta=moe.swiglu_beta or 0.0)
        case MoEActivation.SITU:
            if moe.activation_situ_beta is None:
                raise ValueError("situ needs an activation_situ_beta, got None")
            up_softcap = max(moe.activation_situ_linear_beta or 0, 0) or math.inf
            return Activation(kind, gate_softcap=moe.activation_situ_beta, up_softcap=up_softcap)
    return Activation(kind)
