"""The standard spelling of each format that can be written: its scale's name and its quantization_config."""

from typing import Any

from fp8moe.formats import DEFAULT_BLOCK, MX_GROUP

SCALE_SUFFIXES = {
    "fp8_block": "weight_scale_inv",
    "fp8_channel": "weight_scale",
    "fp8_tensor": "weight_scale",
    "mxfp8": "weight_scale",
}


def quantization_config(format: str, ignored: list[str]) -> dict[str, Any]:
    """Activations are scaled dynamically in every format, so nothing needs calibrating."""
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    if format == "fp8_block":  # as DeepSeek and Qwen write it
        return {**fp8, "fmt": "e4m3", "weight_block_size": list(DEFAULT_BLOCK), "modules_to_not_convert": ignored}
    if format == "fp8_tensor":  # as AutoFP8 does
        return {**fp8, "ignored_layers": ignored}
    if format == "fp8_channel":
        return _compressed_tensors("float-quantized", {"strategy": "channel"}, {"strategy": "token"}, ignored)
    groups = {"strategy": "group", "group_size": MX_GROUP, "scale_dtype": "torch.uint8"}
    return _compressed_tensors("mxfp8-quantized", groups, groups, ignored)


def _compressed_tensors(
    layout: str, weights: dict[str, Any], activations: dict[str, Any], ignored: list[str]
) -> dict[str, Any]:
    e4m3 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "format": layout,
        "weights": {**e4m3, **weights, "dynamic": False},
        "input_activations": {**e4m3, **activations, "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }
