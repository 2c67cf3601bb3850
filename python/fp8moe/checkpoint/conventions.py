"""The standard spelling of each format that can be written: its scales' names and its quantization_config."""

import copy
from typing import Any, NamedTuple

from fp8moe.checkpoint.families import Family
from fp8moe.formats.table import DEFAULT_BLOCK, GROUP, MX_GROUP


class Convention(NamedTuple):
    """Activations are scaled dynamically in each, so nothing needs calibrating."""

    scale_suffix: str  # to the weight's name
    settings: dict[str, Any]
    ignore_key: str = "ignore"

    def config(self, ignored: list[str]) -> dict[str, Any]:
        return copy.deepcopy(self.settings) | {self.ignore_key: ignored}


def _compressed_tensors(layout: str, weights: dict[str, Any], activations: dict[str, Any]) -> Convention:
    e4m3 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "format": layout,
        "weights": {**e4m3, **weights, "dynamic": False},
        "input_activations": {**e4m3, **activations, "dynamic": True},
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }
    return Convention("_scale", settings)


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_MX_GROUPS = {"strategy": "group", "group_size": MX_GROUP, "scale_dtype": "torch.uint8"}
CONVENTIONS = {
    # As DeepSeek and Qwen write it.
    "fp8_block": Convention(
        "_scale_inv", {**_FP8, "fmt": "e4m3", "weight_block_size": [*DEFAULT_BLOCK]}, "modules_to_not_convert"
    ),
    "fp8_tensor": Convention("_scale", _FP8, "ignored_layers"),  # as AutoFP8 does
    "fp8_channel": _compressed_tensors("float-quantized", {"strategy": "channel"}, {"strategy": "token"}),
    "mxfp8": _compressed_tensors("mxfp8-quantized", _MX_GROUPS, _MX_GROUPS),
    "compressed_blocks": _compressed_tensors(
        "float-quantized",
        {"strategy": "block", "block_structure": [*DEFAULT_BLOCK]},
        {"strategy": "group", "group_size": GROUP},
    ),
}


def convention_for(family: Family, format: str) -> Convention:
    return CONVENTIONS[family.conventions.get(format, format)]
