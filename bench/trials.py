"""The GPU's side of bench/compare.py: one layer's weights and batches, which each contender meets in turn."""

import contextlib
import functools
import gc
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8moe.benchmark.contenders import Contender
from fp8moe.benchmark.measure import Calls, ColdLayer, Measurement
from fp8moe.benchmark.shapes import Shape
from fp8moe.benchmark.workload import Weights, random_batch, random_weights
from suites import Entrant
from workers import summary


class Loaded(NamedTuple):
    kernels: str  # and the bits of their weights and activations
    fp8_activations: bool


class Trials:
    def __init__(self, where: torch.device, tokens: Sequence[int]) -> None:
        self._where, self._tokens = where, tokens
        self.contexts = contextlib.ExitStack()
        self._weights: Weights | None = None
        self._calls: dict[int, Calls] = {}
        self._layer: ColdLayer[Contender] | None = None

    def warm_up(self, format: str, shape: Shape, entrant: Entrant) -> str | None:
        """Compiles its kernels. Returns the reason if it does not take the layer."""
        weights = self._weights_for(format, shape)
        try:
            contender = entrant.load(weights, self._tokens)
        except Exception as error:
            return self._refusal(error)
        torch.cuda.empty_cache()  # others are loading too
        for tokens in self._tokens:
            batch = random_batch(shape, tokens, self._where)
            contender(batch, batch.topk_ids)
        torch.cuda.synchronize()
        return None

    def load(self, format: str, shape: Shape, entrant: Entrant) -> Loaded | str:
        """Makes it the one that `measure` times. Returns the reason if it does not take the layer."""
        weights = self._weights_for(format, shape)
        try:
            self._layer = ColdLayer(weights, functools.partial(entrant.load, tokens=self._tokens), weights.nbytes)
        except Exception as error:
            return self._refusal(error)
        first, bits = self._layer.copies[0], 8 * weights.w2.data.nbytes // math.prod(weights.w2.shape)
        return Loaded(f"{first.kernels} W{bits}A{8 if first.rounds_activations else 16}", first.rounds_activations)

    def measure(self, tokens: int) -> Measurement:
        assert self._layer is not None
        if tokens not in self._calls:
            torch.manual_seed(tokens)  # a point's routing does not depend on which others are run
            self._calls[tokens] = self._layer.draw_calls(tokens)
        return self._layer.time(self._calls[tokens])

    def release(self) -> None:
        self._weights, self._calls = None, {}
        self._unload()

    def _weights_for(self, format: str, shape: Shape) -> Weights:
        self._unload()
        if self._weights is None or (self._weights.w2.format, self._weights.shape) != (format, shape):
            torch.manual_seed(0)
            self._weights, self._calls = random_weights(shape, format, self._where), {}
        return self._weights

    def _unload(self) -> None:
        self._layer = None
        gc.collect()  # vLLM's layers hold cycles
        torch.cuda.empty_cache()

    def _refusal(self, error: Exception) -> str:
        torch.cuda.synchronize()  # raises if a kernel crashed, after which this process is of no use
        return summary(error)


def start(where: torch.device, tokens: Sequence[int]) -> Trials:
    """For a worker's process, which stays inside vLLM's contexts for the rest of its life."""
    from fp8moe.benchmark import vllm_contender

    torch.set_num_threads(1)
    trials = Trials(where, tokens)
    trials.contexts.enter_context(torch.inference_mode())
    trials.contexts.enter_context(vllm_contender.engine(where, max(tokens)))
    gc.freeze()  # or every collection walks all of vLLM's modules
    return trials
