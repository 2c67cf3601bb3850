"""Time a step of decoding and of prefill in vLLM or SGLang, with fp8moe's flag and without.

The model is Qwen3-30B-A3B with dummy weights. Both engines stay up, and take turns; together they need 1.5 GB of GPU
memory a layer. A step's time is taken by the wall clock, and then again as the time for which the GPU is busy, which
leaves out its waits for the host.
"""

import argparse
import contextlib
import functools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import records
from fp8moe.checkpoint.conventions import CONVENTIONS
from fp8moe.checkpoint.families import WRITTEN_FORMATS
from fp8moe.cli.values import positive
from serving_sglang import Sglang
from serving_vllm import Vllm
from steps import PREFILL_PROMPT, Point
from workers import Worker, WorkerError

REAL_LAYERS, REAL_VOCABULARY = 48, 151936
ENGINES = {"vllm": Vllm, "sglang": Sglang}
PHASES = ("decode", "prefill")


def model_config(layers: int, format: str) -> dict[str, Any]:
    """The vocabulary shrinks with the depth, so that the output head keeps its share of a step."""
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(layers)]
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "vocab_size": REAL_VOCABULARY * layers // REAL_LAYERS // 128 * 128,
        **{"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
        "quantization_config": CONVENTIONS[format].config(["lm_head", *routers]),
    }


def compare(engines: dict[str, Worker], points: list[Point], record: records.Record, args: argparse.Namespace) -> None:
    def take_turns(point: Point, is_busy_time: bool) -> dict[str, float]:
        return {name: engine.call("step_ms", point, is_busy_time) for name, engine in engines.items()}

    def ratio(ms: dict[str, float]) -> float:
        return ms[args.engine] / ms["fp8moe"]

    def show(point: Point, clock: str, ms: dict[str, float]) -> None:
        cells = f"{ms[args.engine]:8.2f}{ms['fp8moe']:8.2f}{ratio(ms):7.2f}x"
        print(f"{clock:<12}{point.phase:<9}{point.tokens:>6}{cells}", flush=True)

    record |= {"experts": {name: engine.call("experts") for name, engine in engines.items()}, "points": []}
    without, with_flag = record["experts"].values()
    print(f"Milliseconds a step on {record['gpu']}. The experts run on {without}, and with the flag on {with_flag}.")
    print(f"{'tokens':>27}{args.engine:>8}{'fp8moe':>8}")
    for point in points:
        rounds = [take_turns(point, False) for _ in range(1 + args.rounds)][1:]  # the first compiles
        medians = {name: statistics.median(ms[name] for ms in rounds) for name in engines}
        record["points"].append(point._asdict() | {"wall_ms": medians, "wall_ratios": [*map(ratio, rounds)]})
        records.write(args.json, record)
        show(point, "wall clock", medians)
    # Last, since a profiler that has once run slows every later launch.
    for point, found in zip(points, record["points"], strict=True):
        found["busy_ms"] = take_turns(point, True)
        records.write(args.json, record)
        show(point, "GPU busy", found["busy_ms"])
    for phase in PHASES:
        mean = statistics.geometric_mean(ratio(each["busy_ms"]) for each in record["points"] if each["phase"] == phase)
        print(f"{'GPU busy':<12}{phase:<9}{'geometric mean':>22}{mean:7.2f}x")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--engine", choices=ENGINES, default="vllm")
    add("--layers", type=positive, default=REAL_LAYERS, help="default: all; with fewer, the host limits decoding")
    add("--format", choices=WRITTEN_FORMATS, default="fp8_block")
    add("--decode", type=positive, nargs="+", default=[1, 4, 16, 64, 256], help="sequences at once")
    add("--prefill", type=positive, nargs="+", default=[2048, 8192], help=f"in prompts of {PREFILL_PROMPT}")
    add("--rounds", type=positive, default=5)
    add("--attention-backend", help="as the engine's flag takes it")
    add("--compilation-config", type=json.loads, default={}, help="as in vllm serve")
    add("--engine-arguments", type=json.loads, default={}, metavar="JSON", help="more for vllm.LLM or sglang.Engine")
    records.add_option(parser)
    args = parser.parse_args()
    if any(tokens % PREFILL_PROMPT for tokens in args.prefill):
        parser.error(f"--prefill: expected multiples of {PREFILL_PROMPT}, got {args.prefill}")
    return args


def main() -> None:
    args = parse_arguments()
    settings = ("layers", "format", "attention_backend", "compilation_config", "engine_arguments")
    record = records.start(args.engine) | {name: getattr(args, name) for name in settings}
    points = [Point(phase, tokens) for phase in PHASES for tokens in getattr(args, phase)]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        Path(folder, "config.json").write_text(json.dumps(model_config(args.layers, args.format)))
        makers = {
            name: functools.partial(ENGINES[args.engine], folder, name == "fp8moe", args)
            for name in (args.engine, "fp8moe")
        }
        engines = {name: cleanup.enter_context(contextlib.closing(Worker(make))) for name, make in makers.items()}
        try:
            compare(engines, points, record, args)
        except WorkerError as error:
            raise SystemExit(f"An engine failed: {error}") from None


if __name__ == "__main__":
    main()
