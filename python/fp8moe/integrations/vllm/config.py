"""What `--quantization fp8moe` selects: vLLM's own config for the checkpoint, with some layers' methods replaced.

The configs are subclasses and not wrappers, because vLLM's models test their types and names.
"""

from typing import Any

import torch
from vllm.config.quantization import QuantizationConfigArgs, merge_quantization_config
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.online import requantization
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from fp8moe.checkpoint.names import is_worth_quantizing
from fp8moe.integrations.vllm import NAME, linear, moe, settings
from fp8moe.runtime.checks import either


class _Replacing(QuantizationConfig):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        settings.check_engine()
        is_moe = isinstance(layer, RoutedExperts)
        if requantization.is_requantization_source():  # --quantization-config gives this layer to another method
            if is_moe:
                raise ValueError(f"fp8moe does not requantize experts, and --quantization-config names {prefix}")
            return super().get_quant_method(layer, prefix)
        # vLLM's method only makes the parameters to load, so it must not look for a kernel, which may not exist.
        with requantization.skip_checkpoint_backend_selection():
            source = super().get_quant_method(layer, prefix)
        if is_moe and source is not None and not isinstance(source, UnquantizedFusedMoEMethod):
            return moe.MoEMethod(source, layer)
        if linear.takes(source, layer):
            return linear.LinearMethod(source)
        return super().get_quant_method(layer, prefix)


class Fp8(_Replacing, fp8.Fp8Config): ...


class CompressedTensors(_Replacing, CompressedTensorsConfig): ...


class ModelOptFp8(_Replacing, modelopt.ModelOptFp8Config): ...


class ModelOptMxfp8(_Replacing, modelopt.ModelOptMxFp8Config): ...


class ModelOptNvfp4(_Replacing, modelopt.ModelOptNvFp4Config): ...


class ModelOptMixed(_Replacing, modelopt.ModelOptMixedPrecisionConfig): ...


_CHECKPOINT_CONFIGS: dict[str, Any] = {
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOptFp8,
    "modelopt_mxfp8": ModelOptMxfp8,
    "mxfp8": ModelOptMxfp8,
    "modelopt_fp4": ModelOptNvfp4,
    "modelopt_mixed": ModelOptMixed,
}


class Fp8moeConfig(_Replacing, OnlineQuantizationConfig):
    """vLLM makes one for a 16-bit checkpoint, which gets MXFP8. For any other it calls `from_config`."""

    def __init__(self, args: QuantizationConfigArgs | None = None) -> None:
        if args is None or args.targets is None:
            args = merge_quantization_config(QuantizationConfigArgs(linear="mxfp8", moe="mxfp8"), args)
        super().__init__(args)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != NAME:
            return None
        if _checkpoint_config(hf_quant_cfg, hf_config) is ModelOptMixed:
            _add_layer_formats(hf_config)
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return _checkpoint_config(config, None).from_config(config)

    def resolve_quant_method_cls(self, layer_cls: type, prefix: str) -> Any:
        # Mamba 2 replaces this layer's loader, which then never reaches a weight that is quantized on arrival.
        has_own_loader = layer_cls is ColumnParallelLinear and prefix.endswith(".in_proj")
        if has_own_loader or (self.args.targets is None and not is_worth_quantizing(prefix)):
            return None
        return super().resolve_quant_method_cls(layer_cls, prefix)


def _checkpoint_config(stated: dict[str, Any], hf_config: Any) -> Any:
    """Ours for the config that vLLM would use without the flag."""
    others = (quantization.get_quantization_config(name) for name in quantization.QUANTIZATION_METHODS if name != NAME)
    claims = (other.override_quantization_method(stated, None, hf_config=hf_config) for other in others)
    names = [*filter(None, claims)] or [stated["quant_method"]]
    for name in names:
        if name not in _CHECKPOINT_CONFIGS:
            raise ValueError(f"fp8moe does not serve {name!r} checkpoints in vLLM, only {either(_CHECKPOINT_CONFIGS)}")
    return _CHECKPOINT_CONFIGS[names[0]]


def _add_layer_formats(hf_config: Any) -> None:
    """Older mixed exports list them in a file of their own, which vLLM reads only under its own method's name."""
    stated = getattr(hf_config, "quantization_config", None) or hf_config.text_config.quantization_config
    if "quantized_layers" not in stated.get("quantization", stated):
        revision = getattr(hf_config, "_commit_hash", None)
        stated |= get_hf_file_to_dict("hf_quant_config.json", hf_config.name_or_path, revision) or {}
