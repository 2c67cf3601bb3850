"""The layers that are timed against each other. vLLM's are in `vllm_contender`."""

import itertools
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from fp8moe.api import sharding
from fp8moe.api.moe import fused_moe, prepare_experts
from fp8moe.benchmark.workload import Batch, Weights
from fp8moe.reference.expert import activate
from fp8moe.runtime import device
from fp8moe.spec.descriptor import Descriptor

# Where torch's grouped_mm is one kernel. Elsewhere it refuses, or syncs with the host, which no graph can hold.
_GROUPED_MM_MAJORS, _GROUPED_MM_EXPERTS, _GROUPED_MM_MULTIPLE = (9, 10), 1023, 8


class Contender(Protocol):
    """Each holds a copy of the weights of its own."""

    kernels: str
    rounds_activations: bool

    def __call__(self, batch: Batch, topk_ids: Tensor) -> Tensor: ...


class Fp8moe:
    def __init__(self, weights: Weights, **options: Any) -> None:
        shape, where = weights.shape, weights.w2.device
        self.experts = prepare_experts(weights.w13, weights.w2, activation=shape.activation, **options)
        self.kernels = self.experts.backend
        self.rounds_activations = Descriptor.decode(self.experts.descriptor()).rounds_activations
        local = range(shape.experts)
        self._expert_map = sharding.expert_map(shape.routed_experts, local, where) if shape.remote_experts else None

    def __call__(self, batch: Batch, topk_ids: Tensor) -> Tensor:
        return fused_moe(batch.x, self.experts, batch.topk_weights, topk_ids, expert_map=self._expert_map)


class TorchBf16:
    """Sort, gather, multiply and sum in torch's own ops. It is told how many rows each expert has."""

    rounds_activations = False

    def __init__(self, weights: Weights) -> None:
        self._shape = shape = weights.shape
        where = weights.w2.device
        self._w13, self._w2 = (
            torch.empty(shape.experts, *matrix.shape, dtype=torch.bfloat16, device=where)
            for matrix in weights.expert(0)
        )
        for index in range(shape.experts):
            self._w13[index], self._w2[index] = weights.expert(index)
        self._local_ids = torch.arange(shape.experts, dtype=torch.int32, device=where)
        gpu = device.describe(where)
        self._is_grouped = (
            gpu is not None
            and gpu.capability[0] in _GROUPED_MM_MAJORS
            and shape.experts <= _GROUPED_MM_EXPERTS
            and shape.hidden % _GROUPED_MM_MULTIPLE == shape.intermediate % _GROUPED_MM_MULTIPLE == 0
        )
        self.kernels = "grouped_mm" if self._is_grouped else "mm for each expert"

    def __call__(self, batch: Batch, topk_ids: Tensor) -> Tensor:
        rows = sum(batch.counts)
        if rows == 0:
            return torch.zeros_like(batch.x)
        sorted_ids, pairs = topk_ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, self._local_ids, right=True, out_int32=True)
        projected = self._multiply(batch.x[pairs[:rows] // self._shape.top_k], self._w13, ends, batch.counts)
        results = self._multiply(activate(projected, self._shape.activation), self._w2, ends, batch.counts)
        places = pairs.argsort().clamp(max=rows - 1).view_as(topk_ids)
        shares = (batch.topk_weights * (topk_ids < self._shape.experts)).to(results.dtype)
        return functional.embedding_bag(places, results, mode="sum", per_sample_weights=shares)

    def _multiply(self, x: Tensor, weight: Tensor, ends: Tensor, counts: list[int]) -> Tensor:
        if self._is_grouped:
            return functional.grouped_mm(x, weight.mT, offs=ends)
        y = x.new_empty(len(x), weight.shape[1])
        for rows, matrix, out in itertools.compress(zip(x.split(counts), weight, y.split(counts), strict=True), counts):
            torch.mm(rows, matrix.T, out=out)
        return y
