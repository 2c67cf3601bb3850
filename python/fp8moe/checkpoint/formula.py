"""What a layer's routed experts compute, from a model's config. A key that may change it is understood or refused."""

import math
import re
from collections.abc import Iterator
from typing import Any

from fp8moe.checkpoint.config import ModelConfig
from fp8moe.checkpoint.families import Setting
from fp8moe.spec.activation import KINDS, Activation

_NAME_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function")
_KINDS = {
    **{kind: kind for kind in KINDS},
    **dict.fromkeys(("swish", "swiglu"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swigluoai": "swiglu_oai",
    "relu2_no_mul": "relu2",
}
_SETTINGS = {
    "swiglu_limit": Setting("limit"),
    "swiglu_alpha": Setting("alpha", "swiglu_oai"),
    "expert_swiglu_limit_list": Setting("limit", "swiglustep"),
    "activation_situ_beta": Setting("gate_softcap"),
    "activation_situ_linear_beta": Setting("up_softcap"),
    "activation_clamp_value": Setting("up_softcap"),
}
_ON_INPUT, _IDENTITY_COUNT = "moe_apply_router_weight_on_input", "zero_expert_num"
# With these values, a key says what is computed anyway.
_USUAL_VALUES = {"swiglu_beta": 1, "zero_expert_type": "identity", "glu": True, "inference_moe_w13_interleaved": True}


def _any_word(words: str) -> str:
    return rf"(?:^|_)(?:{'|'.join(words.split())})(?=_|$)"


_OF_AN_ACTIVATION = _any_word(
    r"act activations? [a-z]*glu[a-z]* relu\d? gelu silu swish situ xielu polynorm nonlinearity "
    "[a-z]*clamp[a-z]* clip[a-z]* limits? (?:soft)?cap(?:s|ping)? on_input"
)
_OF_EXPERTS = _any_word("experts? moe mlp ffn feed_forward gate up down")
_OF_A_FORMULA = _any_word("alpha beta scales? scaling multipliers? gain shift offset tanh (?:rms|layer)?norm")
_SUSPECT = re.compile(rf"{_OF_AN_ACTIVATION}|^(?=.*{_OF_EXPERTS}).*{_OF_A_FORMULA}")
# The parts of a model, and of its training, that no routed expert's formula depends on.
_ELSEWHERE = re.compile(
    _any_word(
        "attn attention qk qkv rel rope logits? embed(?:ding)?s? lm_head index(?:er)? hc mhc lora "
        "mamba ssm dt time_step conv gdp kda linear_(?:silu|sigmoid) "
        "vision visual vit image video audio speech mm projector connector clip_(?:model|path) "
        "shared? router routing routed_scaling route_scale topk capacity "
        "norm_expert_weight moe_norm_min latent_moe_use_norm moe_use_norm_before_up_proj use_ffn_learnable_scales "
        "ffn_dim_multiplier layernorm_mlp mlp_(?:alpha|beta)_factor layer_offset residual eps(?:ilon)? "
        "loss aux dropout grad(?:ient)? init(?:ializer)? checkpoint(?:ing)? fusion input_store activation_scheme"
    )
    + "|^(?:output_soft_cap|gate_activation|moe_gate_act|ffn_out_scale)$"
)
_SUSPECT_ANYWHERE = re.compile(rf"{_any_word('on_input before_experts?')}|^(?=routed).*(?:{_OF_AN_ACTIVATION})")
_SECTION = re.compile(rf"{_OF_EXPERTS}|{_any_word('layers? blocks? decoder language_model')}")
_GELU_OR_RELU = re.compile("(ge|re)g?lu")  # as in "mlp_type": "geglu"
_REMEDY = "pass activation= to load_experts if one of fp8moe's is the same function"


def kind_of(config: ModelConfig) -> str | None:
    """Before any layer's settings. None if the config names a function that no kernel has."""
    family = config.family
    kind = family.activation or _KINDS.get(_name(config))
    return kind if kind is None or family.is_gated or not KINDS[kind].gated else _KINDS.get(f"{kind}_no_mul")


def activation_of(config: ModelConfig, layer: int | None) -> Activation:
    """`layer` is its place in the config's lists, if it has one."""
    if config.config is None:
        raise config.config_error(f"the file is missing, so the experts' activation is unknown; {_REMEDY}")
    check_keys(config, layer)
    kind = kind_of(config)
    if kind is None:
        raise config.config_error(f"the activation {_name(config)!r} is not supported; {_REMEDY}")
    for key in config.family.required_keys:
        if key not in config.text_config:
            raise config.config_error(f"{key} is missing, so the experts' activation is unknown; {_REMEDY}")

    options: dict[str, float] = {}
    keys: list[str] = []
    for key, setting, value in settings_of(config, layer):
        if options.setdefault(setting.option, value) != value:
            raise config.config_error(f"{key} disagrees with {' and '.join(keys)}; {_REMEDY}")
        kind = setting.kind if kind == "silu" and setting.kind else kind
        keys.append(key)
    if kind == "swiglu_oai" and kind_of(config) == "silu" and "limit" not in options:
        raise config.config_error(f"swiglu_alpha without swiglu_limit may or may not mean gpt-oss's formula; {_REMEDY}")
    if kind == "situ":
        if "gate_softcap" not in options:
            raise config.config_error(f"situ needs a cap for the gate, such as activation_situ_beta; {_REMEDY}")
        options.setdefault("up_softcap", math.inf)
    try:
        return Activation(kind, **options)
    except (TypeError, ValueError) as error:
        raise config.config_error(f"with {' and '.join(keys)}, {error}; {_REMEDY}") from None


def settings_of(config: ModelConfig, layer: int | None) -> Iterator[tuple[str, Setting, Any]]:
    """Each key that gives this layer's activation an option, and its value. Zero is how configs say none."""
    family = config.family
    for key, setting in {**_SETTINGS, **family.settings}.items():
        values = _for_layer(config.text_config.get(key, family.defaults.get(key)), layer)
        if any(values):
            if any(value != values[0] for value in values):
                raise config.config_error(f"{key} varies by layer, and has no place for this one; {_REMEDY}")
            yield key, setting, values[0]


def check_keys(config: ModelConfig, layer: int | None) -> None:
    for key, value, is_read in _items(config, config.text_config):
        place = layer if re.search(_OF_AN_ACTIVATION, key) else None  # a list of factors may be by projection
        if not is_read and _may_matter(config, key, _for_layer(value, place)):
            cause = f"{key} may change what the experts compute, and is not understood"
            raise config.config_error(f"{cause}; remove it if it does not, or {_REMEDY}")
    stated = {key: str(name) for key in _NAME_KEYS if (name := config.text_config.get(key))}
    kinds = {_KINDS.get(name, name).removesuffix("_tanh") for name in stated.values()}  # Gemma names both forms
    if len(kinds) > 1 and _NAME_KEYS[0] not in stated and not config.family.activation:
        raise config.config_error(f"{' and '.join(stated)} name different activations; {_REMEDY}")


def check_kernel(config: ModelConfig) -> None:
    """For what no choice of activation mends."""
    if config.family.no_kernel:
        raise config.config_error(f"in this model {config.family.no_kernel}, which no kernel does")


def weighs_input(config: ModelConfig) -> bool:
    return config.family.weight_on_input or bool(config.text_config.get(_ON_INPUT))


def identity_experts(config: ModelConfig) -> int:
    """LongCat's router has this many more choices, each of which passes the token on as it is."""
    count = config.text_config.get(_IDENTITY_COUNT) or 0
    if type(count) is not int or count < 0:
        raise config.config_error(f"{_IDENTITY_COUNT}: expected a count, got {count!r}")
    return count


def _items(config: ModelConfig, section: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each key, also in sections about experts or layers, its value, and whether we go by that value."""
    understood = {*_NAME_KEYS, *_SETTINGS, *config.family.settings, _ON_INPUT}
    for each in section if isinstance(section, list) else [section]:
        for key, value in each.items() if isinstance(each, dict) else ():
            yield key, value, key in understood and value == config.text_config.get(key)
            if key.isdigit() or (_SECTION.search(key) and not _ELSEWHERE.search(key)):
                yield from _items(config, value)


def _may_matter(config: ModelConfig, key: str, values: list[Any]) -> bool:
    if key in _USUAL_VALUES:
        return any(value not in (None, _USUAL_VALUES[key]) for value in values)
    key = key.lower()
    if _ELSEWHERE.search(key) and not _SUSPECT_ANYWHERE.search(key):
        return False
    if _SUSPECT.search(key) or _SUSPECT_ANYWHERE.search(key):
        return not all(_is_idle(config, key, value) for value in values)
    text = " ".join(value.lower() for value in values if isinstance(value, str))
    stems = _GELU_OR_RELU.findall(text) if re.search(_OF_EXPERTS, key) else ()
    return any(not str(kind_of(config)).startswith(stem) for stem in stems)


def _name(config: ModelConfig) -> str:
    stated = (config.text_config.get(key) for key in _NAME_KEYS)
    return str(next(filter(None, stated), config.family.default_activation))


def _for_layer(value: Any, layer: int | None) -> list[Any]:
    """The values that may be this layer's. Past a list's end there is none, as in vLLM."""
    if not isinstance(value, list):
        return [value]
    return value if layer is None else value[layer : layer + 1]


def _is_idle(config: ModelConfig, key: str, value: Any) -> bool:
    """Whether a value is off, is a factor of one, or names the activation once more."""
    if isinstance(value, dict) and value.keys() == {"name"}:
        value = value["name"]
    if isinstance(value, str) and value:
        return value.lower() == "none" or _KINDS.get(value, value) == kind_of(config)
    return not value or (value == 1 and value is not True and not re.search(_OF_AN_ACTIVATION, key))
