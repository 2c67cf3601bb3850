"""What a config says of integer weights. Unlike FP8's, their tensors alone do not show how to read them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fp8moe.checkpoint.files import QUANTIZERS_FILES, Files
from fp8moe.checkpoint.int4 import layouts
from fp8moe.checkpoint.int4.layouts import Layout
from fp8moe.formats.table import GROUP, WHOLE_ROW
from fp8moe.runtime.checks import either

Values = Mapping[str, Any]

# By quant_method. vLLM's names for its kernels are found in edited configs, over the same tensors.
_FAMILIES = {"awq": "awq", "awq_marlin": "awq", "gptq": "gptq", "gptq_marlin": "gptq", "gptq_v2": "gptq"}
# The first of each is the default.
_PACKINGS = {"awq": {"gemm": layouts.AWQ_GEMM}, "gptq": {"gptq": layouts.GPTQ, "gptq_v2": layouts.GPTQ_V2}}
_PACKING_KEYS = {"awq": ("version", "format", "checkpoint_format"), "gptq": ("format", "checkpoint_format")}


@dataclass(frozen=True)
class Scheme:
    """How some of a checkpoint's modules were quantized."""

    bits: int
    group_size: int
    is_symmetric: bool = True
    has_act_order: bool = False


@dataclass(frozen=True)
class IntegerSettings:
    layout: Layout | None = None
    schemes: tuple[Scheme, ...] = ()
    skipped: tuple[str, ...] = ()  # patterns for modules that are not quantized
    unsupported: str | None = None


def integer_claim(bits: object) -> str:
    """Our format, or else the usual word for integers of that width."""
    return "int4" if bits == 4 else f"INT{bits}"


def own_file(files: Files, method: str | None) -> Values:
    """The settings that GPTQ's and AWQ's writers keep beside config.json. Their older versions name no method."""
    if method is not None and method not in _FAMILIES:
        return {}
    for name in QUANTIZERS_FILES:
        values = files.json(name) or {}
        implied = "awq" if "w_bit" in values or "zero_point" in values else "gptq" if "bits" in values else None
        if (stated := values.get("quant_method", implied)) and (method is None or stated in _FAMILIES):
            return {**values, "quant_method": stated}
    return {}


def integer_settings(values: Values, own: Values) -> IntegerSettings:
    """`values` are all of the quantization's settings, and `own` those of `own_file`."""
    method = values.get("quant_method")
    if method in _FAMILIES:
        return _awq_or_gptq(values, own)
    if method == "w4afp8" or _is_tensorrt_llms_w4afp8(values):
        return IntegerSettings(layouts.W4AFP8, (Scheme(4, int(values.get("group_size") or GROUP)),))
    if values.get("quant_algo"):  # ModelOpt's config_groups only resemble those of compressed-tensors
        return IntegerSettings()
    return _compressed_tensors(values)


def _is_tensorrt_llms_w4afp8(values: Values) -> bool:
    """Its conversion passes for ModelOpt's mixed precision, and usually lists no layers."""
    algorithms = {entry.get("quant_algo") for entry in (values.get("quantized_layers") or {}).values()}
    return values.get("quant_algo") == "MIXED_PRECISION" and (not algorithms or "W4A8_AWQ" in algorithms)


def _awq_or_gptq(values: Values, own: Values) -> IntegerSettings:
    method, overrides = values["quant_method"], values.get("dynamic") or {}
    family = _FAMILIES[method]
    known = _PACKINGS[family]
    stated = {str(each[key]).lower() for each in (values, own) for key in _PACKING_KEYS[family] if each.get(key)}
    stated |= {method, str(values.get("backend"))} & {"gptq_v2", "llm-awq"}
    if values.get("is_marlin_format"):
        stated.add("marlin")
    packing = min(stated - known.keys() or stated or {next(iter(known))})

    unsupported = None
    if packing not in known:
        unsupported = f"its {family.upper()} weights are packed as {packing} and not as {either(known)}"
    elif len(stated) > 1:
        unsupported = f"its settings call the weights both {' and '.join(sorted(stated))}"
    elif values.get("rotation"):
        unsupported = f"its {values['rotation']} rotation changes activations at run time"

    layout = known.get(packing)
    if layout is layouts.GPTQ and _subtracts_from_words(values):
        layout = layouts.GPTQ_WITH_BORROWS
    variants = [{**values, **change} for key, change in overrides.items() if change and not key.startswith("-:")]
    schemes = tuple(dict.fromkeys(_scheme(each, family) for each in (values, *variants)))
    skipped = tuple(f"re:{pattern[2:]}" for pattern in overrides if pattern.startswith("-:") and _compiles(pattern[2:]))
    return IntegerSettings(layout, schemes, skipped, unsupported)


def _scheme(values: Values, family: str) -> Scheme:
    bits = values.get("bits", values.get("w_bit", 4))
    group_size = values.get("group_size", values.get("q_group_size")) or WHOLE_ROW
    is_symmetric = values.get("zero_point") is False if family == "awq" else bool(values.get("sym"))
    static_groups = values.get("static_groups") or (values.get("meta") or {}).get("static_groups")
    has_act_order = family == "gptq" and bool(values.get("desc_act")) and not static_groups
    return Scheme(int(bits), int(group_size), is_symmetric, has_act_order)


def _subtracts_from_words(values: Values) -> bool:
    """GPTQModel and AutoRound do."""
    writers = str((values.get("meta") or {}).get("quantizer")).lower()
    return "gptqmodel" in writers or "pack_dtype" in values or "autoround_version" in values


def _compiles(expression: str) -> bool:
    """GPTQModel's dialect is larger than Python's. These patterns only serve `inspect`'s notes."""
    try:
        re.compile(expression)
    except re.error:
        return False
    return True


def _compressed_tensors(values: Values) -> IntegerSettings:
    schemes, packings = [], set()
    for group in (values.get("config_groups") or {}).values():
        spec = None if isinstance(group, list) else group.get("weights")
        if spec and spec.get("type", "int") == "int":
            has_act_order = str(spec.get("actorder")).lower() in ("group", "dynamic", "true")
            group_size = int(spec.get("group_size") or WHOLE_ROW)
            schemes.append(Scheme(int(spec.get("num_bits", 8)), group_size, spec.get("symmetric", True), has_act_order))
            packings.add(str(group.get("format") or values.get("format")))
    repacked = next((packing for packing in packings if "marlin" in packing), None)
    return IntegerSettings(None, tuple(schemes), (), repacked and f"its integer weights are packed as {repacked}")
