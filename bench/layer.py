"""Time whole MoE layers (bf16 tokens and routing in, bf16 out) against the roofline, with cold weights.

us        microseconds a call: the median replay of a CUDA graph whose calls each have their own tokens and routing
floor     the larger of the bytes that must move over the measured copy rate, and the arithmetic over cuBLAS's rate
          (its FP8 rate, or its bf16 rate where the kernels are weight-only)
rate      what the call reaches of whichever sets the floor
error     relative L2 distance of sampled rows from float32 on the same weights
scratch   MiB that a call needs beside its output, and the bound T*k*(2H + 2I) + 2*T*H bytes + 32 MiB
"""

import argparse
import dataclasses
import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import records
from fp8moe.benchmark.contenders import Fp8moe
from fp8moe.benchmark.measure import ColdLayer
from fp8moe.benchmark.roofline import Ceilings, measure_ceilings
from fp8moe.benchmark.shapes import Shape
from fp8moe.benchmark.workload import Batch, random_batch, random_weights
from fp8moe.cli.values import positive
from fp8moe.formats.variants import VARIANTS
from shapes import MAIN_LAYERS, TOKENS, parse_layer

DEVICE = torch.device("cuda")
HEADER = f"{'tokens':>8}{'us':>10}{'floor':>10}{'ratio':>7}{'rate':>14}{'error':>8}{'scratch/bound':>16}"


@dataclasses.dataclass(frozen=True)
class Point:
    tokens: int
    us: float
    floor_us: float
    memory_bound: bool
    tb_per_s: float
    tflop_per_s: float
    error: float
    scratch_bytes: int
    scratch_bound_bytes: int
    cold: bool


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes_help = f"{', '.join(layer.name for layer in MAIN_LAYERS)} (default: all), or E,k,H,I"
    parser.add_argument("--shapes", nargs="+", type=parse_layer, default=MAIN_LAYERS, help=shapes_help)
    parser.add_argument("--formats", nargs="+", choices=VARIANTS, default=["fp8_block"], help="default: fp8_block")
    parser.add_argument("--tokens", nargs="+", type=positive, default=TOKENS, help="default: %(default)s")
    parser.add_argument("--backend", default="auto", help="force a back end")
    parser.add_argument("--weight-only", action="store_const", const=True, help="16-bit activations, and a bf16 floor")
    parser.add_argument("--fp4-activations", action="store_true", help="for nvfp4; the floor stays that of FP8")
    parser.add_argument("--skew", type=float, default=0.0, help="spread of the experts' popularity; 0 routes evenly")
    parser.add_argument("--seed", type=int, default=0)
    records.add_option(parser)
    return parser.parse_args()


def scratch_bytes(layer: Fp8moe, batch: Batch) -> int:
    """The workspace that a call declares, or what it really allocates beside its output if that is more."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    y = layer(batch, batch.topk_ids)
    allocated: int = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - y.nbytes
    return max(allocated, layer.experts.workspace_bytes(*batch.topk_ids.shape))


def scratch_bound_bytes(shape: Shape, tokens: int) -> int:
    per_token = shape.top_k * 2 * (shape.hidden + shape.intermediate) + 2 * shape.hidden
    return tokens * per_token + 32 * 2**20


def measure_point(layer: ColdLayer[Fp8moe], tokens: int, popularity: torch.Tensor, ceilings: Ceilings) -> Point:
    us, work, error, cold = layer.measure(tokens, popularity)
    memory_us, compute_us = ceilings.memory_us(work), ceilings.compute_us(work, layer.copies[0].rounds_activations)
    return Point(
        tokens=tokens,
        us=us,
        floor_us=max(memory_us, compute_us),
        memory_bound=memory_us >= compute_us,
        tb_per_s=work.moved_bytes / us / 1e6,
        tflop_per_s=work.flops / us / 1e6,
        error=error,
        scratch_bytes=scratch_bytes(layer.copies[0], random_batch(layer.shape, tokens, DEVICE, popularity)),
        scratch_bound_bytes=scratch_bound_bytes(layer.shape, tokens),
        cold=cold,
    )


def table_row(point: Point) -> str:
    rate = f"{point.tb_per_s:.2f} TB/s" if point.memory_bound else f"{point.tflop_per_s:.0f} TFLOP/s"
    scratch = f"{point.scratch_bytes / 2**20:.1f}/{point.scratch_bound_bytes / 2**20:.0f}"
    return (
        f"{point.tokens:>8}{point.us:>10.1f}{point.floor_us:>10.1f}{point.us / point.floor_us:>7.2f}"
        f"{rate:>14}{point.error:>8.4f}{scratch:>16}"
        + ("  over the bound" if point.scratch_bytes > point.scratch_bound_bytes else "")
        + ("" if point.cold else "  weights may be in L2")
    )


def run_table(name: str, shape: Shape, format: str, args: argparse.Namespace) -> dict[str, Any]:
    """Print one layer's table as it is measured, and return its figures."""
    torch.manual_seed(args.seed)
    popularity = args.skew * torch.randn(shape.experts, device=DEVICE)
    weights = random_weights(shape, format, DEVICE)
    options = {"backend": args.backend, "weight_only": args.weight_only, "fp4_activations": args.fp4_activations}
    layer = ColdLayer(weights, functools.partial(Fp8moe, **options), weights.nbytes)
    experts, fp8 = layer.copies[0].experts, layer.copies[0].rounds_activations
    size_ratio = sum(tensor.nbytes for tensor in experts.tensors()) / weights.nbytes
    activations = "FP4" if args.fp4_activations else "FP8" if fp8 else "16-bit"
    print(
        f"\n{name} ({shape}) {format} on {experts.backend} with {activations} activations, "
        f"prepared/checkpoint bytes {size_ratio:.3f}\n{HEADER}"
    )
    points = []
    for tokens in args.tokens:
        torch.manual_seed(args.seed + tokens)  # a point's routing does not depend on which others are run
        points.append(measure_point(layer, tokens, popularity, measure_ceilings(DEVICE)))
        print(table_row(points[-1]), flush=True)
    return {
        "name": name,
        "shape": dataclasses.asdict(shape),
        "format": format,
        "backend": experts.backend,
        "fp8_activations": fp8,
        "prepared_over_checkpoint": size_ratio,
        "points": [dataclasses.asdict(point) for point in points],
    }


def main() -> None:
    args = parse_arguments()
    record, ceilings = records.start(), measure_ceilings(DEVICE)
    print(f"{record['gpu']}, torch {torch.__version__}: {ceilings}")
    tables: list[dict[str, Any]] = []
    record |= {"ceilings": dataclasses.asdict(ceilings), "skew": args.skew, "tables": tables}
    for format in args.formats:
        for name, shape in args.shapes:
            tables.append(run_table(name, shape, format, args))
            records.write(args.json, record)  # after every table, so that a run cut short keeps its figures
    ratios = [point["us"] / point["floor_us"] for table in tables for point in table["points"]]
    print(f"\ntime over floor: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
