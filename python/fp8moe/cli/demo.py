"""Run one MoE layer of DeepSeek-V2-Lite's size on random weights, and print its back end, error and time."""

import argparse
import time

import torch
from torch import Tensor

import fp8moe
from fp8moe.benchmark.shapes import MODELS
from fp8moe.benchmark.workload import Batch, float32_layer, random_batch, random_weights

SHAPE, FORMAT = MODELS["deepseek-v2-lite"], "fp8_block"


def timed_layer(batch: Batch, experts: fp8moe.Experts) -> tuple[Tensor, float]:
    """The layer's output, and the seconds that a call takes."""
    x, topk_weights, topk_ids, calls = batch.x, batch.topk_weights, batch.topk_ids, 1
    if x.is_cuda:
        calls = 100
        fp8moe.fused_moe(x, experts, topk_weights, topk_ids)  # the first call loads the kernels
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        y = fp8moe.fused_moe(x, experts, topk_weights, topk_ids)
    if x.is_cuda:
        torch.cuda.synchronize()
    return y, (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--backend", default="auto", help="force a back end, such as sm80 or reference")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens: expected at least 1, got {args.tokens}")

    if torch.cuda.is_available():
        device, where = torch.device("cuda"), torch.cuda.get_device_name()
    else:
        device, where = (
            torch.device("cpu"),
            f"CPU: torch {torch.__version__} sees no GPU, so this is the slow reference",
        )
    print(f"layer     {SHAPE}, {FORMAT}, {args.tokens} bf16 tokens")
    print(f"device    {where}", flush=True)

    torch.manual_seed(0)
    weights = random_weights(SHAPE, FORMAT, device)
    try:
        experts = fp8moe.prepare_experts(weights.w13, weights.w2, backend=args.backend, weight_only=False)
    except (RuntimeError, ValueError) as refusal:
        raise SystemExit(f"{refusal}\nTo run the demo in plain torch instead, pass --backend reference.") from None
    print(f"back end  {experts.backend}", flush=True)

    batch = random_batch(SHAPE, args.tokens, device)
    y, seconds = timed_layer(batch, experts)
    expected = float32_layer(weights, batch)
    error = (y.float() - expected).norm() / expected.norm()
    print(f"error     {error:.4f} relative L2, against float32 with unquantized activations")
    print(f"time      {seconds * 1e6:.1f} us a call" if y.is_cuda else f"time      {seconds:.2f} s a call")


if __name__ == "__main__":
    main()
