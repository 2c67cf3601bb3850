"""Time `route` under the rules of several models, in microseconds a call.

Calls run back to back in a CUDA graph. `--apart` puts a small torch kernel before each, so that none follows another
`route`, and subtracts that kernel's own time. `host` is the CPU's part of an eager call.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import fp8moe
import records
from fp8moe.benchmark.timing import time_graph
from fp8moe.cli.values import positive
from host import host_microseconds

DEVICE = torch.device("cuda")
CALLS = 100  # in a graph, which spreads the cost of launching it


class Rule(NamedTuple):
    experts: int
    top_k: int
    has_bias: bool
    options: dict[str, Any]


RULES = {
    "mixtral": Rule(8, 2, False, {}),
    "qwen3": Rule(128, 8, False, {}),
    "deepseek-v2": Rule(160, 6, False, {"renormalize": False, "groups": 8, "top_groups": 3, "scale": 16.0}),
    "qwen3.5": Rule(256, 8, False, {}),
    "deepseek-v3": Rule(
        256, 8, True, {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "group_score": "top2_sum", "scale": 2.5}
    ),
    "deepseek-v4": Rule(256, 6, True, {"scoring": "sqrt_softplus", "scale": 1.5}),
    "large-k": Rule(256, 22, True, {"scoring": "sigmoid"}),
    "384-experts": Rule(384, 8, True, {"scoring": "sigmoid"}),
    "qwen3-next": Rule(512, 10, False, {}),
    "large-both": Rule(512, 22, True, {"scoring": "sigmoid"}),
    "largest": Rule(2048, 32, True, {"scoring": "sigmoid"}),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tokens = [1, 16, 64, 1024, 8192]
    parser.add_argument("--tokens", nargs="+", type=positive, default=tokens, help="default: %(default)s")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES), help="default: all")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--apart", action="store_true", help="put a torch kernel before each call")
    records.add_option(parser)
    return parser.parse_args()


def random_call(rule: Rule, tokens: int, dtype: torch.dtype) -> Callable[[], object]:
    logits = torch.randn(tokens, rule.experts, dtype=dtype, device=DEVICE)
    bias = torch.randn(rule.experts, device=DEVICE) / 10 if rule.has_bias else None
    return partial(fp8moe.route, logits, rule.top_k, bias=bias, **rule.options)


def graph_microseconds(*steps: Callable[[], object]) -> float:
    def calls() -> None:
        for step in steps * CALLS:
            step()

    return time_graph(calls)[0] / CALLS


def main() -> None:
    args = parse_arguments()
    record: records.Record = records.start() | {"dtype": args.dtype, "apart": args.apart, "points": []}
    small_kernel = torch.zeros(1, device=DEVICE).neg_
    small_us = graph_microseconds(small_kernel)
    print(f"{record['gpu']}: {args.dtype} logits; a one-element torch kernel takes {small_us:.2f} us")
    print(f"{'rule':<12}{'E':>6}{'k':>4}" + "".join(f"{f'T={tokens}':>9}" for tokens in args.tokens) + f"{'host':>9}")
    for name in args.rules:
        rule = RULES[name]
        calls = [random_call(rule, tokens, getattr(torch, args.dtype)) for tokens in args.tokens]
        times = [
            graph_microseconds(small_kernel, call) - small_us if args.apart else graph_microseconds(call)
            for call in calls
        ]
        host_us = host_microseconds(calls[0])
        cells = "".join(f"{microseconds:>9.2f}" for microseconds in (*times, host_us))
        print(f"{name:<12}{rule.experts:>6}{rule.top_k:>4}{cells}", flush=True)
        point = {"rule": name, "experts": rule.experts, "top_k": rule.top_k, "host_us": host_us}
        record["points"].append(point | {"us": dict(zip(args.tokens, times, strict=True))})
        records.write(args.json, record)


if __name__ == "__main__":
    main()
