"""The numbers and orders that Python and the binary must agree on. tests/native/ has those of the packed layouts.

These are read from the C++ as text, since the bindings compile only against torch and CUDA.
"""

import re
from pathlib import Path

import pytest

from fp8moe.backends import panel_tables
from fp8moe.backends.sm90 import backend
from fp8moe.backends.triton import compiling, variants
from fp8moe.backends.triton.arguments import GROUPS
from fp8moe.backends.weight_only import decoders
from fp8moe.formats import table
from fp8moe.impls import route
from fp8moe.spec import activation, arguments, descriptor, problem
from fp8moe.spec.descriptor import Flags


def code_of(file):
    return re.sub(r"//.*", "", (Path(__file__).parents[2] / "csrc" / file).read_text())


@pytest.mark.parametrize(
    ("file", "enum", "names"),
    [
        ("params.h", "ActivationKind", activation.KINDS),
        ("bindings/descriptor.h", "Backend", descriptor.BACKEND_IDS),
        ("quant/arguments.h", "Format", table.FORMATS),
        ("quant/arguments.h", "Rounding", table.ROUNDINGS),
        ("route/arguments.h", "Scoring", route.SCORINGS),
        ("route/arguments.h", "GroupScore", route.GROUP_SCORES),
        ("sm80/decoders.h", "DecoderId", [decoder.name for decoder in decoders.DECODERS]),
        ("triton/arguments.h", "Mainloop", [mainloop.name for mainloop in variants.MAINLOOPS]),
    ],
)
def test_an_enum_has_the_order_of_its_table(file, enum, names):
    members = re.search(rf"enum class {enum}\b[^{{]*{{(.*?)}}", code_of(file), re.DOTALL)[1]
    expected = ["k" + "".join(word.capitalize() for word in str(name).split("_")) for name in names]
    assert re.findall(r"\w+", members) == expected


@pytest.mark.parametrize(
    ("file", "constant", "value"),
    [
        ("params.h", "kMaxExperts", problem.MAX_EXPERTS),
        ("params.h", "kActivationKinds", len(activation.KINDS)),
        ("params.h", "kGatedKinds", sum(kind.gated for kind in activation.KINDS.values())),
        ("params.h", "kMaxTopK", arguments.MAX_TOP_K),
        ("params.h", "kGroup", table.GROUP),
        ("quant/arguments.h", "kMxWidth", table.MX_GROUP),
        ("quant/arguments.h", "kNvfp4Width", table.NVFP4_GROUP),
        ("quant/swizzle.h", "kTileRows", table.SWIZZLE_ROWS),
        ("quant/swizzle.h", "kTileColumns", table.SWIZZLE_COLUMNS),
        ("sm90/strategy.h", "kForcedFields", len(backend.Forced._fields)),
        ("triton/arguments.h", "kPanelRows", panel_tables.PANEL_ROWS),
        ("triton/arguments.h", "kPanelRows", compiling.PANEL_ROWS),
        ("triton/arguments.h", "kMinTileRows", variants.SMALL),
    ],
)
def test_a_constant_has_pythons_value(file, constant, value):
    assert f"constexpr int {constant} = {value};" in code_of(file)


def test_gated_activations_come_first():
    gated = [kind.gated for kind in activation.KINDS.values()]
    assert gated == sorted(gated, reverse=True)


def test_the_bindings_read_each_flag_from_its_bit():
    code = code_of("bindings/descriptor.h")
    bits = dict(re.findall(r"(k\w+) = (\d+),", code))
    found = re.findall(r"(\w+) = has\((\w+)\)", code)
    expected = {flag.name.lower(): flag.value for flag in Flags if flag not in Flags.ROUND_ACTIVATIONS}
    assert {name: int(bits[flag]) for name, flag in found} == expected


def test_a_forced_strategy_is_read_in_its_order():
    found = re.findall(r"force\((\d+), &Strategy::(\w+)", code_of("sm90/strategy.h"))
    assert [(int(index), name) for index, name in found] == list(enumerate(backend.Forced._fields))


def test_the_triton_kernels_arguments_are_sent_in_their_order():
    struct = re.search(r"struct KernelArguments {(.*?)^};", code_of("bindings/triton.cpp"), re.DOTALL | re.MULTILINE)[1]
    in_python = {"gather": "token_of_row", "input_weight": "weight_of_row"}
    found = [
        (group, tuple(in_python.get(name, name) for name in re.findall(r"(\w+)(?: = -?\d+)?[,;]", fields)))
        for fields, group in re.findall(r"{(.*?)} (\w+);", struct, re.DOTALL)
    ]
    assert found == [(group.__name__.lower(), group._fields) for group in GROUPS]
