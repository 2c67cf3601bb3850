"""Forces every path through sm90's W4A8 kernels, and checks which calls keep 16-bit activations.

An item is up to 112 tokens times two panels of four slabs, with a compiled loop for 8 tokens and for each multiple of
16. K goes in blocks of two chunks through a pipeline of 5 to 10 stages, and is split in calls of up to 64 tokens.
"""

import dataclasses

import pytest
import torch

import fp8moe
import oracle
from calls import check_fused, check_gemm, check_masked
from cases import (
    HALF_DTYPES,
    SM90,
    SM90_A16,
    dirty,
    int32,
    random_batch,
    random_layer,
    random_tokens,
    random_weight,
    with_codes,
)
from forcing import (
    BIASES,
    FEW_AND_MANY,
    PLAIN,
    SLAB_SCHEDULES,
    SORTED,
    batch_with,
    check_one_call,
    check_sorted_input,
    check_waves_in_one_workspace,
    forced,
    gpu_layer,
)
from fp8moe import QTensor
from fp8moe.backends.sm90.backend import Forced
from fp8moe.spec.activation import KINDS
from fp8moe.spec.descriptor import Descriptor, KernelFamily
from oracle import assert_close, assert_same_bits

pytestmark = pytest.mark.sm90

LONG_K = 4168  # 32 blocks and a part, which no split divides evenly

# For two experts: the fullest and the emptiest tile of each loop, and then experts that are cut in two to eight.
EACH_LOOP = [[8, 1], [16, 9], *([rows, rows - 15] for rows in range(32, 113, 16)), [113, 224], [225, 0], [129, 700]]
FEW_ROWS = [[0, 5, 0], [5, 0, 9], [16, 17, 1], [0, 0, 64], [30, 1, 33]]
COUNTS = [0, 1, 16, 17, 33, 64, 65, 96, 112, 113, 224, 225, 500]
SAME_BITS = {
    **SLAB_SCHEDULES,
    **{f"tiles of {rows}": PLAIN._replace(tile_rows=rows) for rows in range(16, 112, 16)},
    "prefetch": PLAIN._replace(prefetches=1),
    "sorted": SORTED,
    "sorted, in tiles of 48": SORTED._replace(tile_rows=48),
    "what only W8A8 has": PLAIN._replace(cluster=2),
    "chosen": Forced(),
}


def layer_for(experts, hidden, intermediate, **options):
    return gpu_layer(experts, hidden, intermediate, "mxfp4", **{"biases": BIASES, **options})


def weight_for(experts, rows, columns):
    return random_weight(experts, rows, columns, "mxfp4", device="cuda")


def family_of(prepared):
    return Descriptor.decode(prepared.descriptor()).family


def one_hot_tokens(width):
    """Multiplying by them reads the weights back."""
    return QTensor(torch.eye(width, device="cuda").to(torch.float8_e4m3fn), torch.ones((), device="cuda"), "fp8_tensor")


def spanning(octaves, rows=64, columns=960):
    """Every code at every depth below its row's largest scale."""
    depths = (torch.arange(rows)[:, None] + torch.arange(columns // 32)) % (octaves + 1)
    largest = torch.randint(100, 150, (rows, 1))
    weight = dataclasses.replace(weight_for(1, rows, columns), scale=(largest - depths).to("cuda", torch.uint8)[None])
    return with_codes(weight, torch.randint(16, (1, rows, columns), device="cuda"))


@pytest.mark.parametrize(("octaves", "family"), [(14, KernelFamily.SM90_W4A8), (15, KernelFamily.SM90_WEIGHT_ONLY)])
def test_weights_are_exact_however_wide_their_scales(octaves, family):
    weight = spanning(octaves)
    packed = SM90.prepare_weight(weight)
    assert family_of(packed) is family and f"{octaves} o" in packed.explain()
    y = fp8moe.grouped_gemm(one_hot_tokens(960), packed, int32([960]).cuda())
    assert torch.equal(y.float().T, oracle.values(weight, 0).float())


def test_blocks_of_zeros_may_have_any_scale():
    weight = spanning(14)
    weight.data[..., :32], weight.scale[..., 0], weight.scale[..., 1] = 0x80, 0, 254
    packed = SM90.prepare_weight(weight)
    assert family_of(packed) is KernelFamily.SM90_W4A8
    y = fp8moe.grouped_gemm(one_hot_tokens(960), packed, int32([960]).cuda())
    assert torch.equal(y.float().T, oracle.values(weight, 0).float())


def test_every_loop():
    """The first GEMM's K goes round the pipeline, and each GEMM has a whole item and a ragged one."""
    layer = layer_for(2, 1480, 200)
    assert family_of(SM90.prepare(layer)) is KernelFamily.SM90_W4A8
    check_fused(SM90, layer, EACH_LOOP)
    check_gemm(SM90, weight_for(2, 296, 1480), EACH_LOOP)
    check_masked(SM90, random_layer(2, 136, 72, "mxfp4", pair=True, biases=BIASES), EACH_LOOP)


def test_every_loop_with_staged_results():
    check_fused(SM90, layer_for(2, 512, 328, activation="relu2"), EACH_LOOP)


@pytest.mark.parametrize(
    ("n", "k"),
    [(24, 2), (40, 64), (96, 98), (128, 160), (129, 250), (192, 320), (215, 330), (256, 640), (257, 704), (400, 1378)],
)
def test_panels_and_blocks_of_a_gemm(n, k):
    """The last item has 1 to 8 slabs. K is shorter than the pipeline, as long and longer, and ends at any point."""
    check_gemm(SM90, weight_for(3, n, k), FEW_AND_MANY)


@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.parametrize(
    ("hidden", "intermediate"), [(62, 24), (128, 64), (290, 66), (256, 128), (420, 130), (90, 582), (744, 394)]
)
def test_panels_and_blocks_of_a_layer(hidden, intermediate, activation):
    check_fused(SM90, layer_for(3, hidden, intermediate, activation=activation), FEW_AND_MANY)


@pytest.mark.parametrize("activation", KINDS)
def test_every_activation(activation):
    check_fused(SM90, layer_for(3, 256, 200, activation=activation, pair=False), FEW_AND_MANY)


def test_splitting_k():
    check_gemm(SM90, weight_for(3, 100, LONG_K), FEW_ROWS)
    check_gemm(SM90, weight_for(3, 264, 7168), FEW_ROWS)
    check_fused(SM90, layer_for(3, LONG_K, 56), FEW_ROWS)
    check_fused(SM90, layer_for(3, 256, LONG_K), FEW_ROWS)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_batch_invariance_across_loops(dtype):
    layer = layer_for(2, 2136, 1032)
    experts = SM90.prepare(layer, batch_invariant=True)
    x, weights, ids = batch_with([0, 330], layer)
    whole = fp8moe.fused_moe(x.to(dtype), experts, weights, ids)
    assert whole.isfinite().all() and whole.any(1).all()
    for rows in (1, 4, *range(15, 114, 16), 113):
        y = fp8moe.fused_moe(x[-rows:].to(dtype), experts, weights[-rows:], ids[-rows:])
        assert_same_bits(y, whole[-rows:], f"{rows} rows")


@pytest.mark.parametrize(
    ("hidden", "intermediate", "activation"), [(512, 384, "silu"), (1000, 200, "silu"), (256, 328, "relu2")]
)
def test_schedules_give_the_same_bits(hidden, intermediate, activation):
    layer = layer_for(len(COUNTS), hidden, intermediate, activation=activation)
    experts, (x, weights, ids) = SM90.prepare(layer), batch_with(COUNTS, layer)
    plain = forced(experts, PLAIN)(x, weights, ids)
    assert_close(plain, oracle.fused_moe(x, layer, weights, ids), SM90.layer_bound)
    for name, strategy in SAME_BITS.items():
        assert_same_bits(forced(experts, strategy)(x, weights, ids), plain, name)


@pytest.mark.parametrize(("hidden", "intermediate", "top_k"), [(256, 384, 1), (1224, 1096, 3), (648, 1672, 8)])
def test_sorted_input_gives_the_same_bits(hidden, intermediate, top_k):
    layer = layer_for(6, hidden, intermediate)
    check_sorted_input(SM90.prepare(layer), layer, top_k)


@pytest.mark.parametrize("schedule", SLAB_SCHEDULES)
def test_many_waves_back_to_back_in_one_workspace(schedule):
    layer = layer_for(40, 1792, 384)
    check_waves_in_one_workspace(SM90.prepare(layer), layer, SLAB_SCHEDULES[schedule])


@pytest.mark.parametrize("counts", [[5, 0, 9], [500, 113, 33]], ids=["split", "whole"])
def test_a_gemm_in_dirty_scratch_writes_only_its_rows(counts):
    weight, rows, counts = weight_for(3, 600, LONG_K), sum(counts), int32(counts).cuda()
    packed, x = SM90.prepare_weight(weight), random_tokens(rows + 20, LONG_K, device="cuda")
    x[rows:] = torch.nan
    out = dirty((len(x), 600), x.dtype, "cuda")
    workspace = dirty(packed.workspace_bytes(len(x)), torch.uint8, "cuda")
    torch.ops.fp8moe.grouped_gemm(x, None, packed.tensors(), packed.descriptor(), counts, out, workspace)
    assert_close(out[:rows], oracle.grouped_gemm(x[:rows], weight, counts), SM90.gemm_bound)
    assert_same_bits(out[rows:], dirty((20, 600), x.dtype, "cuda"))


def test_a_long_sum_of_one_sign_loses_nothing():
    """Left in the tensor cores, it would come out several percent short."""
    weight = with_codes(weight_for(1, 256, 16384), torch.randint(1, 8, (1, 256, 16384), device="cuda"))
    x, counts = fp8moe.quantize(random_tokens(200, 16384, device="cuda").abs(), "fp8_group"), int32([200]).cuda()
    y = fp8moe.grouped_gemm(x, SM90.prepare_weight(weight), counts)
    assert_close(y, oracle.grouped_gemm(x, weight, counts), oracle.TIGHT)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_a_small_batch_is_that_of_the_weight_only_kernels(dtype):
    layer = layer_for(5, 1000, 200)
    both, weight_only = SM90.prepare(layer), SM90_A16.prepare(layer)
    for tokens in (1, 16, 17):
        x, weights, ids = random_batch(layer, tokens, 3, dtype=dtype, device="cuda")
        y, exact = (forced(experts, Forced())(x, weights, ids) for experts in (both, weight_only))
        assert torch.equal(y, exact) == (tokens <= 16)
        rounded = forced(both, Forced(is_small_batch=0))(x, weights, ids)
        assert not torch.equal(rounded, exact)
        assert_close(rounded, oracle.fused_moe(x, layer, weights, ids), SM90.layer_bound)


@pytest.mark.parametrize(("tokens", "rounds"), [(1, False), (16, False), (100, False), (9000, True)])
def test_linear_rounds_only_what_fills_the_gpu(tokens, rounds):
    weight, x = weight_for(1, 520, 1000), random_tokens(tokens, 1000, device="cuda")
    bias = torch.randn(520, device="cuda")
    y, exact = (fp8moe.linear(x, target.prepare_weight(weight), bias) for target in (SM90, SM90_A16))
    assert torch.equal(y, exact) != rounds
    assert_close(y, exact, SM90.gemm_bound)


def test_one_copy_of_the_weights_is_as_large_as_the_checkpoint():
    layer = layer_for(2, 2880, 2880, biases=())
    stored = sum(weight.data.nbytes + weight.scale.nbytes for weight in (*layer.w13, layer.w2))
    assert sum(tensor.nbytes for tensor in SM90.prepare(layer).tensors()) <= 1.01 * stored


def test_update_keeps_the_family_or_refuses():
    narrow, wide = spanning(3), spanning(20)
    x, counts = one_hot_tokens(960), int32([960]).cuda()
    packed = SM90.prepare_weight(narrow)
    before = fp8moe.grouped_gemm(x, packed, counts)
    with pytest.raises(ValueError, match="span 20 octaves"):
        packed.update(wide)
    assert_same_bits(fp8moe.grouped_gemm(x, packed, counts), before)
    packed = SM90.prepare_weight(wide)
    packed.update(narrow)
    assert family_of(packed) is KernelFamily.SM90_WEIGHT_ONLY
    assert_same_bits(fp8moe.grouped_gemm(x, packed, counts), before)


@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("strategy", "hidden", "counts"),
    [
        (Forced(is_small_batch=1), 1280, [2, 1, 0]),
        (Forced(is_small_batch=0), 1280, [2, 1, 0]),
        (PLAIN, 1096, [170, 40, 9]),
        (SLAB_SCHEDULES["beside"], 1280, [112, 64, 20]),
        (SLAB_SCHEDULES["discard"], 1280, [200, 12, 3]),
    ],
    ids=["small-batch", "split", "plain", "beside", "discard"],
)
def test_a_short_call_on_each_path(strategy, hidden, counts):
    check_one_call(SM90, layer_for(len(counts), hidden, 168), strategy, counts)


@pytest.mark.racecheck
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
def test_a_short_call_with_sorted_input(id_dtype):
    layer = layer_for(3, 232, 168)
    x, weights, ids = batch_with([0, 270, 25], layer)
    y = forced(SM90.prepare(layer), SORTED)(x, weights, ids.to(id_dtype))
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), SM90.layer_bound)
