"""The layers that the documented figures are for: one GPU's share of real models."""

import argparse
from typing import NamedTuple

from fp8moe.benchmark.shapes import MODELS, Shape, parse_sizes


class Layer(NamedTuple):
    name: str
    shape: Shape


# Under expert parallelism, k is what a token that reaches the rank uses there on average.
MAIN_LAYERS = (
    Layer("dsv2-lite", MODELS["deepseek-v2-lite"]),
    Layer("dsv2-tp8", MODELS["deepseek-v2"].share(tp=8)),
    Layer("dsv3-tp8", MODELS["deepseek-v3"].share(tp=8)),
    Layer("dsv3-ep8", Shape(32, 2, 7168, 2048)),
    Layer("qwen3-30b", MODELS["qwen3-30b-a3b"]),
    Layer("mixtral", MODELS["mixtral-8x7b"]),
)
# For checking that tuning carries over.
OTHER_LAYERS = (
    Layer("qwen3-235b-tp4", MODELS["qwen3-235b-a22b"].share(tp=4)),
    Layer("qwen3-next", MODELS["qwen3-next-80b-a3b"]),
    Layer("dsv4-flash-tp4", MODELS["deepseek-v4-flash"].share(tp=4)),
    Layer("kimi-k2-tp8", MODELS["kimi-k2"].share(tp=8)),
    Layer("glm-air-ep4", Shape(32, 2, 4096, 1408)),
    Layer("gpt-oss-20b", MODELS["gpt-oss-20b"]),
    Layer("llama4-scout-tp2", MODELS["llama-4-scout"].share(tp=2)),
    Layer("qwen3.5-35b", MODELS["qwen3.5-35b-a3b"]),
    Layer("glm-5-tp8", MODELS["glm-5"].share(tp=8)),
    Layer("nemotron-3-nano", MODELS["nemotron-3-nano"]),
    Layer("dsv4-pro-ep16", Shape(24, 1, 7168, 3072)),
)
LAYERS = {layer.name: layer for layer in (*MAIN_LAYERS, *OTHER_LAYERS)}
TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192)


def parse_layer(text: str) -> Layer:
    """A layer's name, or `E,k,H,I`."""
    try:
        return LAYERS.get(text) or Layer(text, parse_sizes(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}. The names are {', '.join(LAYERS)}") from None
