"""Fused mixture-of-experts layers and grouped GEMMs on FP8 and FP4 weights."""

from fp8moe import op_impls as op_impls  # Importing it completes torch.ops.fp8moe.
from fp8moe.activation import Activation
from fp8moe.formats import QTensor
from fp8moe.gemm import PackedWeight, grouped_gemm, prepare_weight
from fp8moe.moe import Experts, fused_moe, masked_moe, prepare_experts
from fp8moe.quantization import quantize

__all__ = [
    "Activation",
    "Experts",
    "PackedWeight",
    "QTensor",
    "fused_moe",
    "grouped_gemm",
    "masked_moe",
    "prepare_experts",
    "prepare_weight",
    "quantize",
]
