"""Two ways to time an engine's work: the wall clock, and the GPU's busy time, which leaves out waits for the host."""

import time
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch.profiler import DeviceType, ProfilerActivity


class Clock(Protocol):
    def start(self) -> None: ...

    def stop_ms(self) -> float: ...


class WallClock:
    def start(self) -> None:
        self._start = time.perf_counter()

    def stop_ms(self) -> float:
        return (time.perf_counter() - self._start) * 1e3


class BusyClock:
    """The time for which at least one of this process's kernels or copies is running."""

    def start(self) -> None:
        torch.cuda.synchronize()
        self._profile: Any = torch.profiler.profile(activities=[ProfilerActivity.CUDA])
        self._profile.start()

    def stop_ms(self) -> float:
        torch.cuda.synchronize()
        self._profile.stop()
        # The raw events, since profile.events() takes far longer than the work to build its tree.
        events = self._profile.profiler.kineto_results.events()
        on_gpu = [e for e in events if e.device_type() == DeviceType.CUDA and not e.is_user_annotation()]
        if not on_gpu:
            raise RuntimeError("torch's profiler saw no kernels")
        return union_length((event.start_ns(), event.start_ns() + event.duration_ns()) for event in on_gpu) / 1e6


def union_length(intervals: Iterable[tuple[int, int]]) -> int:
    """Kernels overlap, on other streams or by launching early, so their times cannot be summed."""
    length = covered_to = 0
    for start, end in sorted(intervals):
        length += max(0, end - max(start, covered_to))
        covered_to = max(covered_to, end)
    return length
