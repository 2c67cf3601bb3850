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
from fp8moe.formats.table import INT4_GROUPS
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


class CompressedTensors(_Replacing, CompressedTensorsConfig):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            scheme = self.get_scheme_dict(layer, f"{prefix}.0.{layer.ckpt_down_proj_name}") or {}
            if (weights := scheme.get("weights")) and weights.type == "int":
                _check_integers(weights, prefix)
        return super().get_quant_method(layer, prefix)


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
        if checkpoint_method(hf_quant_cfg, hf_config) == "modelopt_mixed":
            _add_layer_formats(hf_config)
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return _CHECKPOINT_CONFIGS[checkpoint_method(config, None)].from_config(config)

    def resolve_quant_method_cls(self, layer_cls: type, prefix: str) -> Any:
        # Mamba 2 replaces this layer's loader, which then never reaches a weight that is quantized on arrival.
        has_own_loader = layer_cls is ColumnParallelLinear and prefix.endswith(".in_proj")
        if has_own_loader or (self.args.targets is None and not is_worth_quantizing(prefix)):
            return None
        return super().resolve_quant_method_cls(layer_cls, prefix)


def checkpoint_method(stated: dict[str, Any], hf_config: Any) -> str:
    """The name of the config that vLLM would use without the flag."""
    others = (quantization.get_quantization_config(name) for name in quantization.QUANTIZATION_METHODS if name != NAME)
    claims = (other.override_quantization_method(stated, None, hf_config=hf_config) for other in others)
    names = [*filter(None, claims)] or [stated["quant_method"]]
    for name in names:
        if name not in _CHECKPOINT_CONFIGS:
            raise ValueError(f"fp8moe does not serve {name!r} checkpoints in vLLM, only {either(_CHECKPOINT_CONFIGS)}")
    return str(names[0])


def _check_integers(weights: Any, prefix: str) -> None:
    """vLLM's method for them also takes other widths, and takes a scale a row only for its Marlin kernels."""
    if weights.num_bits != 4 or weights.group_size not in INT4_GROUPS:
        groups = f"groups of {weights.group_size}" if weights.strategy == "group" else f"a scale a {weights.strategy}"
        raise ValueError(
            f"fp8moe serves integer experts in vLLM only as INT4 in groups of {either(INT4_GROUPS)}, and {prefix} is "
            f"INT{weights.num_bits} with {groups}"
        )


def _add_layer_formats(hf_config: Any) -> None:
    """Older mixed exports list them in a file of their own, which vLLM reads only under its own method's name."""
    stated = getattr(hf_config, "quantization_config", None) or hf_config.text_config.quantization_config
    if "quantized_layers" not in stated.get("quantization", stated):
        revision = getattr(hf_config, "_commit_hash", None)
        stated |= get_hf_file_to_dict("hf_quant_config.json", hf_config.name_or_path, revision) or {}
