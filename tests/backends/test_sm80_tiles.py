"""Forces every path through sm80's kernels, for each decoder and both 16-bit types.

The host picks a tile by the mean rows of an expert, dropped ids included, and each warp then takes the fewest blocks of
8 tokens that hold its rows.
"""

import pytest
import torch

import fp8moe
import oracle
from calls import EACH_KERNEL, check_fused, check_gemm, check_masked, check_series, shuffled_ids
from cases import DECODERS, HALF_DTYPES, SM80, int32, random_batch, random_layer, random_tokens, random_weight
from oracle import assert_same_bits
from sm80_cases import (
    BLOCK_COUNTS,
    EDGES,
    FEW_ROWS,
    LONG_K,
    ROUNDS,
    ROUNDS_ON_TILES,
    SHORT_CALLS,
    SHORT_RUNS,
    SPARSE,
    SPLITS,
    dropped_ids,
)


@pytest.fixture
def target(weight_only_target):
    return weight_only_target


@pytest.fixture(params=[None, 99], ids=["all", "99KB"])
def shared_kb(request, limit_shared_memory):
    """With all of this GPU's shared memory, and with the least that the back end runs in."""
    if request.param:
        limit_shared_memory(request.param)


def layer_for(decoder, experts, hidden, intermediate, **options):
    """Gate and up have their own scales, or a block grid's edges could fall inside slabs and change the decoder."""
    return random_layer(experts, hidden, intermediate, decoder, pair=True, **options)


def check_on_tile(tile, decoder, case, device="cpu"):
    layer = layer_for(decoder, len(case.calls[0]), case.hidden, case.intermediate, biases=("w13", "w2"), device=device)
    experts = SM80.prepare(layer)
    calls = [[dropped_ids(tile, counts), *counts] for counts in case.calls]
    ids = torch.cat([shuffled_ids(counts) for counts in calls]) - 1
    x, weights, _ = random_batch(layer, len(ids), 1, device=device)
    expected = oracle.fused_moe(x, layer, weights, ids)

    def run(_, x, weights, ids):
        return fp8moe.fused_moe(x, experts, weights, ids)

    check_series(calls, run, SM80.put((x, weights, ids)), expected, SM80.layer_bound)


@pytest.mark.sm80
@pytest.mark.parametrize("tile", BLOCK_COUNTS)
@pytest.mark.parametrize("decoder", DECODERS)
def test_every_block_count_and_evened_tiles(shared_kb, decoder, tile):
    case = BLOCK_COUNTS[tile]
    check_on_tile(tile, decoder, case)
    check_gemm(SM80, random_weight(len(case.calls[0]), 72, case.hidden, decoder), case.calls)


@pytest.mark.sm80
@pytest.mark.parametrize("decoder", DECODERS)
def test_every_block_count_when_masked(shared_kb, decoder):
    calls = [EDGES[first : first + 3] for first in range(0, len(EDGES) - 2, 2)]
    check_masked(SM80, layer_for(decoder, 3, 136, 40), calls)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(("n", "k"), [(257, 64), (320, 2), (339, 128), (384, 178), (391, 250), (448, 392), (479, 650)])
def test_slabs_and_chunks_of_a_gemm(target, n, k, decoder):
    """An item has 8 slabs of 32 rows, and 1 to 7 are left over. K is shorter and longer than the pipeline."""
    check_gemm(target, random_weight(4, n, k, decoder), EACH_KERNEL)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(
    ("hidden", "intermediate"),
    [(128, 130), (62, 160), (90, 40), (30, 64), (150, 202), (192, 88), (730, 106), (72, 582)],
)
def test_slabs_and_chunks_of_a_layer(target, hidden, intermediate, decoder):
    """The same for both GEMMs. A gated slab covers 16 of the intermediate size."""
    check_fused(target, layer_for(decoder, 4, hidden, intermediate), EACH_KERNEL)


@pytest.mark.parametrize("decoder", [*DECODERS, "block64", "block32"])
@pytest.mark.parametrize("k", [2048, LONG_K])
def test_splitting_k_in_a_gemm(target, k, decoder):
    check_gemm(target, random_weight(4, 150, k, decoder), FEW_ROWS)


@pytest.mark.sm80
@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("gemm", SPLITS)
def test_splitting_k_in_a_layer(gemm, decoder):
    case = SPLITS[gemm]
    check_on_tile("narrow", decoder, case)
    check_masked(SM80, layer_for(decoder, 4, case.hidden, case.intermediate, biases=("w13", "w2")), case.calls[-4:])


@pytest.mark.sm80
@pytest.mark.parametrize("tile", ["medium", "wide"])
@pytest.mark.parametrize("decoder", DECODERS)
def test_few_rows_among_many_dropped_ids(shared_kb, decoder, tile):
    check_on_tile(tile, decoder, SPARSE)


@pytest.mark.sm80
@pytest.mark.parametrize(("name", "tile"), ROUNDS_ON_TILES)
@pytest.mark.parametrize("decoder", DECODERS)
def test_rounds_and_tails(decoder, name, tile, limit_shared_memory):
    if tile == "wide":
        limit_shared_memory(99)
    check_on_tile(tile, decoder, ROUNDS[name], SM80.device)


@pytest.mark.sm80
@pytest.mark.large
@pytest.mark.parametrize("decoder", DECODERS)
def test_many_items_for_each_cta(decoder):
    """A CTA's items differ in their rows, and so in their length."""
    layer = layer_for(decoder, 112, 2600, 1400, device=SM80.device)
    check_fused(SM80, layer, [torch.randint(2 * mean + 1, (112,)).tolist() for mean in (1, 5, 30, 200)])


@pytest.mark.sm80
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("decoder", DECODERS)
def test_batch_invariance_across_tiles_and_block_counts(decoder, dtype, limit_shared_memory):
    layer = layer_for(decoder, 8, 1096, 1032, biases=("w13", "w2"), device=SM80.device)
    x, weights, _ = random_batch(layer, 8 * 140, 1, dtype=dtype, device=SM80.device)
    ids = torch.full(weights.shape, 5, device=SM80.device)
    experts = SM80.prepare(layer, batch_invariant=True)
    whole = fp8moe.fused_moe(x, experts, weights, ids)
    assert whole.isfinite().all() and whole.any(1).all()

    limit_shared_memory(99)
    for name, prepared in {"all": experts, "99 KB": SM80.prepare(layer, batch_invariant=True)}.items():
        # The host counts slots that name no expert too, so they choose the tile while `rows` chooses the blocks.
        for tokens in (1, 4, 8, 16, 32, 8 * 30, 8 * 140):
            for rows in (rows for rows in EDGES if rows <= tokens):
                some = ids[:tokens].clone()
                some[:-rows] = -1
                y = fp8moe.fused_moe(x[:tokens], prepared, weights[:tokens], some)
                assert_same_bits(y[-rows:], whole[tokens - rows : tokens], f"{name}: {rows} of {tokens} tokens")


@pytest.mark.parametrize("decoder", DECODERS)
def test_batch_invariance_when_masked(target, decoder):
    experts = target.prepare(layer_for(decoder, 2, LONG_K, 40), batch_invariant=True)
    x = target.put(random_tokens(2, 70, LONG_K))
    whole = fp8moe.masked_moe(x, experts, target.put(int32([70, 70])))
    for rows in (1, 8, 16, 32):
        y = fp8moe.masked_moe(x[:, :rows], experts, target.put(int32([rows, rows])))
        assert_same_bits(y, whole[:, :rows], f"{rows} rows")


@pytest.mark.sm80
@pytest.mark.racecheck
@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("name", SHORT_CALLS)
def test_one_short_call(name, decoder, limit_shared_memory):
    limit_shared_memory(99)
    tile, case = SHORT_CALLS[name]
    check_on_tile(tile, decoder, case)


@pytest.mark.sm80
@pytest.mark.racecheck
@pytest.mark.parametrize("tile", SHORT_RUNS)
def test_one_call_with_rounds_and_several_items_for_each_cta(tile, limit_shared_memory):
    limit_shared_memory(99)
    check_on_tile(tile, *SHORT_RUNS[tile])
