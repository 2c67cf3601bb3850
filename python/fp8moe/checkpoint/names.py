"""What the names in a checkpoint mean, and which modules are worth quantizing."""

import fnmatch
import re
from collections.abc import Iterable
from typing import NamedTuple

# A tensor's name is its module's and then a suffix, which gives its role.
DATA = ("weight", "weight_packed", "blocks", "qweight", "")
SCALE = ("weight_scale", "weight_scale_inv", "scale_inv", "scales", "scale")
GLOBAL_SCALE = ("weight_scale_2", "weight_global_scale")
ZERO_POINT = "weight_zero_point"
# Static scales of activations and of the KV cache. Ours are dynamic, so these are never read.
STATIC_SCALE = re.compile(r"(input|output|activation|act|q|k|v|kv|prob)_(global_)?(scale(_ub)?|zero_point)|[kv]_bias")
# What a router holds beside its weight, to choose experts with.
ROUTING_TABLE = re.compile(r"\w*(correction|expert|router)_bias|tid2eid")

_FUSED_TENSOR = re.compile(r"(.*experts\.(?:gate_up|gate|up|down)_proj)(?:_(\w+))?")
_PROJECTION = re.compile(r"(.*?(?:^|\.)experts)(?:\.experts)?(?:\.(\d+))?\.((?:gate_up|gate|up|down)_proj|w[123])")
_GRANITE_PROJECTION = re.compile(r"(.*block_sparse_moe)\.(input_linear|output_linear)")
_ROLES = {"w1": "gate", "w3": "up", "w2": "down", "input_linear": "gate_up", "output_linear": "down"}

# Globs for one part of a module's name.
_ROUTERS = ("gate", "router*", "*_router", "wg", "shared_expert_gate")
_EMBEDDINGS_AND_HEADS = ("*embed*", "*_emb", "relative_attention_bias", "codebook*", "*head", "*heads")
_TOWERS = ("visual", "vision*", "image*", "audio*", "speech*", "vit", "sam_model", "*_tower")
_TOWER_ADAPTERS = ("*projector*", "*connector", "*resampler*", "merger", "mlp1")
# These make gates, step sizes and mixing weights, or start a draft layer. vLLM has no quantized form of most of them.
_SMALL_PROJECTIONS = (
    *("in_proj_a", "in_proj_b", "in_proj_ba", "x_proj", "dt_proj", "weights_proj", "sparse_indexer_w", "eh_proj"),
    *("res_proj", "*_res_proj", "input_mix_weight_*", "block_inject_weight"),
)


class Projection(NamedTuple):
    """Where a module stands among the routed experts."""

    layer: str  # the name of the experts' module
    expert: int | None  # None for a tensor that holds all of them
    role: str  # gate, up, gate_up or down


def split(tensor: str) -> tuple[str, str]:
    """(module, suffix). Fused experts have no module of their own, so their parameter's name stands for one."""
    if fused := _FUSED_TENSOR.fullmatch(tensor):
        return fused[1], fused[2] or ""
    module, _, suffix = tensor.rpartition(".")
    return module, suffix


def projection(module: str) -> Projection | None:
    if match := _PROJECTION.fullmatch(module):
        layer, expert, role = match.groups()
        return Projection(layer, None if expert is None else int(expert), _ROLES.get(role, role.removesuffix("_proj")))
    if match := _GRANITE_PROJECTION.fullmatch(module):
        return Projection(f"{match[1]}.experts", None, _ROLES[match[2]])
    return None


def matches(module: str, pattern: str) -> bool:
    """`pattern` is `re:` and a regular expression for the start of the name, or a glob for a run of its parts.

    So `gate` names `mlp.gate` and not `mlp.gate_proj`, and `layers.0` names everything in that layer.
    """
    if pattern.startswith("re:"):
        return re.match(pattern[3:], module) is not None
    return fnmatch.fnmatchcase(f".{module}.", f"*.{pattern.removesuffix('.weight').strip('.')}.*")


def matches_any(module: str, patterns: Iterable[str]) -> bool:
    return any(matches(module, pattern) for pattern in patterns)


def check_patterns(name: str, patterns: Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else (patterns,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{name}: expected strings, got {type(pattern).__name__}")
        try:
            matches("", pattern)
        except re.error as error:
            raise ValueError(f"{name}: expected a regular expression after re:, got {pattern!r} ({error})") from None
    return patterns


def is_router(module: str) -> bool:
    return _has_part(module, _ROUTERS)


def is_worth_quantizing(module: str) -> bool:
    """For a matrix. Routers, embeddings, output heads, and vision and audio towers are small or sensitive."""
    left_alone = (*_ROUTERS, *_EMBEDDINGS_AND_HEADS, *_TOWERS, *_TOWER_ADAPTERS, *_SMALL_PROJECTIONS)
    return any(part.isdigit() for part in module.split(".")) and not _has_part(module, left_alone)


def _has_part(module: str, globs: Iterable[str]) -> bool:
    parts = module.split(".")
    return any(fnmatch.filter(parts, glob) for glob in globs)
