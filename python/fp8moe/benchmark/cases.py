"""Which weights and kernels a sweep compares on a given GPU. Nothing here needs that GPU."""

from typing import NamedTuple

import torch

from fp8moe.backends.base import Backend
from fp8moe.benchmark.results import BF16, FP8, WEIGHT_ONLY, Series
from fp8moe.benchmark.shapes import Shape
from fp8moe.benchmark.workload import random_weights
from fp8moe.prepare import selection
from fp8moe.runtime import device
from fp8moe.spec.problem import Options, experts_problem

DEFAULT_FORMAT = "fp8_block"
_META = torch.device("meta")


class Cases(NamedTuple):
    series: list[Series]  # with no points yet
    notes: list[str]


def weight_bytes(shape: Shape, weights: str) -> int:
    if weights == BF16:
        return shape.experts * shape.expert_values * torch.bfloat16.itemsize
    return random_weights(shape, weights, _META).nbytes


def choose_cases(shape: Shape, format: str, gpu: device.Gpu | None) -> Cases:
    """Where `format` cannot meet FP8 activations, the choice that a user has is an FP8 checkpoint."""
    series = [
        Series(WEIGHT_ONLY, format, False, _choose(shape, format, gpu, weight_only=True)[0].name),
        Series(BF16, BF16, False, "torch"),
    ]
    for weights in (format, DEFAULT_FORMAT):
        backend, rounds_activations = _choose(shape, weights, gpu, weight_only=False)
        if rounds_activations:
            note = f"{format} runs only with 16-bit activations on this GPU, so the FP8 figures are for {weights}"
            return Cases([Series(FP8, weights, True, backend.name), *series], [note] * (weights != format))
    return Cases(series, ["fp8moe has no kernels with FP8 activations for this GPU"])


def _choose(shape: Shape, format: str, gpu: device.Gpu | None, *, weight_only: bool) -> tuple[Backend, bool]:
    weights = random_weights(shape, format, _META)
    problem = experts_problem(weights.w13, weights.w2, None, None, Options(shape.activation, weight_only))
    backend = selection.choose_for(gpu, problem)
    return backend, backend.rounds_activations(problem)
