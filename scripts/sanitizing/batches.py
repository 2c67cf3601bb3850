"""Shares the tests among processes. Batches are small, so that each ends well within the time limit."""

import math
from typing import NamedTuple

MOST_TESTS = 120


class GpuTest(NamedTuple):
    id: str
    is_short: bool
    needs_cache: bool


def dealt(tests: list[GpuTest], jobs: int) -> list[list[GpuTest]]:
    """Like cards, which parts the slow tests, since they are neighbours."""
    count = min(max(jobs, math.ceil(len(tests) / MOST_TESTS)), len(tests))
    return [tests[first::count] for first in range(count)]


def in_runs(tests: list[GpuTest]) -> list[list[GpuTest]]:
    """Neighbours stay together, so that a process has few kernels to instrument."""
    batches = []
    for needs_cache in (True, False):
        alike = [test for test in tests if test.needs_cache == needs_cache]
        batches += [alike[first : first + MOST_TESTS] for first in range(0, len(alike), MOST_TESTS)]
    return batches
