"""Model families that the flag cannot serve, though vLLM would accept it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.platforms import current_platform

from fp8moe.integrations.vllm import NAME

_OWN_EXPERTS = "picks its own experts, so the flag would leave them as they are"


class _Refusal(NamedTuple):
    reason: str
    applies: Callable[[Any, Any], object] = lambda engine, quantization: True  # of vLLM's config and ours


def _has(key: str) -> Callable[[Any, Any], object]:
    return lambda engine, quantization: getattr(engine.model_config.hf_text_config, key, 0)


def _is_nvfp4_on_one_sm100(engine: Any, quantization: Any) -> bool:
    parallel = engine.parallel_config
    is_alone = parallel.tensor_parallel_size == 1 and not parallel.enable_expert_parallel
    is_nvfp4 = quantization.get_name() == "modelopt_fp4"
    return is_alone and is_nvfp4 and bool(current_platform.is_device_capability_family(100))


# By how an architecture's name starts.
_REFUSALS = {
    "MuseSpark": _Refusal(_OWN_EXPERTS),
    "NemotronShortcut": _Refusal(_OWN_EXPERTS),
    "Inkling2": _Refusal(_OWN_EXPERTS),
    "Moondream3": _Refusal(_OWN_EXPERTS),
    "HfMoondream": _Refusal(_OWN_EXPERTS),
    "MiniCPMFor": _Refusal(_OWN_EXPERTS, _has("num_experts")),
    "NomicBert": _Refusal(_OWN_EXPERTS, _has("moe_every_n_layers")),
    "Flint": _Refusal(f"on this GPU {_OWN_EXPERTS}", _is_nvfp4_on_one_sm100),
    "Ergo": _Refusal("normalizes each expert's output before the sum, which no kernel of ours does"),
    "GptOss": _Refusal(
        "loads its experts its own way, which fp8moe follows only for its MXFP4",
        lambda engine, quantization: quantization.get_name() != "gpt_oss_mxfp4",
    ),
}


def check_family(engine: Any, quantization: Any) -> None:
    if engine.model_config is None:  # a layer that is made alone
        return
    for architecture in engine.model_config.architectures or ():
        for start, refusal in _REFUSALS.items():
            if architecture.startswith(start) and refusal.applies(engine, quantization):
                raise ValueError(f"fp8moe cannot serve {architecture}: it {refusal.reason}; drop --quantization {NAME}")
