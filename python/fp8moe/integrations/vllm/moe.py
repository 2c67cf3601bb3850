"""vLLM's method for a layer of routed experts."""

import math
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase

from fp8moe.api.moe import prepare_experts
from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import E4M3
from fp8moe.formats.table import DEFAULT_BLOCK, GROUP
from fp8moe.integrations.serving import read_weights, with_one_layout
from fp8moe.integrations.vllm.experts import KINDS, FusedExperts, MaskedExperts
from fp8moe.integrations.vllm.repacking import Repacking
from fp8moe.spec.activation import Activation

# The methods whose parameters `read_weights` understands. A subclass may change what they mean.
_SOURCES = (
    "Fp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "CompressedTensorsW8A8Mxfp8MoEMethod",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "CompressedTensorsWNA16MoEMethod",
    "ModelOptFp8MoEMethod",
    "ModelOptMxFp8FusedMoE",
    "ModelOptNvFp4FusedMoE",
    "Mxfp8OnlineMoEMethod",
)
_FP8_DISPATCHERS = ("deepep_ht", "deepep_ll", "deepep_v2", "nixl_ep", "mooncake_ep")


class MoEMethod(Repacking, OnlineMoEMethodBase):
    def __init__(self, source: Any, layer: Any) -> None:
        if type(source).__name__ not in _SOURCES:
            raise ValueError(
                f"fp8moe serves FP8, MXFP8, NVFP4 and INT4 experts in vLLM, and {layer.layer_name} needs "
                f"{type(source).__name__}"
            )
        super().__init__(source, layer.moe_config)
        self.activation = _activation(self.moe)
        self.experts_cls = MaskedExperts if self.moe.activation_format.is_batched else FusedExperts

    def create_weights(self, layer: torch.nn.Module, *sizes: Any, **attributes: Any) -> None:
        super().create_weights(layer, *sizes, **attributes)
        moe = self.moe
        if moe.has_bias and not hasattr(layer, "w13_bias"):
            raise ValueError(f"fp8moe cannot load experts' biases, which {type(self.source).__name__} leaves out")
        unpadded = (moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded)
        if (moe.hidden_dim, moe.intermediate_size_per_partition) != unpadded:
            for parameter in layer.parameters(recurse=False):  # the loader leaves padding as it finds it
                if parameter.dim() == 3:
                    parameter.data.zero_()

    def pack(self, layer: Any) -> None:
        # Shards that are off the checkpoint's grid of scales have a finer one.
        block = getattr(self.source, "moe_block_shape", getattr(self.source, "weight_block_size", None))
        rows = [self.moe.intermediate_size_per_partition] * self.moe.w13_num_shards
        w13, [w2] = list(read_weights(layer, "w13_", rows, block)), read_weights(layer, "w2_", None, block)
        biases = {name: getattr(layer, name) for name in ("w13_bias", "w2_bias") if self.moe.has_bias}
        if self.packed is not None:
            self.packed.update(w13, w2, **biases)
            return
        self.packed = prepare_experts(w13, w2, activation=self.activation, **biases, **self.options_for(w2))
        self.moe_quant_config = self._token_format(w2)
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config,
            self.moe,
            self.experts_cls,
            layer._expert_routing_tables(),
            prepare_finalize_kwargs={"input_dtype": self.moe.in_dtype},
            experts_kwargs={"packed": self.packed},
        )

    def name_of(self, layer: Any) -> str:
        return str(layer.layer_name)

    def options_for(self, weight: QTensor) -> dict[str, Any]:
        options = super().options_for(weight)
        return with_one_layout(weight, **options) if self.moe.moe_parallel_config.enable_eplb else options

    def get_fused_moe_quant_config(self, layer: torch.nn.Module) -> FusedMoEQuantConfig | None:
        return self.moe_quant_config

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        y: Tensor = self.moe_kernel.apply(
            x,
            layer.packed_0,  # vLLM counts the experts in these two
            layer.packed_0,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
        return y

    def _token_format(self, weight: QTensor) -> FusedMoEQuantConfig:
        """Our kernels quantize faster than vLLM does, so tokens arrive in FP8 only where that halves their traffic.

        Every rank must decide alike, so no value of a weight takes part.
        """
        is_sent_in_fp8 = (
            any(getattr(self.moe, f"use_{name}_kernels") for name in _FP8_DISPATCHERS)
            and weight.code_type.bits == 8
            and self.moe.hidden_dim % GROUP == 0
            and self.packed._may_round_activations
        )
        if is_sent_in_fp8:
            return FusedMoEQuantConfig.make(E4M3, block_shape=list(DEFAULT_BLOCK))
        return FusedMoEQuantConfig.make()


def _activation(moe: Any) -> Activation:
    kind = KINDS.get(moe.activation)
    if kind is None:
        raise ValueError(f"fp8moe does not support the activation {moe.activation.value} in vLLM")
    match kind:
        case "silu" | "swiglustep":
            return Activation(kind, limit=moe.swiglu_limit)
        case "swiglu_oai":
            if moe.swiglu_limit is None:
                raise ValueError(f"{moe.activation.value} needs a swiglu_limit, got None")
            return Activation(kind, limit=moe.swiglu_limit, alpha=moe.swiglu_alpha or 1.0, beta=moe.swiglu_beta or 0.0)
        case "situ":
            if moe.activation_situ_beta is None:
                raise ValueError("situ needs an activation_situ_beta, got None")
            up_softcap = max(moe.activation_situ_linear_beta or 0, 0) or math.inf
            return Activation(kind, gate_softcap=moe.activation_situ_beta, up_softcap=up_softcap)
        case "relu2":  # Nemotron Shortcut has a config class of its own
            return Activation(kind, up_softcap=getattr(moe, "activation_clamp_value", None))
    return Activation(kind)
