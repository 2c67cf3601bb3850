"""Keeps the all-to-all that vLLM chooses without the flag. It goes by the quantization's name, and has no hook."""

import copy
from typing import Any

from vllm.config import vllm as engine_config

from fp8moe.integrations.vllm import NAME
from fp8moe.integrations.vllm.config import checkpoint_method

_vllms_objection = engine_config._one_sided_model_unsupported_reason


def keep_default() -> None:
    engine_config._one_sided_model_unsupported_reason = _objection_to_one_sided


def _objection_to_one_sided(model_config: Any) -> Any:
    if model_config.quantization == NAME:
        stated = model_config.model_arch_config.quantization_config
        model_config = copy.copy(model_config)
        model_config.quantization = checkpoint_method(stated, model_config.hf_config) if stated else None
    return _vllms_objection(model_config)
