"""A pytest plugin that writes down the kernels that a batch compiles and launches. It cannot run under a sanitizer."""

from collections.abc import Iterator
from typing import Any

import pytest
import torch

from fp8moe.backends.triton import launching
from fp8moe.backends.triton.variants import Mainloop


class NotedKernel:
    """A Triton kernel whose launches are noted. To the profiler, all of its variants have one name."""

    def __init__(self, kernel: Any, name: str, launched: set[str]) -> None:
        self.kernel, self.name, self.launched = kernel, name, launched

    def __getitem__(self, grid: tuple[int, int, int]) -> Any:
        self.launched.add(self.name)
        return self.kernel[grid]


def note_triton_kernels(patch: pytest.MonkeyPatch, compiled: set[str], launched: set[str]) -> None:
    load = launching.load

    def load_noted(
        where: torch.device, mainloop: Mainloop, tokens: int, quantizes: bool, activation: str | None
    ) -> launching.Loaded:
        loaded = load(where, mainloop, tokens, quantizes, activation)
        name = f"grouped_gemm<{mainloop.name}, {tokens}, {quantizes=}>"  # activations work on registers alone
        compiled.add(name)
        return loaded._replace(kernel=NotedKernel(loaded.kernel, name, launched))

    patch.setattr(launching, "load", load_noted)


@pytest.fixture(scope="session", autouse=True)
def record_kernels(pytestconfig: pytest.Config) -> Iterator[None]:
    compiled: set[str] = set()
    launched: set[str] = set()
    torch.cuda.synchronize()  # makes the context
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with pytest.MonkeyPatch.context() as patch, profiler:
        note_triton_kernels(patch, compiled, launched)
        yield
        torch.cuda.synchronize()
    launched |= {torch._C._demangle(name) for name in {event.name for event in profiler.events()}}
    for suffix, names in ((".compiled", compiled), (".launched", launched)):
        pytestconfig.getoption("--batch").with_suffix(suffix).write_text("\n".join(sorted(names)))
