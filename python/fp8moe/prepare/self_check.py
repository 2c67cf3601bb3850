"""Checks a back end against the reference before it gets real weights, once for each device and kind of problem."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fp8moe.backends.base import Backend
from fp8moe.backends.registry import REFERENCE
from fp8moe.prepare import probes
from fp8moe.prepare.probes import EXPERTS, Probe, Random, random_problem
from fp8moe.runtime import device, ops
from fp8moe.spec.descriptor import Descriptor
from fp8moe.spec.problem import Options, Problem

# The GPUs on which the tests have run. On these, kernels only have to load.
PROVEN_ARCHS = (90,)
_MEAN_ROWS = (3, 20, 48, 150)  # of an expert: between them they reach each back end's every tile
_CROWD = 20_000  # rows: enough for each of a large GPU's persistent programs to take several tiles of any size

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
    if gpu is None or backend is REFERENCE:
        return None
    try:
        backend.load_kernels(problem)
        if gpu.arch in PROVEN_ARCHS:
            return None
        error = worst_error(backend, probes.probe_like(problem))
    except Exception as failure:  # a compiler can raise anything
        if "out of memory" in str(failure):  # that says nothing of the kernels, so it must not be remembered
            raise
        return f"its kernels do not work on {gpu}: {type(failure).__name__}: {failure}"
    limit = error_limit(backend, problem)
    if error <= limit:
        return None
    return (
        f"on {gpu} it differs from the reference by {error:.2g} on a small problem, over the limit of {limit}; "
        "please report this, with the output of `fp8moe selftest`"
    )


def error_limit(backend: Backend, problem: Problem) -> float:
    """Well above what rounding the activations costs. Reading a wrong scale or row costs about 1."""
    if problem.options.fp4_activations:
        return 0.45
    return 0.15 if backend.rounds_activations(problem) else 0.02


@torch.inference_mode()
def worst_error(backend: Backend, probe: Probe) -> float:
    """The largest relative error of any result row, against the reference on the CPU. It may be NaN."""
    exact = _results(REFERENCE, probe._replace(options=Options(probe.options.activation), device=torch.device("cpu")))
    errors = [
        ((got.cpu().float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max()
        for got, expected in zip(_results(backend, probe), exact, strict=True)
    ]
    return torch.stack(errors).max().item()


def _results(backend: Backend, probe: Probe) -> Iterator[Tensor]:
    """Each is [copies, ...]: a GPU gets many copies of the same rows, and the CPU only one."""
    # A seed of their own: a token that equals a row of weights gives one huge value, whose rounding is the whole error.
    problem, random = random_problem(probe), Random(probe.device, seed=1)
    packing = backend.plan(problem)
    packed, descriptor = packing.layout.allocate(probe.device), packing.layout.descriptor
    packing.write(packed)
    calls = (_masked_layer, _routed_layer) if descriptor.intermediate_size else (_gemm, _crowded_gemm)
    for rows in _MEAN_ROWS:
        x = random.normal(EXPERTS, rows, descriptor.input_width).to(probe.device, torch.bfloat16)
        yield from (call(x, packed, descriptor) for call in calls)
    if probe.is_dense:
        yield from _dense_results(random, packed, descriptor)


def _dense_results(random: Random, packed: list[Tensor], descriptor: Descriptor) -> Iterator[Tensor]:
    """`linear` on the last expert. Small calls have kernels of their own, and a crowd goes through the grouped ones."""
    where, width = packed[0].device, descriptor.output_width
    operand = [tensor[-1:].clone() for tensor in packed], dataclasses.replace(descriptor, experts=1).encode()
    bias = (0.5 * random.normal(width)).to(where, torch.bfloat16)  # losing it shows, and it hides little else
    crowd = _CROWD // _MEAN_ROWS[-1] if where.type == "cuda" else 1
    for copies, rows in (*((1, rows) for rows in _MEAN_ROWS), (crowd, _MEAN_ROWS[-1])):
        x = random.normal(rows, descriptor.input_width).to(where, torch.bfloat16).repeat(copies, 1)
        out = x.new_zeros(len(x), width)
        ops.linear(x, None, *operand, bias, out, None)
        yield out.view(copies, rows, width)


def _copies(x: Tensor) -> int:
    return _CROWD // (EXPERTS * x.shape[1]) if x.is_cuda else 1


def _full_counts(x: Tensor) -> Tensor:
    return torch.full((EXPERTS,), x.shape[1], dtype=torch.int32, device=x.device)


def _gemm(x: Tensor, packed: list[Tensor], descriptor: Descriptor) -> Tensor:
    out = x.new_zeros(1, *x.shape[:2], descriptor.output_width)
    ops.grouped_gemm(x.flatten(0, 1), None, packed, descriptor.encode(), _full_counts(x), out.flatten(0, 2), None)
    return out


def _crowded_gemm(x: Tensor, packed: list[Tensor], descriptor: Descriptor) -> Tensor:
    out = _gemm(x.repeat(1, _copies(x), 1), packed, descriptor)
    return out.view(EXPERTS, -1, x.shape[1], descriptor.output_width).transpose(0, 1)


def _masked_layer(x: Tensor, packed: list[Tensor], descriptor: Descriptor) -> Tensor:
    out = torch.zeros_like(x)
    ops.masked_moe(x, None, packed, descriptor.encode(), _full_counts(x), out, None)
    return out[None]


def _routed_layer(x: Tensor, packed: list[Tensor], descriptor: Descriptor) -> Tensor:
    """The copies pass for the tokens of further experts, so the tile is still the one for x's rows."""
    copies, tokens = _copies(x), EXPERTS * x.shape[1] // 2  # with two slots each
    expert_map = torch.arange(copies * EXPERTS, dtype=torch.int32, device=x.device) % EXPERTS
    slots = torch.arange(2 * tokens, dtype=torch.int32, device=x.device).view(tokens, 2)
    ids, weights = (slots % EXPERTS).repeat(copies, 1), (0.5 + slots % 5 / 4).float().repeat(copies, 1)
    x = x.flatten(0, 1)[:tokens].repeat(copies, 1)
    out = torch.zeros_like(x)
    ops.fused_moe(x, None, packed, descriptor.encode(), weights, ids, expert_map, 1.0, False, out, None)
    return out.view(copies, tokens, -1)
