"""Chooses a back end for a problem, and explains the choice."""

import warnings

from fp8moe.backends import registry
from fp8moe.backends.base import Backend, Packing
from fp8moe.prepare import self_check
from fp8moe.runtime import device
from fp8moe.runtime.checks import check_choice
from fp8moe.spec.problem import Problem


def choose(problem: Problem, requested: str) -> Backend:
    """By what is known already. It compiles nothing and runs nothing."""
    check_choice("backend", requested, ("auto", *registry.BACKENDS))
    lines = []
    for backend in registry.BACKENDS.values() if requested == "auto" else (registry.BACKENDS[requested],):
        reasons = _objections(backend, problem, forced=requested != "auto")
        if not reasons:
            return backend
        lines += [f"  {backend.name}: {reason}" for reason in reasons]
    raise RuntimeError("\n".join([f"backend={requested!r} cannot run {problem}:", *lines]))


def choose_for(gpu: device.Gpu | None, problem: Problem) -> Backend:
    """What `gpu`, or else the CPU, would get for weights that are on the meta device."""
    with device.imagine(gpu):
        return choose(problem, "auto" if gpu else registry.REFERENCE.name)


def choose_checked(problem: Problem, requested: str) -> Backend:
    """The first choice whose kernels load and, on a kind of GPU that is new to them, agree with the reference."""
    while True:
        backend = choose(problem, requested)
        failure = self_check.examine(backend, problem)
        if failure is None:
            return backend
        if requested == "auto":
            warnings.warn(f"fp8moe passes over its {backend.name} back end: {failure}", RuntimeWarning, stacklevel=5)


def _objections(backend: Backend, problem: Problem, forced: bool) -> list[str]:
    return backend.refusals(problem, forced) or self_check.known_failures(backend, problem)


def explain(problem: Problem, requested: str, chosen: Backend, packing: Packing) -> str:
    """Why `chosen` runs the problem, and why each other back end does not."""
    why = "the fastest back end that can run" if requested == "auto" else "requested for"
    lines = [f"{chosen.name}: {why} {problem}", f"  {packing.summary}"]
    for other in registry.BACKENDS.values():
        if other is not chosen:
            reasons = _objections(other, problem, forced=False) or [f"it could run this, but backend={requested!r}"]
            lines += [f"not {other.name}: {reason}" for reason in reasons]
    return "\n".join(lines)
