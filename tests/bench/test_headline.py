"""bench/headline.py: the docs hold what the committed results say, and results become the right figures."""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest

import headline
from sections import SECTIONS
from suites import SUITES

SETUP = {"gpu": "Test <GPU>", "driver": "500", "torch": "2", "triton": "3", "vllm": "4"}


def layer_point(layer, tokens, **us):
    return {"layer": layer, "tokens": tokens, "us": us, "error": {"ours": 0.04}, "floor_us": {"ours": 8}, "cold": True}


SUITE = {
    "format": "fp8_block",
    "driver": "500",
    "ceilings": {"tb_per_s": 4, "bf16_tflop_per_s": 800, "fp8_tflop_per_s": 1500},
    "layers": {"a": "", "b": "", "c": ""},
    "tokens": [1, 64],
    "against": {"ours": ["One", "Two", "Absent"]},
    "kernels": {"ours": ["sm90 W8A8"]},
    "failures": [{"contender": "Two", "layer": "b", "tokens": [64], "reason": "its result is wrong"}],
    "points": [
        layer_point("a", 1, ours=10, One=20, Two=90, Unrelated=1),
        layer_point("a", 64, ours=10, One=90, Two=5),
        layer_point("b", 1, ours=10, One=80, Two=80),
        layer_point("b", 64, ours=10, One=20),
    ],
}
STEPS = [
    {"phase": "decode", "tokens": 1, "wall_ms": {"vllm": 6, "fp8moe": 5}, "busy_ms": {"vllm": 3, "fp8moe": 2}},
    {"phase": "prefill", "tokens": 512, "wall_ms": {"vllm": 9, "fp8moe": 10}},
    {"phase": "prefill", "tokens": 1024, "wall_ms": {"vllm": 9, "fp8moe": 9}, "busy_ms": {"vllm": 4, "fp8moe": 5}},
]
LINEAR = {"shape": [8, 4], "format": "nvfp4", "points": [{"tokens": 1, "us": 2, "bf16_us": 6, "scaled_mm_us": [4, 1]}]}
SHARES = [
    {"format": format, "quantize": {"share_of_copy_rate": there}, "dequantize": {"share_of_copy_rate": back}}
    for format, there, back in (("mxfp8", 0.9, 0.8), ("int4", 0.02, 0.05))
]
RATES = {"path": "bf16", "weight_bytes": 2.5e9, "eager_tokens_per_s": 60.2, "graphs_tokens_per_s": 400}
SCRATCH = {"format": "nvfp4", "backend": "sm90", "prepared_over_checkpoint": 1.5}
MADE_UP = {
    "compare": {"suites": [SUITE]},
    "serving": {"layers": 48, "format": "mxfp8", "attention_backend": None, "experts": {"vllm": "E"}, "points": STEPS},
    "linear": {"tables": [LINEAR]},
    "linear-quantized": {"tables": [LINEAR]},
    "route": {"points": [{"experts": 8, "host_us": 27, "us": {"1": 1.2, "64": 1.4, "512": 9}}]},
    "quantize": {"shape": [8, 4], "dtype": "bfloat16", "points": SHARES},
    "generate": {"transformers": "5", "layers": 2, "batch": 1, "format": "mxfp8", "points": [RATES]},
    "host": {"points": [{"backend": "sm90", "us": 30, "add_us": 7}]},
    "memory": {"tables": [SCRATCH | {"points": [{"tokens": 1, "scratch_bytes": 2**21}]}]},
}


@pytest.fixture
def made_up(tmp_path):
    """Each generated file's text by its name, with lines joined."""
    for folder in ("bench/results", "docs"):
        (tmp_path / folder).mkdir(parents=True)
    for page in headline.PAGES:
        shutil.copy(headline.ROOT / page, tmp_path / page)
    for name, record in MADE_UP.items():
        (tmp_path / f"bench/results/{name}.json").write_text(json.dumps(SETUP | record))
    return {path.name: text.replace("\n", " ") for path, text in headline.generate(tmp_path).items()}


def test_the_docs_hold_the_committed_results():
    files = headline.generate(headline.ROOT)
    stale = [path.name for path, text in files.items() if not path.exists() or path.read_text("utf-8") != text]
    assert not stale, "run python bench/headline.py"


def test_the_method_lists_every_suites_layers():
    page = (headline.ROOT / "docs/performance.md").read_text("utf-8")
    for name, shape in {layer for suite in SUITES for layer in suite.layers}:
        sizes = f"{shape.experts},{shape.top_k},{shape.hidden},{shape.intermediate}"
        assert re.search(rf"^\| {name} \|.*\| {sizes} \|$", page, re.MULTILINE), name


def test_every_section_is_in_a_page_and_every_result_is_used():
    pages = "".join((headline.ROOT / page).read_text("utf-8") for page in headline.PAGES)
    assert sorted(re.findall(r"<!--/([\w-]+)-->", pages)) == sorted(SECTIONS)
    used = {file for _, files in SECTIONS.values() for file in files}
    assert {path.stem for path in headline.ROOT.glob("bench/results/*")} <= used


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("README.md", "**2.00x** for `fp8_block` (W8A8). The worst point is 0.50x"),
        ("README.md", "Some times [are missing]"),
        ("README.md", "decoding 1.50 times as fast, and prefill 0.80 times"),
        ("performance.md", "| `fp8_block` | sm90 W8A8 | One, Two | 2.00x | 0.50x | 1.25x | 0.040 |"),
        ("performance.md", "| `fp8_block` sm90 W8A8 | 4.00 | 1.00 |"),
        ("performance.md", "Two has no time on b at [64] tokens: its result is wrong"),
        ("performance.md", "the run ended before c"),
        ("performance.md", "| decode 1 | 6.0 / 5.0 | 1.20x | 3.0 / 2.0 | 1.50x |"),
        ("performance.md", "| `nvfp4` over bf16 | 3.00 |"),
        ("performance.md", "| `nvfp4` over `_scaled_mm` | 0.50 |"),
        ("performance.md", "1.2 to 1.4 µs for up to 64 tokens, and 9.0 µs for 512"),
        ("performance.md", "dequantizing at 80%. `int4` has no kernel, and plain torch reaches 2% to 5%"),
        ("performance.md", "| bf16 | 2.5 | 60 | 400 |"),
        ("performance.md", "30 µs on `sm90`, and `route` 27 µs"),
        ("performance.md", "2 MiB at T=1"),
        ("performance.md", "<!--perplexity--> <!--/perplexity-->"),  # it has no file
    ],
)
def test_results_become_figures(made_up, file, text):
    assert text in made_up[file]


def test_the_plot_names_its_gpu_its_mean_and_its_peers(made_up):
    words = " ".join(ElementTree.fromstring(made_up["speed.svg"]).itertext())
    assert "Test <GPU>" in words and "2.00x" in words and "One, Two" in words
