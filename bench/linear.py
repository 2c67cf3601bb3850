"""Time `linear` on cold weights, against the memory floor and against torch.

floor      the bytes of the weight, x and the result, over the rate at which this GPU copies
bf16       torch's own linear, on the same weight in bf16
scaled_mm  torch._scaled_mm without and with use_fast_accum; for fp8_channel with --quantized
error      relative L2, against float32 on the same weight and x
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import fp8moe
import records
from fp8moe import QTensor
from fp8moe.benchmark.measure import CHECKED_ROWS, EVICTING_L2_SIZES
from fp8moe.benchmark.roofline import copy_rate
from fp8moe.benchmark.timing import time_graph
from fp8moe.cli.values import positive
from fp8moe.formats.table import FORMATS

DEVICE = torch.device("cuda")
SHAPES = ((7168, 7168), (4096, 14336), (24576, 1536))
LEAST_COPIES = 32  # with fewer, launching the graph is much of the spacers' time, and too much is taken off
MOST_COPIES = 512
COLUMNS = ("tokens", "us", "floor us", "over us", "TFLOP/s", "error", "bf16 us", "scaled_mm us")


def parse_shape(text: str) -> tuple[int, int]:
    rows, _, columns = text.partition(",")
    return positive(rows), positive(columns)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=SHAPES, metavar="N,K")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["fp8_block"])
    parser.add_argument("--tokens", nargs="+", type=positive, default=[1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--weight-only", action="store_const", const=True)
    parser.add_argument("--quantized", action="store_true", help="x arrives in FP8, with a scale for each token")
    records.add_option(parser)
    return parser.parse_args()


def cold_copies(make: Callable[[], Any], nbytes: int) -> list[Any]:
    evicting_bytes = EVICTING_L2_SIZES * torch.cuda.get_device_properties(DEVICE).L2_cache_size
    count = max(1 + math.ceil(evicting_bytes / nbytes), LEAST_COPIES)
    if count > MOST_COPIES:
        raise SystemExit(f"A weight of {nbytes} bytes is too small to be kept out of L2.")
    return [make() for _ in range(count)]


def time_in_turn(call: Callable[[Any], object], copies: Sequence[Any]) -> float:
    """Microseconds a call. A small kernel stands between calls, as a norm would, and its time is taken off."""
    spacer = torch.zeros(32, device=DEVICE)

    def run(with_calls: bool) -> None:
        for copy in copies:
            spacer.abs_()
            if with_calls:
                call(copy)

    return (time_graph(lambda: run(True))[0] - time_graph(lambda: run(False))[0]) / len(copies)


def sampled_error(y: Tensor, x: Tensor | QTensor, weight: QTensor) -> float:
    rows = torch.randperm(len(y), device=DEVICE)[:CHECKED_ROWS]
    expected = (x.dequantize() if isinstance(x, QTensor) else x)[rows].float() @ weight.dequantize().T
    return float((y[rows].float() - expected).norm() / expected.norm()) if y.isfinite().all() else math.inf


def time_scaled_mm(x: QTensor, weight: QTensor) -> list[float]:
    def call(fast: bool, data: Tensor) -> Tensor:
        return torch._scaled_mm(x.data, data.T, x.scale, weight.scale.T, out_dtype=torch.bfloat16, use_fast_accum=fast)

    copies = cold_copies(weight.data.clone, weight.data.nbytes)
    return [time_in_turn(functools.partial(call, fast), copies) for fast in (False, True)]


def measure_point(
    weight: QTensor, copies: list[fp8moe.PackedWeight], halves: list[Tensor], x: Tensor | QTensor
) -> dict[str, Any]:
    y = fp8moe.linear(x, copies[0])
    us = time_in_turn(functools.partial(fp8moe.linear, x), copies)
    moved = (*weight.tensors(), *(x.tensors() if isinstance(x, QTensor) else (x,)), y)
    half_x = x.dequantize(torch.bfloat16) if isinstance(x, QTensor) else x
    return {
        "tokens": len(y),
        "us": us,
        "floor_us": sum(tensor.nbytes for tensor in moved) / copy_rate(DEVICE),
        "tflop_per_s": 2 * y.numel() * weight.shape[1] / us / 1e6,
        "error": sampled_error(y, x, weight),
        "bf16_us": time_in_turn(functools.partial(torch.nn.functional.linear, half_x), halves),
        "scaled_mm_us": time_scaled_mm(x, weight) if isinstance(x, QTensor) and weight.format == "fp8_channel" else [],
    }


def table_row(point: dict[str, Any]) -> str:
    times = (f"{us:.1f}" for us in (point["us"], point["floor_us"], point["us"] - point["floor_us"]))
    theirs = f"{point['bf16_us']:.1f}", " / ".join(f"{us:.1f}" for us in point["scaled_mm_us"])
    cells = point["tokens"], *times, f"{point['tflop_per_s']:.0f}", f"{point['error']:.4f}", *theirs
    return "".join(f"{cell:>15}" for cell in cells)


def run_table(shape: tuple[int, int], format: str, args: argparse.Namespace) -> dict[str, Any]:
    """Print one weight's table as it is measured, and return its figures."""
    values = (torch.randn(shape, device=DEVICE) * shape[1] ** -0.5).bfloat16()
    weight = fp8moe.quantize(values, format)
    prepare = functools.partial(fp8moe.prepare_weight, weight, backend=args.backend, weight_only=args.weight_only)
    copies, halves = cold_copies(prepare, weight.data.nbytes), cold_copies(values.clone, values.nbytes)
    print(f"\n{list(shape)} in {format}, on {copies[0].backend}")
    print("".join(f"{column:>15}" for column in COLUMNS))
    points = []
    for tokens in args.tokens:
        x = torch.randn(tokens, shape[1], dtype=torch.bfloat16, device=DEVICE)
        points.append(measure_point(weight, copies, halves, fp8moe.quantize(x, "fp8_channel") if args.quantized else x))
        print(table_row(points[-1]), flush=True)
    return {"shape": shape, "format": format, "backend": copies[0].backend, "points": points}


def main() -> None:
    args = parse_arguments()
    record = records.start() | {"weight_only": args.weight_only, "quantized": args.quantized}
    record |= {"tb_per_s": copy_rate(DEVICE) / 1e6, "tables": []}
    print(f"{record['gpu']}: copy {record['tb_per_s']:.2f} TB/s")
    for shape in args.shapes:
        for format in args.formats:
            record["tables"].append(run_table(shape, format, args))
            records.write(args.json, record)


if __name__ == "__main__":
    main()
