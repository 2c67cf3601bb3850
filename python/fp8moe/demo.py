"""Run one MoE layer of DeepSeek-V2-Lite's size on random weights, and print its back end, error and time."""

import argparse
import time

import torch
from torch import Tensor

import fp8moe
from fp8moe import QTensor

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 64, 6, 2048, 1408
FORMAT = "fp8_block"


def random_weight(rows: int, cols: int, device: torch.device) -> QTensor:
    """Quantized an expert at a time, so that the whole weight never exists in float32."""
    parts = [fp8moe.quantize(torch.randn(rows, cols, device=device) * cols**-0.5, FORMAT) for _ in range(EXPERTS)]
    return QTensor(torch.stack([part.data for part in parts]), torch.stack([part.scale for part in parts]), FORMAT)


def float32_layer(x: Tensor, w13: QTensor, w2: QTensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """The same layer on the same weights, with no activation rounded."""
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        gate_up, down = (QTensor(w.data[expert], w.scale[expert], FORMAT).dequantize(torch.float32) for w in (w13, w2))
        tokens, slots = torch.where(topk_ids == expert)
        gate, up = (x[tokens].float() @ gate_up.T).chunk(2, dim=-1)
        y[tokens] += topk_weights[tokens, slots, None] * ((torch.nn.functional.silu(gate) * up) @ down.T)
    return y


def timed_layer(x: Tensor, experts: fp8moe.Experts, topk_weights: Tensor, topk_ids: Tensor) -> tuple[Tensor, float]:
    """The layer's output, and the seconds that a call takes."""
    calls = 1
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
    print(
        f"layer     {EXPERTS} experts, top-{TOP_K}, H={HIDDEN}, I={INTERMEDIATE}, {FORMAT}, {args.tokens} bf16 tokens"
    )
    print(f"device    {where}", flush=True)

    torch.manual_seed(0)
    w13, w2 = random_weight(2 * INTERMEDIATE, HIDDEN, device), random_weight(HIDDEN, INTERMEDIATE, device)
    try:
        experts = fp8moe.prepare_experts(w13, w2, backend=args.backend, weight_only=False)
    except (RuntimeError, ValueError) as refusal:
        raise SystemExit(f"{refusal}\nTo run the demo in plain torch instead, pass --backend reference.") from None
    print(f"back end  {experts.backend}", flush=True)

    x = torch.randn(args.tokens, HIDDEN, device=device, dtype=torch.bfloat16)
    logits, topk_ids = torch.randn(args.tokens, EXPERTS, device=device).topk(TOP_K)
    topk_weights, topk_ids = logits.softmax(-1), topk_ids.to(torch.int32)
    y, seconds = timed_layer(x, experts, topk_weights, topk_ids)
    expected = float32_layer(x, w13, w2, topk_weights, topk_ids)
    error = (y.float() - expected).norm() / expected.norm()
    print(f"error     {error:.4f} relative L2, against float32 with unquantized activations")
    print(f"time      {seconds * 1e6:.1f} us a call" if x.is_cuda else f"time      {seconds:.2f} s a call")


if __name__ == "__main__":
    main()
