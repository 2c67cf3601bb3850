"""Checks a weight-only back end on a series of calls, each given as the number of rows for every expert.

The calls of a series share one run of the oracle, which takes far longer than they do. So do both 16-bit types: the
tokens are drawn in bf16, and fp16 holds them too.
"""

import torch

import fp8moe
import oracle
from cases import HALF_DTYPES, int32, random_batch, random_tokens
from oracle import assert_close

# For four experts. The mean rows of an expert choose sm80's tile: narrow, medium and wide. 4-bit weights get the wide
# one only with 99 KB of shared memory.
EACH_KERNEL = [[1, 0, 12, 5], [70, 17, 0, 33], [131, 300, 3, 130]]


def expert_ids(counts):
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))


def shuffled_ids(counts):
    """[tokens, 1]"""
    return expert_ids(counts)[torch.randperm(sum(counts)), None]


def check_series(calls, run, inputs, expected, bound):
    """Gives `run(counts, x, ...)` each call's rows of `inputs`."""
    sizes = [sum(counts) for counts in calls]
    for counts, rows, x, *others in zip(calls, *(tensor.split(sizes) for tensor in (expected, *inputs)), strict=True):
        for dtype in HALF_DTYPES:
            y = run(counts, x.to(dtype, copy=True), *others)
            assert y.dtype == dtype
            assert_close(y, rows, bound, f"{dtype} with counts {counts}")


def check_fused(target, layer, calls, **options):
    experts = target.prepare(layer)
    ids = torch.cat([shuffled_ids(counts) for counts in calls])
    x, weights, _ = random_batch(layer, len(ids), 1, device=layer.w2.device)
    expected = oracle.fused_moe(x, layer, weights, ids, **options)

    def run(_, x, weights, ids):
        return fp8moe.fused_moe(x, experts, weights, ids, **options)

    check_series(calls, run, target.put((x, weights, ids)), expected, target.layer_bound)


def check_gemm(target, weight, calls):
    packed = target.prepare_weight(weight)
    ids, order = torch.cat([expert_ids(counts) for counts in calls]).sort()
    x = random_tokens(len(ids), oracle.pieces(weight)[0].shape[-1])
    expected = oracle.grouped_gemm(x[order], weight, ids.bincount())[order.argsort()]

    def run(counts, x):
        return fp8moe.grouped_gemm(x, packed, target.put(int32(counts)))

    check_series(calls, run, [target.put(x)], expected, target.gemm_bound)


def check_masked(target, layer, calls):
    """A call's capacity is its largest count."""
    experts = target.prepare(layer)
    most = int32(calls).amax(0)
    x = random_tokens(layer.experts, int(most.max()), layer.hidden)
    expected = oracle.masked_moe(x, layer, most)
    for counts in calls:
        capacity = max(counts)
        live = torch.arange(capacity) < int32(counts)[:, None]
        for dtype in HALF_DTYPES:
            tokens = target.put(x[:, :capacity].contiguous().to(dtype))
            y = fp8moe.masked_moe(tokens, experts, target.put(int32(counts)))
            assert y.dtype == dtype
            label = f"{dtype} with counts {counts}"
            assert_close(y, expected[:, :capacity] * live[..., None], target.layer_bound, label)
