"""Tries a back end before it gets real weights, once for each device and kind of problem."""

from concurrent.futures import ThreadPoolExecutor

from fp8moe.backends.base import Backend
from fp8moe.prepare import probe_errors, probes
from fp8moe.runtime import device
from fp8moe.spec.problem import Problem

# The GPUs on which the tests have run. On these, kernels only have to load.
PROVEN_ARCHS = (90,)

_failures: dict[tuple[str, probes.Probe], str | None] = {}


def known_failures(backend: Backend, problem: Problem) -> list[str]:
    failure = _failures.get((backend.name, probes.probe_like(problem)))
    return [failure] if failure else []


def examine(backend: Backend, problem: Problem) -> str | None:
    """Why the back end must not be used, if there is a reason."""
    key = backend.name, probes.probe_like(problem)
    if key not in _failures:
        # Another thread is free of the caller's torch modes, such as fake tensors.
        with ThreadPoolExecutor(1) as executor:
            _failures[key] = executor.submit(_find_failure, backend, problem).result()
    return _failures[key]


def _find_failure(backend: Backend, problem: Problem) -> str | None:
    gpu = device.describe(problem.device)
    if gpu is None or backend.name == "reference":
        return None
    try:
        backend.load_kernels(problem)
        if gpu.arch in PROVEN_ARCHS:
            return None
        error = probe_errors.worst_error(backend, probes.probe_like(problem))
    except Exception as failure:  # a compiler can raise anything
        if "out of memory" in str(failure):  # that says nothing of the kernels, so it must not be remembered
            raise
        return f"its kernels do not work on {gpu}: {type(failure).__name__}: {failure}"
    limit = probe_errors.error_limit(backend, problem.options)
    if error <= limit:
        return None
    return (
        f"on {gpu} it differs from the reference by {error:.2g} on a small problem, over the limit of {limit}; "
        "please report this, with the output of `fp8moe selftest`"
    )
