"""Runs sm90 with a forced strategy (csrc/sm90/common/strategy.h), for any family of kernels."""

import torch

import fp8moe
import oracle
from calls import shuffled_ids
from cases import HALF_DTYPES, SM90, dirty, random_batch, random_layer
from fp8moe import QTensor
from fp8moe.backends.sm90.backend import Forced
from oracle import assert_close, assert_same_bits

PLAIN = Forced(is_small_batch=0, cluster=1, leaving_ctas=0, discards_rows=0, ctas_per_sm=1, sorts_input=0)
SORTED = PLAIN._replace(sorts_input=1)
# None of these changes a token's arithmetic, unless K is split.
SCHEDULES = {
    "pairs": PLAIN._replace(cluster=2),
    "beside": PLAIN._replace(leaving_ctas=40, discards_rows=1),
    "discard": PLAIN._replace(discards_rows=1),
}
# The families that decode their weights have no pairs.
SLAB_SCHEDULES = {"plain": PLAIN, "beside": SCHEDULES["beside"], "discard": SCHEDULES["discard"]}
BIASES = ("w13", "w2")
# A call that may split K, and one with tiles of three sizes that may not.
FEW_AND_MANY = [[3, 0, 20], [170, 33, 1]]


def forced(experts, strategy, workspace=None):
    """A function like fused_moe. Scratch and the result start as NaN."""

    def run(x, weights, ids, weight_on_input=False):
        x, weights, ids = SM90.put((x, weights, ids))
        data, scale = (x.data, x.scale) if isinstance(x, QTensor) else (x, None)
        out = dirty(data.shape, torch.bfloat16 if scale is not None else data.dtype, "cuda")
        scratch = dirty(experts.workspace_bytes(*ids.shape), torch.uint8, "cuda") if workspace is None else workspace
        operands = data, scale, experts.tensors(), [*experts.descriptor(), *strategy]
        torch.ops.fp8moe.fused_moe(*operands, weights, ids, None, 1.0, weight_on_input, out, scratch)
        return out

    return run


def batch_with(counts, layer):
    x, weights, _ = random_batch(layer, sum(counts), 1, device="cuda")
    return x, weights, shuffled_ids(counts).cuda()


def gpu_layer(experts, hidden, intermediate, kind, **options):
    """Gate and up have their own scales, unless the options say otherwise."""
    options = {"pair": options.get("activation") != "relu2", **options}
    return random_layer(experts, hidden, intermediate, kind, device="cuda", **options)


def check_one_call(target, layer, strategy, counts):
    x, weights, ids = batch_with(counts, layer)
    y = forced(target.prepare(layer), strategy)(x, weights, ids)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), target.layer_bound)


def check_small_batch(target, layer):
    run = forced(target.prepare(layer), Forced(is_small_batch=1))
    for case, (tokens, top_k) in enumerate(
        [(1, 1), (1, 32), (2, 3), (3, 10), (4, 1), (4, 8), (5, 32), (9, 11), (16, 9)]
    ):
        x, weights, ids = random_batch(layer, tokens, top_k, device="cuda")
        ids[-1, 1::4], weights[-1, 1::4] = layer.experts, torch.nan
        on_input, label = case % 3 == 2, f"{tokens} tokens, top {top_k}"
        expected = oracle.fused_moe(x, layer, weights, ids, weight_on_input=on_input)
        for dtype in HALF_DTYPES:
            assert_close(run(x.to(dtype), weights, ids, on_input), expected, target.layer_bound, label)
    quantized = fp8moe.quantize(x, "fp8_group")  # which needs the plan's side job, even when small-batch is forced
    assert_close(run(quantized, weights, ids), oracle.fused_moe(quantized, layer, weights, ids), target.layer_bound)
    assert not run(x, weights, torch.full_like(ids, -1)).any()


def check_waves_in_one_workspace(experts, layer, strategy):
    """Calls with many items for each CTA run back to back, so each finds what the last one left."""
    batches = [random_batch(layer, 1500, 4, device="cuda") for _ in range(3)]
    run = forced(experts, strategy, dirty(experts.workspace_bytes(1500, 4), torch.uint8, "cuda"))
    for batch, y in zip(batches, [run(*batch) for batch in batches], strict=True):
        assert_same_bits(y, forced(experts, PLAIN)(*batch))


def check_sorted_input(experts, layer, top_k, schedule=PLAIN):
    """With an expert that has no rows, one with several raster groups, dropped ids, and tokens that arrive in FP8."""
    x, weights, ids = random_batch(layer, 3001, top_k, device="cuda")
    ids[ids == 2], ids[5::7, -1] = 4, -1
    ids[100:, 0] = 3
    for tokens in (x, x.half(), fp8moe.quantize(x, "fp8_group")):
        scratch = [dirty(experts.workspace_bytes(*ids.shape), torch.uint8, "cuda") for _ in range(2)]
        gathered = forced(experts, schedule, scratch[0])(tokens, weights, ids)
        assert_same_bits(forced(experts, schedule._replace(sorts_input=1), scratch[1])(tokens, weights, ids), gathered)
        if not schedule.discards_rows:  # which leaves scratch undefined
            assert (scratch[1] != 0xFF).sum() > (scratch[0] != 0xFF).sum(), "sorting writes a padded row for each pair"
    assert_close(gathered, oracle.fused_moe(tokens, layer, weights, ids), SM90.layer_bound)
