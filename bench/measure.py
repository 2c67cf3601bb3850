"""Measure one layer at one batch size, with cold weights: its time, its error and its memory."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fp8moe
from fp8moe.descriptor import Descriptor, Flags
from roofline import Roofline, Work
from timing import time_graph
from workload import Batch, Checkpoint, Shape, float32_layer, random_batch

CHECKED_ROWS = 32
EVICTING_L2_SIZES = 3  # L2 is not strictly least-recently-used, so one L2 of other traffic leaves some lines behind
MAX_COPIES = 64


@dataclass(frozen=True)
class Point:
    tokens: int
    us: float
    floor_us: float
    memory_bound: bool
    tb_per_s: float
    tflop_per_s: float
    error: float
    scratch_bytes: int
    scratch_bound_bytes: int
    cold: bool


class ColdLayer:
    """Copies of one prepared layer. Calls take them in turn, so that they evict each other from L2."""

    def __init__(self, shape: Shape, checkpoint: Checkpoint, **options: Any) -> None:
        self.shape, self.checkpoint = shape, checkpoint
        self.expert_bytes = checkpoint.nbytes / shape.experts
        gpu = torch.cuda.get_device_properties(checkpoint.down.device)
        self.evicting_bytes: int = EVICTING_L2_SIZES * gpu.L2_cache_size
        affordable = max(1, gpu.total_memory // 4 // checkpoint.nbytes)
        self.copies = [
            fp8moe.prepare_experts((checkpoint.gate, checkpoint.up), checkpoint.down, **options)
            for _ in range(min(self.copies_needed(shape.top_k), MAX_COPIES, affordable))
        ]
        if len({experts.tensors()[0].data_ptr() for experts in self.copies}) < len(self.copies):
            raise RuntimeError(f"the {self.copies[0].backend} back end's copies share weights, so they would be warm")

    def copies_needed(self, experts_a_call: int) -> int:
        return 1 + math.ceil(self.evicting_bytes / (experts_a_call * self.expert_bytes))

    def multiplies_in_fp8(self) -> bool:
        """Dispatch may choose 16-bit activations unasked: for a format, or for MXFP8 that re-bases badly."""
        descriptor = Descriptor.decode(self.copies[0].descriptor())
        return descriptor.backend in ("sm90", "triton") and Flags.WEIGHT_ONLY not in descriptor.flags

    def prepared_over_checkpoint(self) -> float:
        return sum(tensor.nbytes for tensor in self.copies[0].tensors()) / self.checkpoint.nbytes


def experts_used(batch: Batch) -> int:
    return len(batch.topk_ids.unique())


def time_calls(copies: list[fp8moe.Experts], batches: list[Batch]) -> tuple[float, list[Tensor]]:
    """Microseconds a call, and each call's output.

    A small kernel stands in for the router, or one call's start would overlap the last one's end as it never can in a
    model. Its time is taken off.
    """

    def route(batch: Batch) -> Tensor:
        return batch.topk_ids.abs()

    def call(index: int, batch: Batch) -> Tensor:
        return fp8moe.fused_moe(batch.x, copies[index % len(copies)], batch.topk_weights, route(batch))

    total_us, outputs = time_graph(lambda: [call(index, batch) for index, batch in enumerate(batches)])
    router_us, _ = time_graph(lambda: [route(batch) for batch in batches])
    return (total_us - router_us) / len(batches), outputs


def sampled_error(checkpoint: Checkpoint, batches: list[Batch], outputs: list[Tensor]) -> float:
    """The relative L2 error of a few rows, or infinity if any row at all is not finite."""
    y = torch.cat(outputs)
    if not y.isfinite().all():
        return math.inf
    rows = torch.randperm(len(y), device=y.device)[:CHECKED_ROWS]
    expected = float32_layer(checkpoint, Batch(*(torch.cat(field)[rows] for field in zip(*batches, strict=True))))
    return float((y[rows].float() - expected).norm() / expected.norm())


def scratch_bytes(experts: fp8moe.Experts, batch: Batch) -> int:
    """The workspace that a call declares, or what it really allocates beside its output if that is more."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    y = fp8moe.fused_moe(batch.x, experts, batch.topk_weights, batch.topk_ids)
    allocated: int = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - y.nbytes
    return max(allocated, experts.workspace_bytes(*batch.topk_ids.shape))


def scratch_bound_bytes(shape: Shape, tokens: int) -> int:
    per_token = shape.top_k * 2 * (shape.hidden + shape.intermediate) + 2 * shape.hidden
    return tokens * per_token + 32 * 2**20


def measure_point(layer: ColdLayer, tokens: int, popularity: Tensor, roofline: Roofline) -> Point:
    shape = layer.shape
    first = random_batch(shape, tokens, popularity)
    copies_needed = layer.copies_needed(experts_used(first))
    copies = layer.copies[:copies_needed]
    # Small batches vary most in their routing, so they get more calls. Whole turns keep the next replay cold too.
    turns = math.ceil(min(16, max(2, 4096 // tokens)) / len(copies))
    batches = [first, *(random_batch(shape, tokens, popularity) for _ in range(turns * len(copies) - 1))]

    us, outputs = time_calls(copies, batches)
    work = Work(
        moved_bytes=statistics.fmean(map(experts_used, batches)) * layer.expert_bytes + 2 * first.x.nbytes,
        flops=2 * tokens * shape.top_k * 3 * shape.hidden * shape.intermediate,
    )
    return Point(
        tokens=tokens,
        us=us,
        floor_us=max(roofline.memory_us(work), roofline.compute_us(work)),
        memory_bound=roofline.memory_us(work) >= roofline.compute_us(work),
        tb_per_s=work.moved_bytes / us / 1e6,
        tflop_per_s=work.flops / us / 1e6,
        error=sampled_error(layer.checkpoint, batches, outputs),
        scratch_bytes=scratch_bytes(copies[0], first),
        scratch_bound_bytes=scratch_bound_bytes(shape, tokens),
        cold=len(copies) == copies_needed,
    )
