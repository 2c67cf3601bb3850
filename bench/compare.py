"""Time whole MoE layers on fp8moe and on vLLM's back ends, side by side. It needs a GPU, and vLLM.

Every contender meets the same weights, tokens and routing, under a CUDA graph and with cold weights, and is checked
against float32. The kernels are first compiled in parallel processes, which then take turns with the GPU.

The JSON is written after each layer. A run of some suites keeps the file's other suites. A peer that fails or is wrong
is recorded with the reason. If fp8moe is, or no peer runs at some point, the exit status is 1.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import queue
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import records
import scores
import trials
from fp8moe.benchmark import roofline
from fp8moe.benchmark.measure import WRONG_ERROR
from fp8moe.cli.values import positive
from shapes import LAYERS, TOKENS, Layer, parse_layer
from suites import SUITES, Entrant, Suite
from workers import Worker, WorkerError

DEVICE = torch.device("cuda", 0)
DEFAULT_JSON = Path(__file__).resolve().parent.parent / "build" / "compare.json"
GPU_BYTES_A_JOB = 8 * 2**30
PATIENCE_S = 300  # for one contender's compiling
ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_USE_DEEP_GEMM_E8M0": "0",  # or DeepGEMM would run on requantized weights
    "HUMMING_MAX_PARALLEL_BUILD_WORKERS": "4",  # in each job
}
STARTED = time.monotonic()


class Case(NamedTuple):
    suite: Suite
    layer: Layer

    def __str__(self) -> str:
        return f"{self.suite.format} {self.layer.name}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, formats = parser.add_argument, [suite.format for suite in SUITES]
    add("--suites", nargs="+", choices=formats, default=formats, help="run in the order given; default: all")
    add("--layers", nargs="+", type=parse_layer, help=f"in place of each suite's own: {', '.join(LAYERS)}, or E,k,H,I")
    add("--tokens", nargs="+", type=positive, default=TOKENS, help="default: %(default)s")
    add("--jobs", type=positive, help="processes that compile; default: as many as the CPUs and the GPU's memory allow")
    records.add_option(parser, DEFAULT_JSON)
    return parser.parse_args()


def log(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


def suites_to_keep(path: Path, setup: records.Record, formats: Sequence[str]) -> dict[str, Any]:
    """The file's suites by format, unless they are from another setup. Each names its driver, which may differ."""
    if not path.exists():
        return {}
    try:
        old = json.loads(path.read_text())
        saved = {suite["format"]: suite for suite in old["suites"]}
    except (ValueError, KeyError, TypeError):
        raise SystemExit(f"{path} is not a file of this command's, and is not overwritten.") from None
    changed = [f"{key} {old.get(key)}" for key in setup if key != "driver" and old.get(key) != setup[key]]
    if changed and saved.keys() - formats:
        raise SystemExit(f"The other suites in {path} are from {', '.join(changed)}. Run them too, or change --json.")
    return {} if changed else saved


def default_jobs() -> int:
    free_bytes, _ = torch.cuda.mem_get_info(DEVICE)
    return max(1, min(len(os.sched_getaffinity(0)), free_bytes // GPU_BYTES_A_JOB))


def release(worker: Worker) -> None:
    with contextlib.suppress(WorkerError):  # its death frees the memory too
        if worker.is_alive:
            worker.call("release")


def warm_up(cases: Sequence[Case], workers: Sequence[Worker]) -> list[Worker]:
    """Returns the worker that has each case's kernels loaded. What fails here is tried again when it is timed."""
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def warm_case(case: Case) -> Worker:
        worker = idle.get()
        for entrant in case.suite.entrants:
            try:
                reason = worker.call("warm_up", case.suite.format, case.layer.shape, entrant)
            except WorkerError as error:
                reason = str(error)
            if reason:
                log(f"{case}: {entrant.name} did not warm up: {reason}")
        release(worker)
        log(f"{case}: compiled")
        idle.put(worker)
        return worker

    with ThreadPoolExecutor(len(workers)) as threads:
        return list(threads.map(warm_case, cases))


class SuiteRun:
    """Times a suite's layers, and gathers its part of the JSON in `found`."""

    def __init__(self, suite: Suite, tokens: list[int], ceilings: roofline.Ceilings, driver: str | None) -> None:
        self._suite, self._tokens, self._ceilings = suite, tokens, ceilings
        self.found: dict[str, Any] = {
            "format": suite.format,
            "driver": driver,
            "ceilings": dataclasses.asdict(ceilings),
            "layers": {layer.name: str(layer.shape) for layer in suite.layers},
            "tokens": tokens,
            "against": {ours.name: [peer.name for peer in peers] for ours, peers in suite.against.items()},
            "kernels": {},
            "failures": [],
            "points": [],
        }

    def time_layer(self, layer: Layer, workers: Sequence[Worker]) -> None:
        """In the first of `workers` that is alive."""
        points: list[dict[str, Any]] = [
            {"layer": layer.name, "tokens": tokens, "us": {}, "error": {}, "floor_us": {}, "cold": True}
            for tokens in self._tokens
        ]
        for entrant in self._suite.entrants:
            worker = next((each for each in workers if each.is_alive), workers[0])
            self._time_entrant(entrant, layer, worker, points)
            cells = (f"{point['us'].get(entrant.name, float('nan')):9.1f}" for point in points)
            print(f"  {entrant.name:<20}{''.join(cells)}", flush=True)
        release(worker)
        self.found["points"] += points

    def _time_entrant(self, entrant: Entrant, layer: Layer, worker: Worker, points: list[dict[str, Any]]) -> None:
        name, left = entrant.name, self._tokens.copy()

        def fail(tokens: list[int], reason: str) -> None:
            self.found["failures"].append({"contender": name, "layer": layer.name, "tokens": tokens, "reason": reason})

        try:
            loaded = worker.call("load", self._suite.format, layer.shape, entrant)
            if isinstance(loaded, str):
                return fail(left, loaded)
            self.found["kernels"][name] = sorted({*self.found["kernels"].get(name, ()), loaded.kernels})
            for point in points:
                us, work, error, cold = worker.call("measure", point["tokens"])
                left.remove(point["tokens"])
                point["error"][name] = error
                point["cold"] &= cold
                if not error <= WRONG_ERROR:
                    fail([point["tokens"]], "its result is wrong")
                    continue
                point["us"][name] = us
                if entrant in self._suite.against:
                    compute_us = self._ceilings.compute_us(work, loaded.fp8_activations)
                    point["floor_us"][name] = max(self._ceilings.memory_us(work), compute_us)
        except WorkerError as failure:
            fail(left, str(failure))


def print_summary(found: list[dict[str, Any]]) -> bool:
    """Returns whether each of ours has a time, and a peer's to compare it with, at every point."""
    matches = list(scores.matches(found))
    print(f"\n{'':<30}speed-up   worst  / floor   error  against")
    for match in matches:
        figures = f"{match.speed_up:8.2f}{min(match.speed_ups()):8.2f}{match.over_floor:9.2f}{match.largest_error:8.4f}"
        print(f"{match.format:<12}{match.kernels:<18}{figures}  {', '.join(match.peers)}")
    for gap in scores.gaps(found):
        print(gap)
    expected = sum(len(suite["against"]) * len(suite["points"]) for suite in found)
    return sum(len(match.points) for match in matches) == expected


def main() -> int:
    args = parse_arguments()
    setup = records.start("vllm") | {"humming-kernels": records.version("humming-kernels")}
    saved, tokens = suites_to_keep(args.json, setup, args.suites), sorted(set(args.tokens))
    layers = [*dict.fromkeys(args.layers or ())]
    by_format = {suite.format: suite._replace(layers=layers or suite.layers) for suite in SUITES}
    suites = [by_format[format] for format in dict.fromkeys(args.suites)]
    cases = [Case(suite, layer) for suite in suites for layer in suite.layers]
    os.environ.update(ENVIRONMENT | os.environ)
    with contextlib.ExitStack() as cleanup:
        start = functools.partial(trials.start, DEVICE, tokens)
        jobs = min(args.jobs or default_jobs(), len(cases))
        workers = [cleanup.enter_context(contextlib.closing(Worker(start, PATIENCE_S))) for _ in range(jobs)]
        try:
            workers[0].call("release")
        except WorkerError as error:
            raise SystemExit(f"vLLM did not start: {error}") from None
        log(f"compiling for {len(cases)} layers in {jobs} processes")
        owners = warm_up(cases, workers)
        ceilings = roofline.measure_ceilings(DEVICE)
        torch.cuda.empty_cache()
        log(f"{setup['gpu']}: {ceilings}. Microseconds a call at {tokens} tokens:")
        runs = {suite.format: SuiteRun(suite, tokens, ceilings, setup["driver"]) for suite in suites}
        for case, owner in zip(cases, owners, strict=True):
            log(str(case))
            runs[case.suite.format].time_layer(case.layer, [owner, *workers])
            saved[case.suite.format] = runs[case.suite.format].found
            records.write(
                args.json, setup | {"suites": [saved[each.format] for each in SUITES if each.format in saved]}
            )
    log(f"wrote {args.json}")
    return 0 if print_summary([run.found for run in runs.values()]) else 1


if __name__ == "__main__":
    sys.exit(main())
