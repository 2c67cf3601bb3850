"""Shares the tests among processes. memcheck slows down as a process ages, and keeps the memory that it frees."""

import math
from typing import NamedTuple

MOST_TESTS = 120
MOST_TESTS_WITH_CACHE = 20  # the slowest are among them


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
    for needs_cache, size in ((True, MOST_TESTS_WITH_CACHE), (False, MOST_TESTS)):
        alike = [test for test in tests if test.needs_cache == needs_cache]
        batches += [alike[first : first + size] for first in range(0, len(alike), size)]
    return batches
