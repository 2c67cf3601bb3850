"""The experts' activation, from a model's config."""

from fp8moe.activation import Activation
from fp8moe.checkpoint.config import ModelConfig

_NAME_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function")
_KINDS = {
    "silu": "silu",
    "swish": "silu",
    "swiglu": "silu",
    "swigluoai": "swiglu_oai",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
# These say silu, which is not what they compute.
_SWIGLU_OAI_MODELS = ("gpt_oss", "openai_privacy_filter")
# Each changes the formula in a way that no kernel has, while hidden_act still says silu.
_OTHER_FORMULAS = ("limit_after_act", "mlp_gate_softcap", "mlp_up_softcap")


def activation_name(checkpoint: ModelConfig) -> object:
    return next((checkpoint.text_config[key] for key in _NAME_KEYS if checkpoint.text_config.get(key)), "silu")


def activation_of(checkpoint: ModelConfig, layer: int | None) -> Activation:
    remedy = "pass activation= if one of fp8moe's is the same function"
    if checkpoint.config is None:
        raise checkpoint.config_error(f"the file is missing, so the experts' activation is unknown; {remedy}")
    config, name = checkpoint.text_config, activation_name(checkpoint)
    limit, alpha = config.get("swiglu_limit") or None, config.get("swiglu_alpha")
    is_oai = checkpoint.model_type.startswith(_SWIGLU_OAI_MODELS) or alpha is not None
    kind = "swiglu_oai" if is_oai else _KINDS.get(str(name))
    if kind is None:
        raise checkpoint.config_error(f"the activation {name!r} is not supported; {remedy}")

    others = [key for key in _OTHER_FORMULAS if config.get(key)]
    limits = config.get("swiglu_limits") or ()  # Step's, which clamp after the silu
    if any(limits if layer is None else limits[layer : layer + 1]):
        others.append("swiglu_limits")
    if config.get("swiglu_beta") not in (None, 1):
        others.append("swiglu_beta")
    if others:
        raise checkpoint.config_error(f"{others[0]} makes an activation that is not supported; {remedy}")
    try:
        return Activation(kind, limit=limit, alpha=alpha)
    except (TypeError, ValueError) as error:
        raise checkpoint.config_error(f"swiglu_{error}") from None
