"""Time the CPU's part of an eager `fused_moe` call. `torch.add` is timed beside it, since hosts differ twofold."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import fp8moe
import records
from fp8moe.benchmark.shapes import Shape
from fp8moe.benchmark.workload import random_batch, random_weights

DEVICE = torch.device("cuda")
SHAPE = Shape(16, 4, 512, 256)
CALLS = 100  # few enough that the launch queue never fills
SAMPLES = 21


def host_microseconds(function: Callable[..., object], *arguments: object) -> float:
    samples = []
    for _ in range(SAMPLES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            function(*arguments)
        samples.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", default=["auto"], help="default: auto")
    records.add_option(parser)
    args = parser.parse_args()
    record: records.Record = records.start() | {"points": []}
    weights = random_weights(SHAPE, "fp8_block", DEVICE)
    for backend in args.backend:
        experts = fp8moe.prepare_experts(weights.w13, weights.w2, backend=backend)
        for tokens in (1, 16, 256):
            batch = random_batch(SHAPE, tokens, DEVICE)
            us = host_microseconds(fp8moe.fused_moe, batch.x, experts, batch.topk_weights, batch.topk_ids)
            add_us = host_microseconds(torch.add, batch.x, batch.x)
            print(f"{experts.backend}, {tokens:>3} tokens: {us:.1f} us a call; torch.add {add_us:.1f} us")
            record["points"].append({"backend": experts.backend, "tokens": tokens, "us": us, "add_us": add_us})
            records.write(args.json, record)


if __name__ == "__main__":
    main()
