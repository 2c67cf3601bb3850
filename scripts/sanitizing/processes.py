"""Runs commands several at a time, each under a time limit."""

import contextlib
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import NamedTuple


class Command(NamedTuple):
    words: list[str]
    environment: dict[str, str]
    log: Path


class Ending(NamedTuple):
    command: Command
    status: int | None  # None if it ran out of time
    seconds: float


def run_all(commands: Iterable[Command], folder: Path, jobs: int, timeout: float) -> Generator[Ending, None, None]:
    """In the order in which they end. Closing the generator stops those that still run."""
    waiting = deque(commands)
    running: dict[subprocess.Popen[bytes], tuple[Command, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                command = waiting.popleft()
                running[_start(command, folder)] = command, time.monotonic()
            time.sleep(0.05)
            for process, (command, start) in list(running.items()):
                status, seconds = process.poll(), time.monotonic() - start
                if status is not None or seconds > timeout:
                    _stop(process)
                    del running[process]
                    yield Ending(command, status, seconds)
    finally:
        for process in running:
            _stop(process)


def _start(command: Command, folder: Path) -> subprocess.Popen[bytes]:
    with command.log.open("wb") as log:
        return subprocess.Popen(
            command.words,
            cwd=folder,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Its whole group, since compute-sanitizer runs the tests in a child."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
