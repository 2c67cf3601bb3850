"""Time sm90's own choice of tile and strategy against the others that it has compiled.

Each alternative changes one choice of csrc/sm90/common/strategy.h. A cell is the chosen time over the best one, and
names the best alternative where that is over 2% faster. A small kernel stands between calls, and its time is taken off.
"""

import argparse
import functools
import statistics
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))  # the checkout, where none is installed

import records
from fp8moe.backends.sm90.backend import Forced
from fp8moe.benchmark.contenders import Fp8moe
from fp8moe.benchmark.measure import ColdLayer
from fp8moe.benchmark.timing import time_side_by_side
from fp8moe.benchmark.workload import random_batch, random_weights
from fp8moe.cli.values import positive
from fp8moe.formats.table import FORMATS
from fp8moe.formats.variants import VARIANTS
from shapes import OTHER_LAYERS, parse_layer

DEVICE = torch.device("cuda")
TOKENS = (2, 3, 8, 12, 24, 48, 100, 180, 400, 700, 1500, 2500, 6000)
SAMPLES = 3
NOTEWORTHY = 1.02
SMALL_BATCH_TOKENS = 16
TWO_CTA_ROWS = 32  # of the largest tile, where two CTAs share an SM


def alternatives(layer: ColdLayer[Fp8moe], tokens: int) -> dict[str, Forced]:
    """Leaves out what cannot apply, and tiles so small that most experts would need more than two."""
    if tokens <= SMALL_BATCH_TOKENS:
        return {"chosen": Forced(), "small batch": Forced(is_small_batch=1), "planned": Forced(is_small_batch=0)}
    mean_rows = tokens * layer.shape.top_k / layer.shape.experts
    is_fp8 = layer.copies[0].rounds_activations
    format = layer.weights.w2.format
    smaller_tiles = (16, 32, 64) if is_fp8 else (16, 32, 64, 128)
    multiprocessors = torch.cuda.get_device_properties(DEVICE).multi_processor_count
    found = {"chosen": Forced(), "discard": Forced(discards_rows=1), "keep": Forced(discards_rows=0)}
    found |= {"prefetch": Forced(prefetches=1), "no-prefetch": Forced(prefetches=0)}
    for rows in (rows for rows in smaller_tiles if 2 * rows >= mean_rows):
        found[f"tile{rows}"] = Forced(tile_rows=rows, ctas_per_sm=1 if rows > TWO_CTA_ROWS else -1)
    if not is_fp8 and FORMATS[format].codes.bits == 4 and mean_rows <= 2 * TWO_CTA_ROWS:
        found |= {"one CTA": Forced(ctas_per_sm=1), "two CTAs": Forced(ctas_per_sm=2)}
    if is_fp8 and mean_rows > 64:
        found |= {"sorted": Forced(sorts_input=1), "gathered": Forced(sorts_input=0)}
    if tokens > 64:
        found["after"] = Forced(leaving_ctas=0)
        if is_fp8:
            found |= {"pairs": Forced(cluster=2), "single": Forced(cluster=1)}
        for share in (3, 6):
            leaving = multiprocessors // share
            found[f"beside1/{share}"] = Forced(cluster=1, leaving_ctas=leaving, discards_rows=1, ctas_per_sm=1)
    return found


def time_alternatives(layer: ColdLayer[Fp8moe], tokens: int, skew: float) -> dict[str, float]:
    shape = layer.shape
    popularity = skew * torch.randn(shape.experts, device=DEVICE)
    first = random_batch(shape, tokens, DEVICE, popularity)
    copies = [copy.experts for copy in layer.copies[: layer.copies_needed(first.experts_used)]] * (
        4 if tokens <= 8 else 1
    )
    batches = [random_batch(shape, tokens, DEVICE, popularity) for _ in copies]
    out, ids = torch.empty_like(first.x), torch.empty_like(first.topk_ids)
    workspace = torch.empty(copies[0].workspace_bytes(tokens, shape.top_k), dtype=torch.uint8, device=DEVICE)

    def run(forced: Forced | None) -> None:
        for experts, batch in zip(copies, batches, strict=True):
            torch.abs(batch.topk_ids, out=ids)
            if forced is not None:
                operands = batch.x, None, experts.tensors(), [*experts.descriptor(), *forced]
                torch.ops.fp8moe.fused_moe(*operands, batch.topk_weights, ids, None, 1.0, False, out, workspace)

    works = {**alternatives(layer, tokens), "router": None}
    times = time_side_by_side({name: functools.partial(run, forced) for name, forced in works.items()}, SAMPLES)
    router_us = times.pop("router")
    return {name: (us - router_us) / len(batches) for name, us in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", type=parse_layer, default=OTHER_LAYERS, help="names, or E,k,H,I")
    parser.add_argument("--format", choices=VARIANTS, default="fp8_channel")
    parser.add_argument("--weight-only", action="store_true", help="16-bit activations for any format")
    parser.add_argument("--tokens", nargs="+", type=positive, default=TOKENS, help="default: %(default)s")
    parser.add_argument("--skew", type=float, default=0.0, help="spread of the experts' popularity; 0 routes evenly")
    args = parser.parse_args()
    print(records.start()["gpu"])
    torch.manual_seed(0)
    losses = []
    for name, shape in args.shapes:
        weights = random_weights(shape, args.format, DEVICE)
        prepare = functools.partial(Fp8moe, backend="sm90", weight_only=args.weight_only)
        layer = ColdLayer(weights, prepare, weights.nbytes)
        print(f"{name} ({shape})")
        for tokens in args.tokens:
            times = time_alternatives(layer, tokens, args.skew)
            best = min(times, key=times.__getitem__)
            losses.append(times["chosen"] / times[best])
            note = best if losses[-1] > NOTEWORTHY else ""
            print(f"{tokens:>8}{times['chosen']:>10.1f} us{losses[-1]:>8.3f}  {note}", flush=True)
    print(f"chosen over best: geometric mean {statistics.geometric_mean(losses):.3f}, worst {max(losses):.3f}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
