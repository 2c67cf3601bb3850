"""Run every back end that the GPU supports against the reference."""

import argparse
import itertools
from collections.abc import Iterator

import torch

from fp8moe.backends import registry
from fp8moe.backends.base import Backend
from fp8moe.cli import report, values
from fp8moe.formats.table import BLOCKS, DEFAULT_BLOCK
from fp8moe.formats.variants import VARIANTS
from fp8moe.prepare import probes, self_check
from fp8moe.spec.problem import Options, Problem

_WEIGHTS = {name: (name, DEFAULT_BLOCK) for name in VARIANTS} | {"fp8_block 32x32": ("fp8_block", BLOCKS[-1])}
_ACTIVATIONS = {
    "16-bit": Options(weight_only=True),
    "8-bit": Options(weight_only=False),
    "4-bit": Options(fp4_activations=True),
}
_LAYERS = {"experts": probes.layer_probe, "linear": probes.dense_probe}
_WIDTHS = {"Back end": 8, "Weights": 15, "Activations": 11, "Layer": 7, "Error": 6, "Limit": 5, "Result": 11}
_PASSED, _FAILED, _UNAVAILABLE = "ok", "FAILED", "unavailable"


add_arguments = values.add_index_option


def run(arguments: argparse.Namespace) -> int:
    where = values.chosen_device(arguments.gpu)
    report.print_machine(where)
    report.print_header(_WIDTHS)
    results: list[str] = []
    notes: list[str] = []
    # All are made first, since a kernel's fault would stop any later use of the GPU.
    checked = (backend for backend in registry.BACKENDS.values() if backend is not registry.REFERENCE)
    cases_of = {backend: [*_cases(backend, where)] for backend in checked}
    plainest = probes.random_problem(probes.layer_probe("fp8_block", Options(), where))
    for backend, cases in cases_of.items():
        if not cases:
            notes += [f"not {backend.name}: {reason}" for reason in backend.refusals(plainest, forced=True)]
        for weights, activations, layer, probe, problem in cases:
            limit = self_check.error_limit(backend, problem)
            error, result, cause = _check(backend, probe, problem, limit)
            report.print_row(_WIDTHS, [backend.name, weights, activations, layer, error, str(limit), result])
            results.append(result)
            notes += [f"{backend.name} on {weights} {layer}: {type(cause).__name__}: {cause}"] if cause else []
    report.print_notes(notes)
    print(f"\n{results.count(_PASSED)} passed, {results.count(_FAILED)} failed")
    return 0 if _PASSED in results and _FAILED not in results else 1


def _cases(backend: Backend, where: torch.device) -> Iterator[tuple[str, str, str, probes.Probe, Problem]]:
    for (layer, make_probe), (weights, (variant, block)) in itertools.product(_LAYERS.items(), _WEIGHTS.items()):
        layouts = []
        for activations, options in _ACTIVATIONS.items():
            probe = make_probe(variant, options, where, block)
            problem = probes.random_problem(probe)
            if backend.refusals(problem, forced=True):
                continue
            # Options only allow narrower activations. Where nothing uses them, the kernels are those of the last case.
            if (layout := backend.plan(problem).layout) not in layouts:
                layouts.append(layout)
                yield weights, activations, layer, probe, problem


def _check(backend: Backend, probe: probes.Probe, problem: Problem, limit: float) -> tuple[str, str, Exception | None]:
    """Kernels that cannot be compiled are no failure, as preparing passes over them."""
    try:
        backend.load_kernels(problem)
    except Exception as cause:
        return "", _UNAVAILABLE, cause
    try:
        error = self_check.worst_error(backend, probe)
    except Exception as cause:
        return "", _FAILED, cause
    return f"{error:.4f}", _PASSED if error <= limit else _FAILED, None
