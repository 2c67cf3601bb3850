"""The precision of the activations that a checkpoint's config says its weights were made to meet."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fp8moe.checkpoint import names
from fp8moe.checkpoint.patterns import Patterns

UNQUANTIZED = 16
_MODELOPT_BITS = {"FP8": 8, "FP8_PER_CHANNEL_PER_TOKEN": 8, "FP8_BLOCK_SCALES": 8, "MXFP8": 8, "NVFP4": 4}


class Declaration(NamedTuple):
    format: str  # of the weights
    bits: int
    targets: Patterns | None = None  # None is any module that no other declaration names


def bits_for(declarations: Iterable[Declaration], format: str, module: str) -> int | None:
    """Where several may apply, the most. Engines join dense layers under names that a config does not know."""
    fitting = [each for each in declarations if each.format == format]
    named = [each for each in fitting if each.targets and each.targets.match(module)]
    general = [each for each in fitting if each.targets is None] if names.projection(module) else []
    return max((each.bits for each in named or general or fitting), default=None)


def of_group(format: str, group: Mapping[str, Any]) -> Declaration:
    """One of compressed-tensors' config_groups, whose targets are classes or patterns for names."""
    targets, inputs = group.get("targets") or (), group.get("input_activations")
    has_class = not targets or any(target.isidentifier() and target[0].isupper() for target in targets)
    return Declaration(
        format, inputs.get("num_bits", 8) if inputs else UNQUANTIZED, None if has_class else Patterns(targets)
    )


def of_quark(format: str, inputs: Any) -> Declaration:
    spec = inputs[0] if isinstance(inputs, list) and inputs else inputs
    return Declaration(format, UNQUANTIZED if not spec else 4 if spec.get("dtype") == "fp4" else 8)


def modelopt_bits(algorithm: object) -> int:
    return _MODELOPT_BITS.get(str(algorithm).upper(), UNQUANTIZED)
