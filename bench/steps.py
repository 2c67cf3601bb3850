"""What bench/serving.py asks of an engine: the time of one step of decoding or of prefill."""

import abc
import argparse
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

from clocks import BusyClock, Clock, WallClock

DECODE_PROMPT, DECODE_STEPS = 32, 64
PREFILL_PROMPT, PREFILL_STEPS = 512, 4
LONGEST_SEQUENCE = 2 * PREFILL_PROMPT


class Point(NamedTuple):
    phase: str
    tokens: int  # in one step of the engine


class Sizes(NamedTuple):
    """The most that an engine must hold."""

    sequences: int
    step_tokens: int
    cached_tokens: int

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> "Sizes":
        decoded, prefilled = max(arguments.decode), max(arguments.prefill)
        cached = 2 * max(LONGEST_SEQUENCE, decoded * (DECODE_PROMPT + DECODE_STEPS), prefilled)
        return cls(max(decoded, prefilled // PREFILL_PROMPT), max(prefilled, decoded * DECODE_PROMPT), cached)


class Engine(abc.ABC):
    vocabulary: int

    @abc.abstractmethod
    def experts(self) -> str:
        """The name of what runs them."""

    @abc.abstractmethod
    def generation(self, prompts: list[list[int]], decoded_tokens: int) -> Callable[[], object]:
        """A function that runs one step of prefill, and then so many steps of decoding."""

    def busy_clock(self) -> Clock:
        return BusyClock()

    def step_ms(self, point: Point, is_busy_time: bool) -> float:
        clock = self.busy_clock() if is_busy_time else WallClock()

        def run_ms(prompts: int, length: int, decoded_tokens: int) -> float:
            work = self.generation(torch.randint(self.vocabulary, (prompts, length)).tolist(), decoded_tokens)
            clock.start()
            work()
            return clock.stop_ms()

        if point.phase == "decode":
            # Both runs decode, so that what an engine spends on ending a run cancels too.
            short, long = (run_ms(point.tokens, DECODE_PROMPT, 1 + steps) for steps in (0, DECODE_STEPS))
            return (long - short) / DECODE_STEPS
        return statistics.fmean(run_ms(point.tokens // PREFILL_PROMPT, PREFILL_PROMPT, 0) for _ in range(PREFILL_STEPS))
