"""Time layers that the prediction of `fp8moe bench --gpu` is fitted on, and others to hold it against."""

import argparse
import functools
import gc
import itertools
import sys
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import records
from fp8moe.benchmark import results
from fp8moe.benchmark.contenders import Fp8moe
from fp8moe.benchmark.measure import WRONG_ERROR, ColdLayer
from fp8moe.benchmark.roofline import copy_rate
from fp8moe.benchmark.workload import random_weights
from prediction_errors import FITTED_LAYERS, UNFITTED_LAYERS, summarize
from shapes import LAYERS

DEVICE = torch.device("cuda")
# A measured crossover is only as fine as these, which lie up to 1.25 times apart where there can be one.
TOKENS = sorted({*results.TOKENS, *(odd * 2**power for odd in (5, 7) for power in range(5, 11))})
WEIGHT_ONLY = {"fp8_block": (False, True), "nvfp4": (True,)}  # the values that each format is timed with


def time_layer(name: str, format: str) -> Iterator[records.Record]:
    """Both kinds of activations take turns on each batch, since a crossover hangs on small differences."""
    torch.manual_seed(0)
    weights = random_weights(LAYERS[name].shape, format, DEVICE)
    kinds = WEIGHT_ONLY[format]
    layers = [ColdLayer(weights, functools.partial(Fp8moe, weight_only=kind), weights.nbytes) for kind in kinds]
    by_tokens = [[layer.time(calls) for layer in layers] for calls in map(layers[0].draw_calls, TOKENS)]
    for weight_only, times in zip(kinds, zip(*by_tokens, strict=True), strict=True):
        if (error := max(each.error for each in times)) > WRONG_ERROR:
            raise SystemExit(f"{name} in {format} is wrong, with a relative error of {error:.2f}")
        us, memory_us = [each.us for each in times], [each.work.moved_bytes / copy_rate(DEVICE) for each in times]
        yield {"layer": name, "format": format, "weight_only": weight_only, "us": us, "memory_us": memory_us}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    records.add_option(parser)
    arguments = parser.parse_args()
    record: records.Record = records.start() | {"tokens": TOKENS, "series": []}
    gc.freeze()  # or each capture's collection walks all of torch's modules
    fitted = (("fp8_block", name) for name in FITTED_LAYERS)
    for format, name in (*fitted, *itertools.product(WEIGHT_ONLY, UNFITTED_LAYERS)):
        record["series"].extend(time_layer(name, format))
        records.write(arguments.json, record)
    summary = summarize(record)
    print(f"The times' median error is {summary.median_error:.1%}, and the largest {summary.largest_error:.0%}.")
    for name, (predicted, measured) in summary.crossovers.items():
        print(f"{name}: crossovers predicted at {astuple(predicted)} tokens, and measured at {astuple(measured)}")


if __name__ == "__main__":
    main()
