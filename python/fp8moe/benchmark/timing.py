"""Time GPU work under a CUDA graph, so that the host's cost stays out of the figure."""

import statistics
import time
from collections.abc import Callable, Mapping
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
    for output in result if isinstance(result, list) else ():
        if output.is_floating_point():
            output.fill_(torch.nan)  # or what the eager run left in this memory could pass for the graph's work
    return statistics.median(replay_microseconds(graph) for _ in range(SAMPLES)), result


def time_side_by_side(works: Mapping[str, Callable[[], None]], samples: int) -> dict[str, float]:
    """The median microseconds of each, with their replays interleaved. They must allocate nothing."""
    graphs = {name: torch.cuda.CUDAGraph() for name in works}
    next(iter(works.values()))()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, graph in graphs.items():
            graph.capture_begin()  # torch.cuda.graph would collect garbage first, which takes longer than the timing
            works[name]()
            graph.capture_end()
    rounds = [{name: replay_microseconds(graph) for name, graph in graphs.items()} for _ in range(samples)]
    return {name: statistics.median(times[name] for times in rounds) for name in graphs}
