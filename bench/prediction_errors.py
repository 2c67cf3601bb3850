"""How far today's prediction lies from the times that bench/prediction.py recorded."""

import math
import statistics
from typing import NamedTuple

from fp8moe.benchmark.prediction import predict
from fp8moe.benchmark.results import (
    FP8,
    ROOFLINE_SLACK,
    WEIGHT_ONLY,
    Crossovers,
    Point,
    Series,
    find_crossovers,
    points_of,
)
from fp8moe.cli.values import named
from records import Record
from shapes import LAYERS

FITTED_LAYERS = ("dsv2-lite", "dsv3-tp8", "dsv3-ep8", "qwen3-30b")
UNFITTED_LAYERS = (
    *("qwen3-235b-tp4", "qwen3-next", "glm-air-ep4", "llama4-scout-tp2"),
    *("qwen3.5-35b", "glm-5-tp8", "nemotron-3-nano", "dsv4-pro-ep16"),
)


class Summary(NamedTuple):
    median_error: float  # of the times
    largest_error: float
    crossovers: dict[str, tuple[Crossovers, Crossovers]]  # each layer's in fp8_block: predicted, and measured

    def factors(self, crossover: str) -> list[float]:
        """How many times too early or too late it is predicted, for each layer."""
        pairs = ([getattr(each, crossover) for each in pair] for pair in self.crossovers.values())
        return [max(pair) / min(pair) if all(pair) else math.inf if any(pair) else 1 for pair in pairs]


def summarize(record: Record) -> Summary:
    gpu, tokens = named(record["gpu"].split()[1]), record["tokens"]
    errors, crossovers = [], {}
    for layer in UNFITTED_LAYERS:
        measured = [_series(each, tokens) for each in record["series"] if each["layer"] == layer]
        formats = {each.weights for each in measured}
        reports = {format: predict(LAYERS[layer].shape, format, gpu, tokens) for format in formats}
        for series in measured:
            pairs = zip(points_of(reports[series.weights].series, series.name), series.points, strict=True)
            errors += [abs(predicted.us / real.us - 1) for predicted, real in pairs]
        found = find_crossovers([each for each in measured if each.weights == "fp8_block"], ROOFLINE_SLACK)
        crossovers[layer] = reports["fp8_block"].crossovers, found
    return Summary(statistics.median(errors), max(errors), crossovers)


def _series(times: Record, tokens: list[int]) -> Series:
    points = [Point(*row, compute_us=0) for row in zip(tokens, times["us"], times["memory_us"], strict=True)]
    return Series(WEIGHT_ONLY if times["weight_only"] else FP8, times["format"], not times["weight_only"], "", points)
