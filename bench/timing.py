"""Time GPU work under a CUDA graph, so that the host's cost stays out of the figure."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")
SAMPLES = 7


def replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the host launches the timed replay
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    milliseconds: float = start.elapsed_time(stop)
    time.sleep(milliseconds / 1e3)  # without a rest, the power limit makes a figure depend on those before it
    return milliseconds * 1e3


def time_graph(work: Callable[[], Result]) -> tuple[float, Result]:
    """The median microseconds of `work`, and the tensors that it returns, as the last replay left them."""
    work()  # first calls load modules and allocate handles, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return statistics.median(replay_microseconds(graph) for _ in range(SAMPLES)), result
