"""Time the quantizers, as a share of the rate at which this GPU copies.

Bytes are those read and written. Where a dynamic scale covers a whole matrix, the input counts twice.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import fp8moe
import records
from fp8moe.benchmark.roofline import copy_rate
from fp8moe.benchmark.timing import time_graph
from fp8moe.cli.values import positive
from fp8moe.formats.table import FORMATS

DEVICE = torch.device("cuda")
CALLS = 8  # in a graph, which spreads the cost of launching it
READ_TWICE = ("fp8_tensor", "nvfp4")
COLUMNS = ("quantize", "swizzled", "dequantize")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", nargs="+", type=positive, default=[16384, 7168], help="default: %(default)s")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="default: all")
    records.add_option(parser)
    return parser.parse_args()


def stored_bytes(q: fp8moe.QTensor) -> int:
    return sum(tensor.nbytes for tensor in q.tensors())


def measure(call: Callable[[], object], moved_bytes: int) -> dict[str, float]:
    def calls() -> None:
        for _ in range(CALLS):
            call()

    us = time_graph(calls)[0] / CALLS
    return {"us": us, "share_of_copy_rate": moved_bytes / us / copy_rate(DEVICE)}


def measure_format(values: Tensor, format: str) -> dict[str, dict[str, float]]:
    def measure_quantizing(swizzle: bool) -> dict[str, float]:
        call = partial(fp8moe.quantize, values, format, swizzle=swizzle)
        return measure(call, values.nbytes * (2 if format in READ_TWICE else 1) + stored_bytes(call()))

    q = fp8moe.quantize(values, format)
    found = {"quantize": measure_quantizing(swizzle=False)}
    if FORMATS[format].can_swizzle:
        found["swizzled"] = measure_quantizing(swizzle=True)
    return found | {"dequantize": measure(partial(q.dequantize, values.dtype), stored_bytes(q) + values.nbytes)}


def cell(figures: dict[str, float] | None) -> str:
    return f"{figures['us']:>9.1f} us{figures['share_of_copy_rate']:>7.1%}" if figures else " " * 19


def main() -> None:
    args = parse_arguments()
    record = records.start()
    record |= {"shape": args.shape, "dtype": args.dtype, "tb_per_s": copy_rate(DEVICE) / 1e6, "points": []}
    values = torch.randn(args.shape, dtype=getattr(torch, args.dtype), device=DEVICE)
    print(f"{record['gpu']}: {args.shape} {args.dtype}, copy {record['tb_per_s']:.2f} TB/s")
    print(f"{'format':<12}" + "".join(f"{column:>19}" for column in COLUMNS))
    for format in args.formats:
        found = measure_format(values, format)
        print(f"{format:<12}" + "".join(cell(found.get(column)) for column in COLUMNS), flush=True)
        record["points"].append({"format": format, **found})
        records.write(args.json, record)


if __name__ == "__main__":
    main()
