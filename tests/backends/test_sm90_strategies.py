"""Forces each way in which sm90's W8A8 kernels can run a call, on layers small enough for the sanitizers."""

import pytest
import torch

import fp8moe
import oracle
from cases import (
    HALF_DTYPES,
    SM90,
    dirty,
    int32,
    random_batch,
    random_tokens,
    random_weight,
    run_fused,
)
from forcing import (
    PLAIN,
    SCHEDULES,
    SORTED,
    batch_with,
    check_one_call,
    check_small_batch,
    check_sorted_input,
    check_waves_in_one_workspace,
    forced,
    gpu_layer,
)
from fp8moe.backends.sm90.backend import Forced
from oracle import assert_close, assert_same_bits

pytestmark = pytest.mark.sm90

# Each side of the rows at which a tile borrows a stage, turns wide, and shares weights with the next one.
COUNTS = [0, 1, 32, 33, 64, 65, 128, 129, 192, 193, 256, 257, 330, 449]
# (H, I). Odd and even numbers of weight tiles, half blocks of K, half panels, and rows that are tiled or not.
SIZES = [(256, 128), (512, 384), (768, 256), (1000, 200), (320, 72), (2240, 320), (512, 40), (256, 184)]
# Against the same roundings in another order, the few values that fall the other way are all the error.
REORDERED = oracle.Bound(row=0.03, overall=0.012)


@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize(("hidden", "intermediate"), SIZES)
def test_schedules_give_the_same_bits(hidden, intermediate, kind, activation):
    layer = gpu_layer(len(COUNTS), hidden, intermediate, kind, activation=activation, biases=("w13", "w2"))
    experts, batch = SM90.prepare(layer), batch_with(COUNTS, layer)
    plain = forced(experts, PLAIN)(*batch)
    assert_close(plain, oracle.fused_moe(batch[0], layer, *batch[1:]), SM90.layer_bound)
    for name, strategy in {**SCHEDULES, "small tiles": PLAIN._replace(tile_rows=32)}.items():
        assert_same_bits(forced(experts, strategy)(*batch), plain, name)


@pytest.mark.parametrize("kind", ["fp8_block", "block64"])
@pytest.mark.parametrize(("hidden", "intermediate", "top_k"), [(256, 3072, 1), (1224, 3144, 2), (648, 3208, 8)])
def test_sorted_input_gives_the_same_bits(hidden, intermediate, top_k, kind):
    layer = gpu_layer(6, hidden, intermediate, kind)
    experts = SM90.prepare(layer)
    for schedule in (PLAIN, *SCHEDULES.values()):
        check_sorted_input(experts, layer, top_k, schedule)


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_sorted_input_where_both_gemms_split_wide_tiles(weight_on_input, cluster):
    layer = gpu_layer(2, 2048, 4096, "fp8_block")
    experts, batch = SM90.prepare(layer), batch_with([300, 200], layer)
    gathered = forced(experts, PLAIN._replace(cluster=cluster))(*batch, weight_on_input)
    assert_same_bits(forced(experts, SORTED._replace(cluster=cluster))(*batch, weight_on_input), gathered)
    whole = forced(SM90.prepare(layer, batch_invariant=True), PLAIN)(*batch, weight_on_input)
    assert_close(gathered, whole, REORDERED)


@pytest.mark.racecheck
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_a_short_call_with_half_panels(activation):
    """A pair multicasts them to a wide tile and a short one."""
    layer = gpu_layer(2, 256, 184, "fp8_block", activation=activation)
    x, weights, ids = batch_with([140, 70], layer)
    y = forced(SM90.prepare(layer), SCHEDULES["pairs"])(x, weights, ids)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), SM90.layer_bound)


@pytest.mark.racecheck
def test_a_short_call_with_more_wide_tiles_than_ctas():
    layer = gpu_layer(1, 256 * 18, 384, "fp8_channel")
    x, weights, ids = batch_with([1024], layer)
    y = forced(SM90.prepare(layer), SCHEDULES["pairs"])(x, weights, ids)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), SM90.layer_bound)


@pytest.mark.racecheck
def test_a_short_call_with_sorted_input_and_split_wide_tiles():
    layer = gpu_layer(2, 256, 4096, "fp8_block")
    x, weights, ids = batch_with([200, 25], layer)
    y = forced(SM90.prepare(layer), SORTED._replace(cluster=2))(x, weights, ids)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), SM90.layer_bound)


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 4096), (776, 4168), (2304, 4096)])
def test_long_wide_tiles_are_halved_under_every_schedule(hidden, intermediate, kind):
    layer = gpu_layer(len(COUNTS), hidden, intermediate, kind, biases=("w13", "w2"))
    experts, batch = SM90.prepare(layer), batch_with(COUNTS, layer)
    whole = forced(SM90.prepare(layer, batch_invariant=True), PLAIN)(*batch)
    assert_close(whole, oracle.fused_moe(batch[0], layer, *batch[1:]), SM90.layer_bound)
    for name, strategy in {**SCHEDULES, "plain": PLAIN}.items():
        halved = forced(experts, strategy)(*batch)
        assert_close(halved, whole, REORDERED, name)
        assert not torch.equal(halved, whole), name
        assert_same_bits(forced(experts, strategy)(*batch), halved, name)


@pytest.mark.parametrize("kind", ["fp8_block", "block64"])
@pytest.mark.parametrize(("tokens", "top_k"), [(5, 1), (40, 2), (64, 3), (300, 4), (901, 9), (130, 32)])
def test_the_combine_beside_the_layer(tokens, top_k, kind):
    """With split tiles, dropped ids and, in the second call, no work at all."""
    layer = gpu_layer(6, 1280, 1152, kind)
    experts = SM90.prepare(layer)
    x, weights, ids = random_batch(layer, tokens, top_k, device="cuda")
    ids[::3, 0] = -1
    plain, beside = forced(experts, PLAIN), forced(experts, SCHEDULES["beside"])
    assert_close(plain(x, weights, ids), oracle.fused_moe(x, layer, weights, ids), SM90.layer_bound)
    assert_same_bits(beside(x, weights, ids), plain(x, weights, ids))
    assert not beside(x, weights, torch.full_like(ids, -1)).any()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_many_waves_back_to_back_in_one_workspace(schedule):
    layer = gpu_layer(40, 1792, 384, "fp8_block")
    check_waves_in_one_workspace(SM90.prepare(layer), layer, SCHEDULES[schedule])


@pytest.mark.parametrize("kind", ["fp8_block", "block64"])
@pytest.mark.parametrize("rows", [12, 24, 40])
def test_results_on_their_way_out_leave_the_next_items_stages_alone(rows, kind):
    layer = gpu_layer(70, 1024, 256, kind)
    x, weights, ids = batch_with([rows] * layer.experts, layer)
    y = run_fused(SM90, SM90.prepare(layer), x, weights, ids)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), SM90.layer_bound)


@pytest.mark.parametrize(("n", "k"), [(256, 128), (600, 320), (1024, 1000)])
def test_pairs_in_a_grouped_gemm(n, k):
    weight, counts = random_weight(len(COUNTS), n, k, device="cuda"), int32(COUNTS).cuda()
    packed = SM90.prepare_weight(weight)
    x = fp8moe.quantize(random_tokens(sum(COUNTS), k, device="cuda"), "fp8_group")
    out = dirty((sum(COUNTS), n), torch.bfloat16, "cuda")
    descriptor = [*packed.descriptor(), *SCHEDULES["pairs"]]
    torch.ops.fp8moe.grouped_gemm(x.data, x.scale, packed.tensors(), descriptor, counts, out, None)
    assert_close(out, oracle.grouped_gemm(x, weight, counts), oracle.TIGHT)


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("kind", ["fp8_channel", "fp8_tensor"])
@pytest.mark.parametrize("hidden", [72, 512, 576, 2112, 4096, 7168, 9000, 16384, 16392])
def test_wide_tiles_at_any_depth(hidden, kind, cluster):
    """Rows take one warp to quantize, several, or more than a block has."""
    counts = [65, 3, 200, 129]
    layer = gpu_layer(len(counts), hidden, 136, kind, biases=("w13",))
    run = forced(SM90.prepare(layer), Forced(cluster=cluster))
    x, weights, ids = batch_with(counts, layer)
    x *= 2.0 ** torch.randint(-4, 4, (len(x), 1), device="cuda")
    for dtype, on_input in zip(HALF_DTYPES, (False, True), strict=True):
        expected = oracle.fused_moe(x.to(dtype), layer, weights, ids, weight_on_input=on_input)
        assert_close(run(x.to(dtype), weights, ids, on_input), expected, SM90.layer_bound)


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize(
    ("hidden", "intermediate", "activation"),
    [
        (72, 40, "silu"),  # fewer steps than a cluster has CTAs
        (1000, 200, "relu2"),
        (2240, 88, "swiglu_oai"),  # the first GEMM in clusters, and a half block
        (384, 2440, "gelu"),  # several tiles for each CTA
        (4100, 384, "silu"),  # the second GEMM in clusters of two
        (8200, 128, "relu2"),  # and alone
    ],
)
def test_the_small_batch_kernel_agrees_with_the_layer_kernel(hidden, intermediate, activation, kind):
    activation = fp8moe.Activation(activation, limit=7.0, alpha=1.702) if activation == "swiglu_oai" else activation
    layer = gpu_layer(9, hidden, intermediate, kind, activation=activation, biases=("w13", "w2"))
    experts = SM90.prepare(layer)
    small_batch, planned = forced(experts, Forced(is_small_batch=1)), forced(experts, PLAIN)
    for case, (tokens, top_k) in enumerate([(1, 1), (1, 8), (1, 32), (2, 3), (3, 10), (4, 1), (4, 8)]):
        x, weights, ids = random_batch(layer, tokens, top_k, dtype=HALF_DTYPES[case % 2], device="cuda")
        ids[-1, 1::4], weights[-1, 1::4] = layer.experts, torch.nan
        x = fp8moe.quantize(x, "fp8_group") if case % 3 == 2 else x
        on_input = case >= 5
        y, label = small_batch(x, weights, ids, on_input), f"{tokens} tokens, top {top_k}"
        assert_close(y, oracle.fused_moe(x, layer, weights, ids, weight_on_input=on_input), SM90.layer_bound, label)
        assert_close(y, planned(x, weights, ids, on_input).double(), REORDERED, label)


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(128, 128), (2304, 192), (320, 1280), (1152, 2432)])
def test_the_small_batch_kernel_without_a_bias(hidden, intermediate, kind):
    """A GEMM with no half block then takes the loop for plain weights."""
    check_small_batch(SM90, gpu_layer(9, hidden, intermediate, kind))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_token_changes_no_other_in_its_team(poison):
    layer = gpu_layer(4, 320, 192, "fp8_channel")
    experts = SM90.prepare(layer)
    x, weights, _ = random_batch(layer, 4, 2, device="cuda")
    ids = int32([[0, 1], [1, 2], [-1, -1], [1, 1]])
    clean = run_fused(SM90, experts, x, weights, ids)
    x[1, 5] = x[2, 7] = poison
    y = run_fused(SM90, experts, x, weights, ids)
    assert_same_bits(y[[0, 2, 3]], clean[[0, 2, 3]])
    assert not y[2].any()
    assert not y[1].isfinite().any()


@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("strategy", "counts"),
    [
        (Forced(is_small_batch=1), [2, 1, 0]),
        (Forced(is_small_batch=0), [2, 1, 0]),
        (PLAIN, [140, 40, 20]),
        (SCHEDULES["beside"], [140, 40, 20]),
        (Forced(cluster=2), [200, 40, 140]),
    ],
    ids=["small-batch", "split", "plain", "beside", "pairs"],
)
def test_a_short_call_on_each_path(strategy, counts):
    check_one_call(SM90, gpu_layer(len(counts), 1792, 384, "fp8_channel"), strategy, counts)


def test_a_strategy_of_the_wrong_length_is_refused():
    layer = gpu_layer(2, 128, 128, "fp8_block")
    with pytest.raises((ValueError, RuntimeError), match="descriptor"):
        forced(SM90.prepare(layer), [1, 2])(*batch_with([1, 1], layer))


@pytest.mark.parametrize(
    ("intermediate", "counts"),
    [
        pytest.param(128, [129, 70, 3], marks=pytest.mark.racecheck, id="wide tiles in pairs"),
        pytest.param(384, [300, 0, 65], id="a spare CTA"),
        pytest.param(384, [100, 1, 65], id="wide tiles alone"),
        pytest.param(384, [64, 17, 0], id="half-wide and swap-AB"),
        pytest.param(384, [2, 16, 9], id="the smallest tiles"),
        pytest.param(3072, [200, 140, 190], id="only the last wave"),
    ],
)
def test_a_masked_layer_splits_k_by_its_counts(intermediate, counts):
    layer, counts = gpu_layer(3, 2048, intermediate, "fp8_block"), int32(counts).cuda()
    experts, x = SM90.prepare(layer), random_tokens(3, 320, 2048, device="cuda")
    workspace = dirty(experts.workspace_bytes(3 * 320, 1), torch.uint8, "cuda")
    y = fp8moe.masked_moe(x, experts, counts, workspace=workspace)
    assert_close(y, oracle.masked_moe(x, layer, counts), SM90.layer_bound)
    assert_same_bits(fp8moe.masked_moe(x, experts, counts, workspace=workspace), y)
    whole = fp8moe.masked_moe(x, SM90.prepare(layer, batch_invariant=True), counts)
    assert_close(y, whole.double(), REORDERED)
