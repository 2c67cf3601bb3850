"""A layer's times on a GPU that is not here, from its data sheet."""

import dataclasses
from collections.abc import Sequence

from fp8moe.benchmark.cases import choose_cases, weight_bytes
from fp8moe.benchmark.costs import costs_of
from fp8moe.benchmark.results import BF16, FP8, ROOFLINE_SLACK, WEIGHT_ONLY, Point, Report, Series, find_crossovers
from fp8moe.benchmark.roofline import DATASHEETS, Ceilings, expected_work
from fp8moe.benchmark.shapes import Shape
from fp8moe.runtime.device import Gpu

# Every number of two significant digits. The prediction supports no more.
_SEARCHED_TOKENS = sorted({digits * 10**power for power in range(5) for digits in range(1, 101)})
MOST_TOKENS = _SEARCHED_TOKENS[-1]
_COPY_SHARE = 0.88  # of the data sheet's rate. A measured roofline has the rate of a copy


def predict(shape: Shape, format: str, gpu: Gpu, tokens: Sequence[int]) -> Report:
    board, ceilings = DATASHEETS[gpu.name]
    cases, notes = choose_cases(shape, format, gpu)
    by_name = {series.name: series for series in cases}
    by_name[BF16].kernels = by_name[WEIGHT_ONLY].kernels
    shown, searched = (
        [with_times(each, shape, ceilings, sizes) for each in cases] for sizes in (tokens, _SEARCHED_TOKENS)
    )
    notes.append(f"{BF16} is what kernels as efficient as the weight-only ones would take")
    if FP8 in by_name:
        notes.append("FP8's lead stays near 5% for long, so that crossover can be several times off; plan on 20%")
    if gpu.capability != (9, 0):
        notes.append("the costs come from an H200, and these kernels have not been timed on this kind of GPU")
    return Report(True, board, shape, ceilings, shown, find_crossovers(searched, ROOFLINE_SLACK / _COPY_SHARE), notes)


def with_times(series: Series, shape: Shape, ceilings: Ceilings, sizes: Sequence[int]) -> Series:
    expert_bytes, fp8, points = weight_bytes(shape, series.weights) / shape.experts, series.fp8_activations, []
    bits = 4 if expert_bytes < shape.expert_values else 8
    costs = costs_of(series.kernels, bits, fp8)
    for tokens in sizes:
        work = expected_work(shape, expert_bytes, tokens)
        limits = ceilings.memory_us(work), ceilings.compute_us(work, fp8)
        points.append(Point(tokens, costs.layer_us(shape, expert_bytes, tokens, ceilings, fp8), *limits))
    return dataclasses.replace(series, points=points)
