"""What is timed: random weights and routing, and the float32 answer."""

import functools
import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8moe.benchmark.shapes import Shape
from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import E2M1_MAX, E4M3_MAX
from fp8moe.formats.quantization import quantize
from fp8moe.formats.slicing import stack
from fp8moe.formats.variants import VARIANTS
from fp8moe.reference.expert import activate

# vLLM needs one whole-matrix scale for an expert's gate and up, and would round them again. These hold 8 deviations.
_SCALES_A_DEVIATION = {"fp8_tensor": 8 / E4M3_MAX, "nvfp4": 8 / (E2M1_MAX * E4M3_MAX)}


@dataclass(frozen=True)
class Weights:
    """Gate and up each have their own scales, as models store them."""

    shape: Shape
    w13: tuple[QTensor, ...]
    w2: QTensor

    @property
    def projections(self) -> tuple[QTensor, ...]:
        return *self.w13, self.w2

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for weight in self.projections for tensor in weight.tensors())

    def expert(self, index: int) -> tuple[Tensor, Tensor]:
        """Its w13 and w2, in float32."""
        *w13, w2 = (weight.dequantize_matrix((index,)) for weight in self.projections)
        return torch.cat(w13), w2


@dataclass(frozen=True)
class Batch:
    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    local_experts: int  # the first so many

    @functools.cached_property
    def counts(self) -> list[int]:
        """The rows of each local expert. Only the first use syncs with the host."""
        return self.topk_ids.flatten().bincount(minlength=self.local_experts)[: self.local_experts].tolist()

    @property
    def experts_used(self) -> int:
        return sum(count > 0 for count in self.counts)


def random_weights(shape: Shape, variant: str, device: torch.device) -> Weights:
    """Quantized an expert at a time, so that they never exist in float32. The meta device gives their outline."""
    format, group_size, symmetric = VARIANTS[variant]

    def convert(values: Tensor, scale: float | None = None) -> QTensor:
        weight = quantize(values, format, scale=scale, group_size=group_size, symmetric=symmetric)
        return _as_int4_checkpoint(weight) if format == "int4" else weight

    def projection(rows: int, columns: int) -> QTensor:
        if device.type == "meta":
            return convert(torch.empty(shape.experts, rows, columns, device=device))
        deviation = columns**-0.5
        scale = deviation * _SCALES_A_DEVIATION[format] if format in _SCALES_A_DEVIATION else None
        values = (torch.randn(rows, columns, device=device) * deviation for _ in range(shape.experts))
        return stack((convert(matrix, scale=scale) for matrix in values), shape.experts, device)

    w13 = itertools.repeat((shape.intermediate, shape.hidden), 2 if shape.gated else 1)
    return Weights(shape, tuple(itertools.starmap(projection, w13)), projection(shape.hidden, shape.intermediate))


def _as_int4_checkpoint(weight: QTensor) -> QTensor:
    """Its scales are in the model's type, and it has the code of -8, without which Humming takes a slower kernel."""
    weight.data[..., 0] &= 0xF0
    return replace(weight, scale=weight.scale.bfloat16())


def random_batch(shape: Shape, tokens: int, device: torch.device, popularity: Tensor | float = 0.0) -> Batch:
    """`popularity`, one for each expert, is added to standard normal router logits."""
    logits, ids = (torch.randn(tokens, shape.routed_experts, device=device) + popularity).topk(shape.top_k)
    x = torch.randn(tokens, shape.hidden, device=device, dtype=torch.bfloat16)
    return Batch(x, logits.softmax(-1), ids.to(torch.int32), shape.experts)


def float32_layer(weights: Weights, batch: Batch) -> Tensor:
    """The layer on the dequantized weights, with no activation rounded."""
    y = torch.zeros_like(batch.x, dtype=torch.float32)
    for expert in (expert for expert, count in enumerate(batch.counts) if count):
        w13, w2 = weights.expert(expert)
        tokens, slots = torch.where(batch.topk_ids == expert)
        activated = activate(batch.x[tokens].float() @ w13.T, weights.shape.activation)
        y.index_add_(0, tokens, batch.topk_weights[tokens, slots, None] * (activated @ w2.T))
    return y
