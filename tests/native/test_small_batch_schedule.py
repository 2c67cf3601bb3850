"""How the small-batch kernels share out a GEMM."""

import collections
import itertools
import random

import pytest


def check_blocks(gemm, cluster, blocks, tiles, expert_groups, k_blocks):
    everything = itertools.product(range(tiles), range(expert_groups), range(k_blocks))
    assert sorted(tuple(block[1:]) for block in blocks) == list(everything)
    owners, sums_of_cta = collections.defaultdict(set), collections.defaultdict(set)
    for cta, tile, expert_group, _ in blocks:
        one_sum = (tile, expert_group) if gemm == 0 else tile
        owners[one_sum].add(cta // cluster)
        sums_of_cta[cta].add(one_sum)
    assert all(len(clusters) == 1 for clusters in owners.values())
    assert cluster == 1 or all(len(sums) == 1 for sums in sums_of_cta.values())  # a cluster can join only once


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("gemm", [0, 1])
def test_each_block_is_multiplied_once_within_one_cluster(native, gemm, seed):
    rng = random.Random(seed)
    matrix = native.MatrixLayout(rng.choice([8, 40, 192, 1000, 2048, 5120]), rng.choice([8, 128, 192, 1408]))
    gated, pairs = gemm == 0 and rng.random() < 0.7, rng.choice([1, 2, 6, 32])
    expert_groups = rng.choice([0, 1, pairs, rng.randint(0, pairs)])
    layout = native.WeightLayout(matrix, gated)
    cluster, blocks = native.small_batch_blocks(gemm, layout, pairs, expert_groups, rng.choice([1, 114, 132]))

    tiles = -(-matrix.rows // (32 if gated else 64))
    check_blocks(gemm, cluster, blocks, tiles, expert_groups, matrix.k_blocks())


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("gemm", [0, 1])
def test_the_same_for_the_weight_only_kernel(native, gemm, seed):
    rng = random.Random(seed)
    slabs, chunks, pairs = rng.choice([1, 3, 12, 50, 64, 300]), rng.choice([1, 3, 8, 22]), rng.choice([1, 2, 6, 32])
    expert_groups = rng.choice([0, 1, pairs, rng.randint(0, pairs)])
    cluster, blocks = native.weight_only_small_batch_blocks(
        gemm, slabs, chunks, pairs, expert_groups, rng.choice([1, 114, 132])
    )
    check_blocks(gemm, cluster, blocks, slabs, expert_groups, chunks)


@pytest.mark.parametrize("gemm", [0, 1])
@pytest.mark.parametrize(("pairs", "expert_groups"), [(33, 33), (128, 0), (160, 3), (160, 131), (255, 255)])
@pytest.mark.parametrize(("tiles", "k_blocks"), [(1, 1), (3, 5), (40, 3), (140, 2)])
def test_the_same_with_the_most_pairs(native, gemm, pairs, expert_groups, tiles, k_blocks):
    layout = native.WeightLayout(native.MatrixLayout(64 * tiles, 128 * k_blocks), False)
    for cluster, blocks in (
        native.small_batch_blocks(gemm, layout, pairs, expert_groups, 132),
        native.weight_only_small_batch_blocks(gemm, tiles, k_blocks, pairs, expert_groups, 132),
    ):
        check_blocks(gemm, cluster, blocks, tiles, expert_groups, k_blocks)


@pytest.mark.parametrize("seed", range(200))
def test_a_weight_only_segment_finds_its_own_sums_and_no_others(native, seed):
    rng = random.Random(seed)
    slabs, chunks, pairs = rng.choice([1, 12, 103, 896]), rng.choice([1, 2, 7, 45, 112]), rng.choice([1, 3, 32, 255])
    expert_groups, multiprocessors = rng.choice([pairs, rng.randint(0, pairs)]), rng.choice([1, 114, 132])
    written, read = native.weight_only_small_batch_sums(
        slabs, chunks, pairs, expert_groups, multiprocessors, rng.choice([0, rng.randrange(1000)])
    )
    assert all(place in read for place in written)
    columns = [column + member for _, _, column in read for member in range(4)]
    assert len(set(columns)) == len(columns)
    assert all(0 <= column < native.SUM_COLUMNS for column in columns)


def test_a_tokens_seats_are_the_fewest_that_hold_it_within_one_warp(native):
    for top_k in range(1, 33):
        assert 1 << native.log2_seats_for(top_k) == min(seats for seats in (1, 2, 4, 8, 16, 32) if seats >= top_k)


@pytest.mark.parametrize(("intermediate", "most_pairs"), [(8, 255), (16384, 255), (32768, 128), (2**18, 32)])
def test_the_limits_of_a_small_batch(native, intermediate, most_pairs):
    """A token is a bit of 16, its seats are threads of 256, and a pair is a byte other than 255."""
    for tokens, top_k in itertools.product([*range(1, 19), 256, 2**26], range(1, 33)):
        fits = tokens <= (16 if top_k <= 16 else 8) and tokens * top_k <= most_pairs
        assert native.fits_small_batch(top_k, intermediate, tokens) == fits, (tokens, top_k)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 132, 448, 2**16 + 1, 2**31 - 1])
def test_division_by_multiplying(native, divisor):
    multiples = [divisor * quotient for quotient in (1, 2, (2**32 - 3) // divisor)]
    for dividend in {0, 2**32 - 2, *(value + step for value in multiples for step in (-1, 0))}:
        assert native.divide(dividend, divisor) == divmod(dividend, divisor)
