"""vLLM's own MoE layer, loaded as from a checkpoint. Importing this imports vLLM."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm import config as configs
from vllm import distributed, forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.v1.worker import workspace

from fp8moe.benchmark.workload import Batch, Weights
from fp8moe.checkpoint.conventions import CONVENTIONS
from fp8moe.formats import QTensor
from fp8moe.formats.table import GROUP, ScaleGrid, ceil_div

_NVFP4 = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16, "ignore": []}
_METHODS = {"modelopt": "modelopt_fp4"}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@contextlib.contextmanager
def engine(where: torch.device, most_tokens: int) -> Iterator[None]:
    """Inside, layers can be made and run."""
    config = configs.VllmConfig()
    config.scheduler_config.max_num_batched_tokens = most_tokens
    with configs.set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{folder}/ranks", where.index or 0, backend="gloo")
            distributed.initialize_model_parallel()
            workspace.init_workspace_manager(where)
        with forward_context.set_forward_context(None, config):
            yield


class Vllm:
    """`backend` is what --moe-backend takes. Unless `quantized`, the weights are widened to bf16."""

    def __init__(self, weights: Weights, *, backend: str, quantized: bool) -> None:
        shape, config = weights.shape, configs.get_current_vllm_config()
        config.kernel_config.moe_backend = backend
        config.parallel_config.enable_expert_parallel = bool(shape.remote_experts)
        names = _PROJECTIONS[-len(weights.projections) :]
        shards = _shards(weights) if quantized else 1
        with weights.w2.device:
            self._layer = layer = fused_moe.FusedMoEFactory(
                *(shape.routed_experts, shape.top_k, shape.hidden, shards * shape.intermediate),
                params_dtype=torch.bfloat16,
                quant_config=_quant_config(weights.w2.format) if quantized else None,
                tp_size=shards * ceil_div(shape.routed_experts, shape.experts),  # or the expert-parallel size
                prefix="model.layers.0.mlp.experts",
                activation="silu" if shape.gated else "relu2_no_mul",
                ckpt_names=(names[0], names[-1], names[1] if shape.gated else None),
                moe_config_cls=_with_given_routing,
            ).routed_experts
        config.compilation_config.static_forward_context.clear()  # it would keep the layer, and refuse its name again
        tensors = (
            (f"{expert}.{name}.{suffix}", tensor)
            for expert in range(shape.experts)
            for name, weight in zip(names, weights.projections, strict=True)
            for suffix, tensor in _stored(_unsharded(weight, expert, shards, weight is weights.w2), quantized).items()
        )
        list(layer.load_weights(tensors))
        layer.quant_method.process_weights_after_loading(layer)
        method = layer.quant_method
        self.kernels = type(method.moe_kernel.fused_experts).__name__
        self.rounds_activations = method.moe_quant_config.quant_dtype is not None

    def __call__(self, batch: Batch, topk_ids: Tensor) -> Tensor:
        y: Tensor = self._layer.forward_modular(batch.x, batch.topk_weights, topk_ids)
        return y


def _with_given_routing(**fields: Any) -> Any:
    """Rules out the kernels that route for themselves."""
    return fused_moe.FusedMoEConfig(**fields | {"require_decomposed_backend": True})


def _shards(weights: Weights) -> int:
    """vLLM takes block scales that end inside a block only as a tensor-parallel shard, which it refines or pads."""
    is_whole = weights.w2.format != "fp8_block" or weights.shape.remote_experts
    return 1 if is_whole else GROUP // math.gcd(weights.shape.intermediate, GROUP)


def _unsharded(weight: QTensor, expert: int, shards: int, is_down: bool) -> QTensor:
    """A matrix whose first shard is that expert's, and which is zero elsewhere."""
    matrix = weight.map(lambda part: part[expert])
    if shards == 1:
        return matrix
    rows, columns = matrix.shape
    sizes = (rows, shards * columns) if is_down else (shards * rows, columns)
    data, scale = matrix.data.new_zeros(sizes), matrix.scale.new_ones(ScaleGrid(matrix.format, *sizes).shape)
    for whole, part in ((data, matrix.data), (scale, matrix.scale)):
        whole[: part.shape[0], : part.shape[1]] = part
    return QTensor(data, scale, matrix.format)


def _quant_config(format: str) -> Any:
    if format != "nvfp4" and format not in CONVENTIONS:
        raise ValueError(f"{format} weights are not loaded into vLLM here")
    settings: dict[str, Any] = dict(_NVFP4) if format == "nvfp4" else CONVENTIONS[format].config([])
    method = settings["quant_method"]
    return get_quantization_config(_METHODS.get(method, method)).from_config(settings)


def _stored(matrix: QTensor, quantized: bool) -> dict[str, Tensor]:
    """Its tensors, by their suffixes in a checkpoint."""
    if not quantized:
        return {"weight": matrix.dequantize(torch.bfloat16)}
    if matrix.global_scale is not None:
        return {"weight": matrix.data, "weight_scale": matrix.scale, "weight_scale_2": matrix.global_scale}
    return {"weight": matrix.data, "weight" + CONVENTIONS[matrix.format].scale_suffix: matrix.scale}
