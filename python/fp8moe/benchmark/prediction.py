"""The roofline of a GPU that is not here, from its data sheet."""

import dataclasses
from collections.abc import Sequence

from fp8moe.benchmark.cases import choose_cases, weight_bytes
from fp8moe.benchmark.results import WINNING_MARGIN, Point, Report, Series, find_crossovers
from fp8moe.benchmark.roofline import DATASHEETS, Ceilings, expected_work
from fp8moe.benchmark.shapes import Shape
from fp8moe.runtime.device import Gpu

# Every number of two significant digits. A data sheet supports no more.
_SEARCHED_TOKENS = sorted({digits * 10**power for power in range(5) for digits in range(1, 101)})
MOST_TOKENS = _SEARCHED_TOKENS[-1]


def predict(shape: Shape, format: str, gpu: Gpu, tokens: Sequence[int]) -> Report:
    board, ceilings = DATASHEETS[gpu.name]
    cases, notes = choose_cases(shape, format, gpu)
    shown, searched = (
        [with_floors(each, shape, ceilings, sizes) for each in cases] for sizes in (tokens, _SEARCHED_TOKENS)
    )
    # Two 8-bit formats differ by their scales, which is no win for either kind of activation.
    margin = 1 if cases[0].weights == format else WINNING_MARGIN
    return Report(True, board, shape, ceilings, shown, find_crossovers(searched, slack=1, margin=margin), notes)


def with_floors(series: Series, shape: Shape, ceilings: Ceilings, sizes: Sequence[int]) -> Series:
    expert_bytes, points = weight_bytes(shape, series.weights) / shape.experts, []
    for tokens in sizes:
        work = expected_work(shape, expert_bytes, tokens)
        limits = ceilings.memory_us(work), ceilings.compute_us(work, series.fp8_activations)
        points.append(Point(tokens, max(limits), *limits))
    return dataclasses.replace(series, points=points)
