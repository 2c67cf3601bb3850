"""An object in a process of its own, so that several can work at once and one's crash spares the others."""

import contextlib
import multiprocessing
import textwrap
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any


class WorkerError(RuntimeError):
    """The call failed, and the process is gone."""


class Worker:
    """Holds what `make` returns. A failed call may have broken CUDA's state, so the next one starts afresh."""

    def __init__(self, make: Callable[[], object], patience_s: float | None = None) -> None:
        self._make, self._patience_s = make, patience_s
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process: BaseProcess = context.Process(target=_serve, args=(far_end, self._make))
        self._process.start()
        far_end.close()  # so that the process's death ends the wait for it

    @property
    def is_alive(self) -> bool:
        return not self._pipe.closed

    def call(self, method: str, *arguments: object) -> Any:
        if not self.is_alive:
            self._start()
        try:
            self._pipe.send((method, arguments))
            is_in_time = self._pipe.poll(self._patience_s)
            result, failure = self._pipe.recv() if is_in_time else (None, f"no answer in {self._patience_s} s")
        except (EOFError, ConnectionError):
            result, failure = None, "its process died"
        if failure:
            self.close()
            raise WorkerError(failure)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def summary(error: Exception) -> str:
    """On one line, and without most of a compiler's output."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


def _serve(pipe: Connection, make: Callable[[], object]) -> None:
    with contextlib.suppress(ConnectionError):  # the parent is gone
        try:
            held = make()
            while True:
                method, arguments = pipe.recv()
                pipe.send((getattr(held, method)(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, summary(error)))
