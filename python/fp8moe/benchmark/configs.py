"""A layer's shape and format, from a model's config."""

from collections.abc import Sequence
from pathlib import Path

from fp8moe.benchmark.shapes import Shape
from fp8moe.checkpoint import formula
from fp8moe.checkpoint.config import CONFIG, EXPERT_COUNT_KEYS, ModelConfig
from fp8moe.checkpoint.files import Files
from fp8moe.formats.variants import VARIANTS, int4_name
from fp8moe.runtime.checks import either
from fp8moe.spec.activation import KINDS

# The first that a config has counts. Experts in a latent space are narrower than the model.
_TOP_K_KEYS = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
    *("top_k_experts", "moe_topk", "moe_top_k", "moe_k"),
)
_HIDDEN_KEYS = ("moe_latent_size", "routed_expert_hidden_size", "hidden_size")
_INTERMEDIATE_KEYS = ("moe_intermediate_size", "expert_ffn_hidden_size", "moe_ffn_hidden_size", "intermediate_size")


def read_config(source: str) -> ModelConfig:
    """From the file itself, its folder or a Hub name."""
    path = Path(source).expanduser()
    config = ModelConfig(Files(source), path.name if path.is_file() and path.suffix != ".safetensors" else CONFIG)
    config.required_config()
    return config


def shape_of(config: ModelConfig) -> Shape:
    return Shape(
        _size(config, "the number of experts", EXPERT_COUNT_KEYS),
        _size(config, "the top-k", _TOP_K_KEYS),
        _size(config, "the hidden size", _HIDDEN_KEYS),
        _size(config, "the intermediate size", _INTERMEDIATE_KEYS),
        gated=KINDS[formula.kind_of(config) or "silu"].gated,
    )


def format_of(config: ModelConfig) -> str | None:
    """None where the experts are not quantized."""
    formats = sorted(config.quant_config.routed_formats)
    if formats == ["int4"]:
        schemes = (scheme for scheme in config.quant_config.integers.schemes if scheme.bits == 4)
        formats = sorted({int4_name(scheme.group_size, scheme.is_symmetric) for scheme in schemes}) or formats
    if len(formats) > 1 or not set(formats) <= set(VARIANTS):
        raise config.config_error(f"it has the experts in {either(formats)}; choose a format to time with --format")
    return formats[0] if formats else None


def _size(config: ModelConfig, meaning: str, keys: Sequence[str]) -> int:
    remedy = "give the sizes as E,k,H,I"
    key = next((key for key in keys if config.text_config.get(key)), None)
    if key is None:
        raise config.config_error(f"it does not give {meaning} as {either(keys)}; if the model has experts, {remedy}")
    stated = config.text_config[key]
    first, *others = stated if isinstance(stated, list) else [stated]  # some have one for each layer
    if type(first) is not int or first < 1 or any(other != first for other in others):
        raise config.config_error(f"{key}: expected one positive integer, got {stated!r}; {remedy}")
    return first
