"""Time a step of decoding and of prefill in vLLM, with `--quantization fp8moe` and without.

The model is Qwen3-30B-A3B with dummy weights. Both engines stay up, and take turns; together they need 1.5 GB of GPU
memory a layer. A step's time is taken by the wall clock, and then again as the time for which the GPU is busy, which
leaves out its waits for the host.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import records
from fp8moe.checkpoint.conventions import CONVENTIONS
from fp8moe.checkpoint.families import WRITTEN_FORMATS
from fp8moe.cli.values import positive
from fp8moe.integrations.vllm import NAME, register
from workers import Worker, WorkerError

REAL_LAYERS, REAL_VOCABULARY = 48, 151936
KV_BYTES_A_TOKEN = 2048  # in one layer
DECODE_PROMPT, DECODE_STEPS = 32, 64
PREFILL_PROMPT, PREFILL_STEPS = 512, 4
LONGEST_SEQUENCE = 2 * PREFILL_PROMPT
QUANTIZATIONS = {"vllm": None, "fp8moe": NAME}

Clock = Callable[[Callable[[], object]], float]  # milliseconds for the work


class Point(NamedTuple):
    phase: str
    tokens: int  # in one step of the engine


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


def start_engine(folder: str, quantization: str | None, arguments: argparse.Namespace) -> Any:
    from vllm import LLM
    from vllm.model_executor.model_loader import dummy_loader, register_model_loader

    class SmallScales(dummy_loader.DummyModelLoader):  # type: ignore[misc]
        """Both engines get the same weights, so small that a token's own embedding decides its route."""

        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            for name, parameter in model.named_parameters():
                if "weight_scale" in name:
                    vars(parameter)["dummy_weight_value"] = 2**-20 if parameter.is_floating_point() else 127 - 20
            super().load_weights(model, model_config)

    register_model_loader("dummy")(SmallScales)
    register()
    decoded_tokens = max(arguments.decode) * (DECODE_PROMPT + DECODE_STEPS)
    cached_tokens = 2 * max(LONGEST_SEQUENCE, decoded_tokens, *arguments.prefill)
    return LLM(
        folder,
        quantization=quantization,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        attention_backend=arguments.attention_backend,
        max_model_len=LONGEST_SEQUENCE,
        max_num_seqs=max(*arguments.decode, max(arguments.prefill) // PREFILL_PROMPT),
        max_num_batched_tokens=max(*arguments.prefill, max(arguments.decode) * DECODE_PROMPT),
        kv_cache_memory_bytes=arguments.layers * cached_tokens * KV_BYTES_A_TOKEN,
        gpu_memory_utilization=0.1,
        compilation_config={"cudagraph_capture_sizes": arguments.decode} | arguments.compilation_config,
    )


def wall_ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


def busy_ms(work: Callable[[], object]) -> float:
    """The time for which at least one kernel or copy is running."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    # The raw events, since profile.events() takes far longer than the work to build its tree.
    events = profile.profiler.kineto_results.events()
    on_gpu = [e for e in events if e.device_type() == DeviceType.CUDA and not e.is_user_annotation()]
    if not on_gpu:
        raise RuntimeError("torch's profiler saw no kernels")
    return union_length((event.start_ns(), event.start_ns() + event.duration_ns()) for event in on_gpu) / 1e6


def union_length(intervals: Iterable[tuple[int, int]]) -> int:
    """Kernels overlap, on other streams or by launching early, so their times cannot be summed."""
    length = covered_to = 0
    for start, end in sorted(intervals):
        length += max(0, end - max(start, covered_to))
        covered_to = max(covered_to, end)
    return length


class Engine:
    def __init__(self, folder: str, quantization: str | None, arguments: argparse.Namespace) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the profiler sees only this process
        self._llm = start_engine(folder, quantization, arguments)
        torch.manual_seed(0)

    def experts(self) -> str:
        return str(self._llm.apply_model(experts_in)[0])

    def step_ms(self, point: Point, clock: Clock) -> float:
        if point.phase == "decode":
            prefill, whole = (clock(self._generation(point.tokens, DECODE_PROMPT, 1 + n)) for n in (0, DECODE_STEPS))
            return (whole - prefill) / DECODE_STEPS
        prompts = point.tokens // PREFILL_PROMPT
        return statistics.fmean(clock(self._generation(prompts, PREFILL_PROMPT, 1)) for _ in range(PREFILL_STEPS))

    def _generation(self, prompts: int, length: int, new_tokens: int) -> Callable[[], object]:
        from vllm import SamplingParams

        ids = torch.randint(self._llm.model_config.get_vocab_size(), (prompts, length))
        requests = [{"prompt_token_ids": row} for row in ids.tolist()]
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        return functools.partial(self._llm.generate, requests, sampling, use_tqdm=False)


def experts_in(model: torch.nn.Module) -> str:
    kernels = (getattr(getattr(module, "quant_method", None), "moe_kernel", None) for module in model.modules())
    return type(next(filter(None, kernels)).fused_experts).__name__


def compare(engines: dict[str, Worker], points: list[Point], record: records.Record, args: argparse.Namespace) -> None:
    def take_turns(point: Point, clock: Clock) -> dict[str, float]:
        return {name: engine.call("step_ms", point, clock) for name, engine in engines.items()}

    def show(point: Point, clock: str, ms: dict[str, float]) -> None:
        cells = f"{ms['vllm']:8.2f}{ms['fp8moe']:8.2f}{ms['vllm'] / ms['fp8moe']:7.2f}x"
        print(f"{clock:<12}{point.phase:<9}{point.tokens:>6}{cells}", flush=True)

    record |= {"experts": {name: engine.call("experts") for name, engine in engines.items()}, "points": []}
    print(f"Milliseconds a step on {record['gpu']}. Without the flag, vLLM chose {record['experts']['vllm']}.")
    print(f"{'tokens':>27}{'vLLM':>8}{'fp8moe':>8}")
    for point in points:
        rounds = [take_turns(point, wall_ms) for _ in range(1 + args.rounds)][1:]  # the first compiles
        medians = {name: statistics.median(ms[name] for ms in rounds) for name in engines}
        ratios = [ms["vllm"] / ms["fp8moe"] for ms in rounds]
        record["points"].append(point._asdict() | {"wall_ms": medians, "wall_ratios": ratios})
        records.write(args.json, record)
        show(point, "wall clock", medians)
    # Last, since a profiler that has once run slows every later launch.
    for point, found in zip(points, record["points"], strict=True):
        found["busy_ms"] = take_turns(point, busy_ms)
        records.write(args.json, record)
        show(point, "GPU busy", found["busy_ms"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--layers", type=positive, default=REAL_LAYERS, help="default: all; with fewer, the host limits decoding")
    add("--format", choices=WRITTEN_FORMATS, default="fp8_block")
    add("--decode", type=positive, nargs="+", default=[1, 4, 16, 64, 256], help="sequences at once")
    add("--prefill", type=positive, nargs="+", default=[2048, 8192], help=f"in prompts of {PREFILL_PROMPT}")
    add("--rounds", type=positive, default=5)
    add("--attention-backend", help="as in vllm serve")
    add("--compilation-config", type=json.loads, default={}, help="as in vllm serve")
    records.add_option(parser)
    args = parser.parse_args()
    if any(tokens % PREFILL_PROMPT for tokens in args.prefill):
        parser.error(f"--prefill: expected multiples of {PREFILL_PROMPT}, got {args.prefill}")
    return args


def main() -> None:
    args = parse_arguments()
    settings = ("layers", "format", "attention_backend", "compilation_config")
    record = records.start("vllm") | {name: getattr(args, name) for name in settings}
    points = [Point(phase, tokens) for phase in ("decode", "prefill") for tokens in getattr(args, phase)]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        Path(folder, "config.json").write_text(json.dumps(model_config(args.layers, args.format)))
        engines = {
            name: cleanup.enter_context(contextlib.closing(Worker(functools.partial(Engine, folder, method, args))))
            for name, method in QUANTIZATIONS.items()
        }
        try:
            compare(engines, points, record, args)
        except WorkerError as error:
            raise SystemExit(f"An engine failed: {error}") from None


if __name__ == "__main__":
    main()
