"""This GPU's measured ceilings, and the least time that they allow a layer."""

import functools
from typing import NamedTuple

import torch

from timing import time_graph

COPY_BYTES = 2**30  # far beyond any L2
GEMM_SIZE = 8192


class Work(NamedTuple):
    moved_bytes: float
    flops: float


class Roofline(NamedTuple):
    bytes_per_us: float
    flops_per_us: float

    def memory_us(self, work: Work) -> float:
        return work.moved_bytes / self.bytes_per_us

    def compute_us(self, work: Work) -> float:
        return work.flops / self.flops_per_us


@functools.cache
def copy_rate(device: torch.device) -> float:
    """Bytes read and written, a microsecond."""
    source = torch.rand(COPY_BYTES // 4, device=device)
    destination = torch.empty_like(source)
    # A kernel, as the layer is: copy_ would become a memcpy node, which a graph may give to the copy engines.
    microseconds, _ = time_graph(lambda: torch.abs(source, out=destination))
    return 2 * COPY_BYTES / microseconds


@functools.cache
def gemm_rate(device: torch.device, *, fp8: bool) -> float:
    """cuBLAS's operations a microsecond. The operands are random, since zeros draw less power and run faster."""
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    a, b = (torch.randn(GEMM_SIZE, GEMM_SIZE, device=device).to(dtype) for _ in range(2))
    scale = torch.ones((), device=device)
    microseconds, _ = time_graph(
        lambda: torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16) if fp8 else torch.mm(a, b.T)
    )
    return 2 * GEMM_SIZE**3 / microseconds


def measure_roofline(device: torch.device, *, fp8: bool) -> Roofline:
    return Roofline(copy_rate(device), gemm_rate(device, fp8=fp8))
