"""Patterns for modules' names."""

import fnmatch
import random
import re

import pytest

from fp8moe.checkpoint.patterns import Patterns

PARTS = ["model", "layers", "0", "1", "10", "mlp", "experts", "gate", "gate_proj"]
GLOBS = [*PARTS, "*", "gate*", "*_proj", "1?", "[01]", "[!0.]", "la*.0"]
PIECES = [
    *PARTS,
    r"\.",
    ".",
    ".*",
    ".*?",
    r"\d+",
    "(0|1)",
    "(?:mlp)",
    r"(?:\d|\))",
    "|",
    "$",
    "^",
    r"(\d)(\1)",
    "[(|]",
    "[.1]",
]


def one_at_a_time(name, pattern):
    if pattern.startswith("re:"):
        return re.match(pattern[3:], name) is not None
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


@pytest.mark.parametrize("seed", range(20))
def test_many_at_once_match_what_each_does_alone(seed):
    draw = random.Random(seed)
    for _ in range(20):
        globs = [".".join(draw.choices(GLOBS, k=draw.randint(2, 3))) for _ in range(draw.randint(0, 3))]
        starts = draw.choices(["", ".*", "^"], k=draw.randint(0, 4))
        given = globs + [f"re:{start}{''.join(draw.choices(PIECES, k=3))}" for start in starts]
        patterns, names = Patterns(given), [".".join(draw.choices(PARTS, k=draw.randint(1, 5))) for _ in range(30)]
        for name in names:
            assert patterns.match(name) == any(one_at_a_time(name, each) for each in given), (name, given)
        assert patterns.unused(names) == [each for each in given if not any(one_at_a_time(n, each) for n in names)]


def test_a_name_is_not_tried_against_every_pattern(monkeypatch):
    tried, forms = [], ("model.layers.3.mlp.experts.{}.up_proj", "*.experts.{}.down*", r"re:.*experts\.{}\.gate_proj$")
    patterns = Patterns([form.format(expert) for form in forms for expert in range(1000)])
    monkeypatch.setattr(fnmatch, "fnmatchcase", lambda *arguments: tried.append(arguments))
    assert not patterns.match("model.layers.4.mlp.experts.7.up_proj")
    assert len(tried) <= 2 and len(patterns._expressions) == 1
