"""Tokens a second of transformers' `generate`, on `load_model` and on transformers' own bf16 and FP8 paths.

Each path runs eagerly, and as CUDA graphs with a static cache and torch.compile. The default model is Qwen3-30B-A3B
with random weights, which needs 1.3 GB of disk and 2.6 GB of GPU memory a layer, since all paths stay up and take
turns. transformers' FP8 needs the package `kernels` and a download. A path that fails is reported, and the others go
on.
"""

import argparse
import contextlib
import functools
import importlib.util
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import fp8moe
import records
from fp8moe.cli.values import positive
from fp8moe.formats.table import FORMATS
from serving import REAL_LAYERS, model_config
from workers import Worker, WorkerError

DEVICE = "cuda"
PATHS = ("fp8moe", "bf16", "fp8")
MODES = ("eager", "graphs")
UNTIMED_TOKENS = 4  # the prompt's pass, and the steps that record a graph for each new cache


class Clock:
    """A streamer. It is given the prompt, and then each step's tokens once they are on the CPU."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Generator:
    """Making one compiles it, so that the paths do that at the same time."""

    def __init__(self, path: str, source: str, args: argparse.Namespace) -> None:
        self._model, self._args = load(path, source, args.format), args
        vocabulary, seeded = self._model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
        self._prompt = torch.randint(vocabulary, (args.batch, args.prompt), generator=seeded).to(DEVICE)
        for mode in args.modes:
            self.tokens_per_s(mode)

    def tokens_per_s(self, mode: str) -> float:
        clock, steps = Clock(), self._args.tokens
        self._model.generate(
            self._prompt,
            attention_mask=torch.ones_like(self._prompt),
            max_new_tokens=UNTIMED_TOKENS + steps,
            eos_token_id=None,
            do_sample=False,
            cache_implementation="static" if mode == "graphs" else "dynamic",
            streamer=clock,
        )
        return float(self._args.batch * steps / (clock.times[UNTIMED_TOKENS + steps] - clock.times[UNTIMED_TOKENS]))

    def facts(self) -> dict[str, int]:
        """With a break or a skip, part of a step is in no CUDA graph."""
        from torch._dynamo.utils import counters

        return {
            "weight_bytes": self._model.get_memory_footprint(),
            "graph_breaks": sum(counters["graph_break"].values()),
            "graph_skips": counters["inductor"]["cudagraph_skips"],
        }


def load(path: str, source: str, format: str) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    options: dict[str, Any] = {"device_map": DEVICE, "dtype": torch.bfloat16}
    if path == "fp8moe":
        return fp8moe.load_model(source, quantize=format, **options)
    if path == "fp8":
        options["quantization_config"] = transformers.FineGrainedFP8Config()
    return transformers.AutoModelForCausalLM.from_pretrained(source, **options)


def why_not(path: str) -> str | None:
    if path == "fp8" and importlib.util.find_spec("kernels") is None:
        return "transformers needs the package kernels"
    if path == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        return "transformers would run it in bf16 on this GPU"
    return None


def save_random_model(folder: str, layers: int) -> str:
    import transformers

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    settings = model_config(layers, "fp8_block")
    del settings["quantization_config"]
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model_class: Any = transformers.Qwen3MoeForCausalLM
        model = model_class._from_config(transformers.Qwen3MoeConfig.from_dict(settings))
    model.save_pretrained(folder)
    return folder


def compare(workers: dict[str, Worker], args: argparse.Namespace) -> list[dict[str, Any]]:
    points: dict[str, dict[str, Any]] = {path: {"path": path} for path in workers}

    def call(path: str, *arguments: str) -> Any:
        try:
            return None if "failure" in points[path] else workers[path].call(*arguments)
        except WorkerError as error:
            points[path]["failure"] = str(error)

    for path in workers:  # all must be idle before any is timed
        points[path] |= call(path, "facts") or {}
    for mode in args.modes:
        rounds = [{path: call(path, "tokens_per_s", mode) for path in workers} for _ in range(args.rounds)]
        for path, point in points.items():
            if "failure" not in point:
                point[f"{mode}_tokens_per_s"] = statistics.median(rates[path] for rates in rounds)
    return [*points.values()]


def show(points: list[dict[str, Any]], modes: list[str]) -> None:
    print(f"| Path | Weights, GB | {' | '.join(modes)} |\n|---|--:|{'--:|' * len(modes)}")
    for point in points:
        if "failure" not in point:
            rates = " | ".join(f"{point[f'{mode}_tokens_per_s']:.1f}" for mode in modes)
            print(f"| {point['path']} | {point['weight_bytes'] / 1e9:.1f} | {rates} |")
    for point in points:
        if "failure" in point:
            print(f"{point['path']} did not run: {point['failure']}")
        elif point["graph_breaks"] or point["graph_skips"]:
            print(f"{point['path']} ran partly outside CUDA graphs; TORCH_LOGS=graph_breaks,perf_hints says where")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", help="a 16-bit checkpoint, in place of the random one")
    model.add_argument("--layers", type=positive, default=12, help=f"of its {REAL_LAYERS}; default: %(default)s")
    add("--format", choices=FORMATS, default="fp8_block", help="of fp8moe's path")
    add("--paths", choices=PATHS, nargs="+", default=list(PATHS))
    add("--modes", choices=MODES, nargs="+", default=list(MODES))
    add("--batch", type=positive, default=1, help="sequences at once")
    add("--prompt", type=positive, default=128, help="tokens in each prompt")
    add("--tokens", type=positive, default=128, help="timed steps of decoding")
    add("--rounds", type=positive, default=3)
    records.add_option(parser)
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    settings = ("model" if args.model else "layers", "format", "batch", "prompt", "tokens")
    record = records.start("transformers", "accelerate") | {name: getattr(args, name) for name in settings}
    absent = {path: reason for path in args.paths if (reason := why_not(path))}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        source = args.model or save_random_model(folder, args.layers)
        torch.cuda.empty_cache()
        makers = {path: functools.partial(Generator, path, source, args) for path in args.paths if path not in absent}
        workers = {path: cleanup.enter_context(contextlib.closing(Worker(make))) for path, make in makers.items()}
        points = compare(workers, args)
    record["points"] = points + [{"path": path, "failure": reason} for path, reason in absent.items()]
    records.write(args.json, record)
    print(f"Tokens a second on {record['gpu']}, decoding {args.batch} at once.\n")
    show(record["points"], args.modes)
    return int(any("failure" in point for point in points))


if __name__ == "__main__":
    sys.exit(main())
