"""A layer's scheme, from SGLang's config for the checkpoint. It is None where the layer stays in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization import awq, fp8, gptq, modelopt_quant, mxfp4
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.utils import is_layer_skipped

from fp8moe.checkpoint.int4.layouts import PACK_QUANTIZED
from fp8moe.checkpoint.quant_config import QuantConfig
from fp8moe.formats.table import DEFAULT_BLOCK, MX_GROUP, NVFP4_GROUP, WHOLE_ROW
from fp8moe.integrations.serving.options import ONLINE_INPUT_BITS, read_quantization
from fp8moe.integrations.sglang import schemes
from fp8moe.integrations.sglang.schemes import Scheme

_SETTINGS = "fp8moe_settings"
_MODELOPT_SCHEMES = {
    "FP8": schemes.FP8_TENSOR.with_unused("input_scale"),
    "MXFP8": schemes.MXFP8,
    "NVFP4": schemes.MODELOPT_NVFP4,
    "W4A16_NVFP4": schemes.MODELOPT_NVFP4,
}
_MIXED_SCHEMES = {
    **_MODELOPT_SCHEMES,
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), schemes.fp8_blocks("ModelOpt's layer", DEFAULT_BLOCK)),
    "MXFP8": schemes.MXFP8_AS_BLOCKS,
}
# By the bits, the strategy and the group size of compressed-tensors' floats.
_COMPRESSED_SCHEMES = {
    (8, "tensor", None): schemes.FP8_TENSOR,
    (8, "channel", None): schemes.FP8_CHANNEL,
    (8, "group", MX_GROUP): schemes.MXFP8,
    (4, "group", MX_GROUP): schemes.PACKED_MXFP4,
    (4, "tensor_group", NVFP4_GROUP): schemes.PACKED_NVFP4,
}


class UnservedError(ValueError):
    def __init__(self, prefix: str, what: str) -> None:
        super().__init__(f"fp8moe does not serve {prefix} in SGLang: {what}")


def remember_settings(make: Callable[..., Any], cls: type, config: dict[str, Any]) -> Any:
    """SGLang's configs drop what they have no use for, such as the precision of the activations."""
    made = make(cls, config)
    setattr(made, _SETTINGS, {key: value for key, value in config.items() if key != "hf_config"})
    return made


def check_served(config: Any) -> None:
    if not isinstance(config, tuple(READERS)):
        served = "FP8, MXFP8, ModelOpt, compressed-tensors, MXFP4, AWQ and GPTQ"
        raise ValueError(f"fp8moe does not serve {config.get_name()!r} checkpoints in SGLang, only {served}")


def scheme_of(config: Any, layer: torch.nn.Module, prefix: str) -> Scheme | None:
    read = next(READERS[cls] for cls in type(config).__mro__ if cls in READERS)
    scheme = read(config, layer, prefix)
    if scheme is not None and (reason := _quantization(config).unsupported):
        raise UnservedError(prefix, reason)
    return scheme


def input_bits(config: Any, scheme: Scheme, module: str) -> int:
    return ONLINE_INPUT_BITS if scheme.is_16_bit else _quantization(config).input_bits(scheme.format, module)


def _settings(config: Any) -> dict[str, Any]:
    return getattr(config, _SETTINGS, None) or {"quant_method": config.get_name()}


def _quantization(config: Any) -> QuantConfig:
    """Read once, since a mixed checkpoint lists every layer."""
    if "fp8moe_quantization" not in vars(config):
        config.fp8moe_quantization = read_quantization(_settings(config))
    quantization: QuantConfig = config.fp8moe_quantization
    return quantization


def _fp8(config: Any, layer: torch.nn.Module, prefix: str) -> Scheme | None:
    is_moe = isinstance(layer, FusedMoE)
    if is_moe and hasattr(config, "nvfp4_config") and not config.nvfp4_config.is_layer_excluded(prefix):
        return schemes.MODELOPT_NVFP4
    if is_layer_skipped(prefix, config.ignored_layers, fused_mapping=config.packed_modules_mapping):
        return None
    if not config.is_checkpoint_fp8_serialized:
        return schemes.MXFP8_ON_ARRIVAL if is_moe or config.use_mxfp8 else None
    if is_moe and config.is_fp4_experts:
        return schemes.DEEPSEEK_MXFP4
    if config.use_mxfp8:
        return schemes.MXFP8_AS_BLOCKS
    if config.weight_block_size:
        return schemes.fp8_blocks(prefix, config.weight_block_size)
    return schemes.FP8_TENSOR.with_unused(*["input_scale"] if config.activation_scheme == "static" else [])


def _modelopt(config: Any, layer: torch.nn.Module, prefix: str) -> Scheme | None:
    is_skipped = not isinstance(layer, FusedMoE) and is_layer_skipped(
        prefix, config.exclude_modules, config.packed_modules_mapping
    )
    if is_skipped or config.is_layer_excluded(prefix):
        return None
    if isinstance(config, modelopt_quant.ModelOptMixedPrecisionConfig):
        algorithm, known = config._resolve_quant_algo(prefix), _MIXED_SCHEMES
    else:
        usual = "FP8" if isinstance(config, modelopt_quant.ModelOptFp8Config) else "NVFP4"
        settings = _settings(config)
        algorithm, known = settings.get("quantization", settings).get("quant_algo", usual), _MODELOPT_SCHEMES
    if algorithm is not None and algorithm not in known:
        raise UnservedError(prefix, f"it is ModelOpt's {algorithm}")
    return known.get(algorithm)


def _compressed_tensors(config: Any, layer: torch.nn.Module, prefix: str) -> Scheme | None:
    if isinstance(layer, FusedMoE):
        config._add_fused_moe_to_target_scheme_map()
        first, *others = (config.get_scheme_dict(layer, f"{prefix}.0.{role}_proj") for role in ("gate", "up", "down"))
        if any(other != first for other in others):
            raise UnservedError(prefix, "its projections are quantized in different ways")
    else:
        first = None if config.linear_fp8_config else config.get_scheme_dict(layer, prefix)
    if not first or (weights := first.get("weights")) is None:
        return None
    bits, strategy, group = weights.num_bits, str(getattr(weights.strategy, "value", weights.strategy)), None
    if strategy.endswith("group"):
        group = weights.group_size
    if weights.type == "int":
        if (packing := first.get("format") or config.quant_format) != "pack-quantized":
            raise UnservedError(prefix, f"its integers are {packing}, and not pack-quantized")
        if weights.actorder in ("group", "dynamic"):
            raise UnservedError(prefix, "act-order has shuffled its groups")
        return schemes.integers(prefix, PACK_QUANTIZED, bits, group or WHOLE_ROW, weights.symmetric)
    if (bits, strategy) == (8, "block"):
        return schemes.fp8_blocks(prefix, weights.block_structure, "weight_scale", dense_from=schemes.ADA)
    if (bits, strategy, group) not in _COMPRESSED_SCHEMES:
        raise UnservedError(prefix, f"it is FP{bits} with a scale a {strategy}{f' of {group}' if group else ''}")
    scheme, inputs = _COMPRESSED_SCHEMES[bits, strategy, group], first.get("input_activations")
    if inputs is None or inputs.dynamic is True:
        return scheme
    return scheme.with_unused("input_global_scale" if scheme.format == "nvfp4" else "input_scale")


def _gpt_oss(config: Any, layer: torch.nn.Module, prefix: str) -> Scheme | None:
    if not config.is_checkpoint_mxfp4_serialized:
        raise UnservedError(prefix, "16-bit experts can become MXFP8 as they load, but not MXFP4")
    return schemes.GPT_OSS_MXFP4


def _awq_or_gptq(config: Any, layer: torch.nn.Module, prefix: str) -> Scheme | None:
    if any(name in prefix for name in getattr(config, "modules_to_not_convert", None) or ()):
        return None
    stated = _quantization(config).integers
    if stated.layout is None:
        raise UnservedError(prefix, stated.unsupported or "its config does not say how the integers are packed")
    if any(each.has_act_order and each.group_size != WHOLE_ROW for each in stated.schemes):
        raise UnservedError(prefix, "act-order has shuffled its groups")
    usual, is_symmetric = stated.schemes[0], all(each.is_symmetric for each in stated.schemes)
    return schemes.integers(prefix, stated.layout, usual.bits, usual.group_size, is_symmetric)


READERS: dict[type, Callable[[Any, torch.nn.Module, str], Scheme | None]] = {
    fp8.Fp8Config: _fp8,
    modelopt_quant.HybridFp8NvFp4Config: _fp8,
    modelopt_quant.ModelOptFp8Config: _modelopt,
    modelopt_quant.ModelOptFp4Config: _modelopt,
    modelopt_quant.ModelOptMixedPrecisionConfig: _modelopt,
    CompressedTensorsConfig: _compressed_tensors,
    mxfp4.Mxfp4Config: _gpt_oss,
    awq.AWQConfig: _awq_or_gptq,
    awq.AWQMarlinConfig: _awq_or_gptq,
    gptq.GPTQConfig: _awq_or_gptq,
    gptq.GPTQMarlinConfig: _awq_or_gptq,
}
