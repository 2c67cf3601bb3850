"""One layer of experts over several ranks, checked against the whole layer.

torchrun --standalone --nproc-per-node 2 examples/parallel.py [tensor|expert]
"""

import argparse
import os

import torch
import torch.distributed as dist

import fp8moe
from fp8moe.distributed import ParallelMoE, prepare_share

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 8, 2, 256, 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parallelism", nargs="?", choices=("tensor", "expert"), default="tensor")
    parallelism = parser.parse_args().parallelism

    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")  # NCCL shares no GPU
    rank = dist.get_rank()

    # With a checkpoint, fp8moe.load_experts(path, layer, device=device, tp=(rank, size)) reads only this rank's share.
    torch.manual_seed(0)
    w13 = fp8moe.quantize(torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / HIDDEN**0.5, "fp8_block")
    w2 = fp8moe.quantize(torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) / INTERMEDIATE**0.5, "fp8_block")
    share = prepare_share(w13, w2, parallelism, device=device)

    # Tensor parallelism has the same tokens on every rank. Under expert parallelism, here each has its own.
    own_tokens = parallelism == "expert"
    layer = ParallelMoE(share, own_tokens=own_tokens)
    torch.manual_seed(1 + rank * own_tokens)
    x = torch.randn(16 + rank * own_tokens, HIDDEN).to(device, torch.bfloat16)
    topk_weights, topk_ids = fp8moe.route(torch.randn(len(x), EXPERTS).to(device), TOP_K)
    y = layer(x, topk_weights, topk_ids)

    whole = fp8moe.fused_moe(x, fp8moe.prepare_experts(w13.to(device), w2.to(device)), topk_weights, topk_ids).float()
    difference = (y - whole).norm() / whole.norm()
    print(f"rank {rank}: {len(x)} tokens on {share.backend}, {difference:.4f} from the whole layer\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
