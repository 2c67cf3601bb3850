"""Fit the costs that `fp8moe bench --gpu` predicts with to the times in bench/results/. It needs scipy, and no GPU."""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from scipy.optimize import least_squares

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

from fp8moe.benchmark.cases import weight_bytes
from fp8moe.benchmark.costs import Costs
from fp8moe.benchmark.roofline import DATASHEETS
from prediction_errors import FITTED_LAYERS
from records import Record
from shapes import LAYERS

RESULTS = Path(__file__).with_name("results")
_GUESS, _LEAST, _MOST = Costs(8, 0.85, 0.7, 30, 2, 0.2), Costs(0, 0.1, 0.1, 0, 1, 0), Costs(100, 1, 1, 1000, 8, 1)
_SWEPT = {False: "sm90 W8A8", True: "sm90 W8A16"}  # by `weight_only`. Other kernels keep the defaults of Costs


class Timings(NamedTuple):
    kernels: str
    gpu: str
    layer: str
    format: str
    us_by_tokens: dict[int, float]


def compared(record: Record) -> Iterator[Timings]:
    for suite in record["suites"]:
        for ours, layer in itertools.product(suite["against"], suite["layers"]):
            us = {point["tokens"]: point["us"][ours] for point in suite["points"] if point["layer"] == layer}
            yield Timings(suite["kernels"][ours][0], record["gpu"], layer, suite["format"], us)


def swept(record: Record) -> Iterator[Timings]:
    """Their batch sizes lie close enough to show how sharply a layer leaves the roofline."""
    for each in record["series"]:
        if each["layer"] in FITTED_LAYERS:
            us = dict(zip(record["tokens"], each["us"], strict=True))
            yield Timings(_SWEPT[each["weight_only"]], record["gpu"], each["layer"], each["format"], us)


def fit(kernels: str, timings: Sequence[Timings]) -> Costs:
    points = []
    for each in timings:
        shape, ceilings = LAYERS[each.layer].shape, DATASHEETS[each.gpu.split()[1]][1]
        expert_bytes = weight_bytes(shape, each.format) / shape.experts
        points += [((shape, expert_bytes, tokens, ceilings), us) for tokens, us in each.us_by_tokens.items()]

    def errors(values: Sequence[float]) -> list[float]:
        return [math.log(Costs(*values).layer_us(*problem, kernels.endswith("A8")) / us) for problem, us in points]

    free = len(Costs._fields) - (0 if kernels in _SWEPT.values() else len(Costs._field_defaults))
    return Costs(*map(float, least_squares(errors, _GUESS[:free], bounds=(_LEAST[:free], _MOST[:free])).x))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    timings = [*compared(json.loads((RESULTS / "compare.json").read_text()))]
    for path in sorted(RESULTS.glob("prediction-*.json")):
        timings += swept(json.loads(path.read_text()))
    for kernels in sorted({each.kernels for each in timings}):
        costs = fit(kernels, [each for each in timings if each.kernels == kernels])
        values = ", ".join(f"{round(value, 2):.3g}" for value in costs)
        print(f'"{kernels}": Costs({values}),')


if __name__ == "__main__":
    main()
