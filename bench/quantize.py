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
    return parser.parse_args()


def stored_bytes(q: fp8moe.QTensor) -> int:
    return sum(tensor.nbytes for tensor in q.tensors())


def cell(call: Callable[[], object], moved_bytes: int) -> str:
    def calls() -> None:
        for _ in range(CALLS):
            call()

    microseconds = time_graph(calls)[0] / CALLS
    return f"{microseconds:>9.1f} us{moved_bytes / microseconds / copy_rate(DEVICE):>7.1%}"


def table_row(values: Tensor, format: str) -> str:
    def quantize_cell(swizzle: bool) -> str:
        call = partial(fp8moe.quantize, values, format, swizzle=swizzle)
        return cell(call, values.nbytes * (2 if format in READ_TWICE else 1) + stored_bytes(call()))

    q = fp8moe.quantize(values, format)
    swizzled = quantize_cell(swizzle=True) if FORMATS[format].can_swizzle else ""
    back = cell(partial(q.dequantize, values.dtype), stored_bytes(q) + values.nbytes)
    return f"{format:<12}{quantize_cell(swizzle=False)}{swizzled:>19}{back}"


def main() -> None:
    args = parse_arguments()
    if not torch.cuda.is_available():
        raise SystemExit("bench/quantize.py needs a CUDA GPU.")
    values = torch.randn(args.shape, dtype=getattr(torch, args.dtype), device=DEVICE)
    print(f"{torch.cuda.get_device_name()}: {args.shape} {args.dtype}, copy {copy_rate(DEVICE) / 1e6:.2f} TB/s")
    print(f"{'format':<12}" + "".join(f"{column:>19}" for column in COLUMNS))
    for format in args.formats:
        print(table_row(values, format), flush=True)


if __name__ == "__main__":
    main()
