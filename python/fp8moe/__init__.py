"""Fused mixture-of-experts layers, their router, and dense and grouped GEMMs on FP8 and FP4 weights."""

# The modules named impl complete torch.ops.fp8moe.
from fp8moe import distributed as distributed
from fp8moe import layout_impls as layout_impls
from fp8moe import nn as nn
from fp8moe import op_impls as op_impls
from fp8moe import quantize_impls as quantize_impls
from fp8moe import route_impl as route_impl
from fp8moe.activation import Activation
from fp8moe.checkpoint.errors import CheckpointError
from fp8moe.checkpoint.loading import load_experts, load_weight
from fp8moe.formats import QTensor
from fp8moe.gemm import PackedWeight, grouped_gemm, linear, prepare_weight
from fp8moe.integrations import load_model
from fp8moe.moe import Experts, fused_moe, masked_moe, prepare_experts
from fp8moe.parallel import shard_biases, shard_experts
from fp8moe.quantization import quantize, quantize_experts
from fp8moe.routing import route
from fp8moe.scale_layouts import deepgemm_scales, swizzle_expert_scales, swizzle_scales, unswizzle_scales

__all__ = [
    "Activation",
    "CheckpointError",
    "Experts",
    "PackedWeight",
    "QTensor",
    "deepgemm_scales",
    "fused_moe",
    "grouped_gemm",
    "linear",
    "load_experts",
    "load_model",
    "load_weight",
    "masked_moe",
    "prepare_experts",
    "prepare_weight",
    "quantize",
    "quantize_experts",
    "route",
    "shard_biases",
    "shard_experts",
    "swizzle_expert_scales",
    "swizzle_scales",
    "unswizzle_scales",
]
