"""How the direct kernel shares out a GEMM."""

import collections
import itertools
import random

import pytest


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("gemm", [0, 1])
def test_each_block_is_multiplied_once_within_one_cluster(native, gemm, seed):
    rng = random.Random(seed)
    matrix = native.MatrixLayout(rng.choice([8, 40, 192, 1000, 2048, 5120]), rng.choice([8, 128, 192, 1408]))
    gated, pairs = gemm == 0 and rng.random() < 0.7, rng.choice([1, 2, 6, 32])
    teams = rng.choice([0, 1, pairs, rng.randint(0, pairs)])
    layout = native.WeightLayout(matrix, gated)
    cluster, blocks = native.direct_blocks(gemm, layout, pairs, teams, rng.choice([1, 114, 132]))

    tiles = -(-matrix.rows // (32 if gated else 64))
    everything = itertools.product(range(tiles), range(teams), range(matrix.k_blocks()))
    assert sorted(tuple(block[1:]) for block in blocks) == list(everything)
    owners, sums_of_cta = collections.defaultdict(set), collections.defaultdict(set)
    for cta, tile, team, _ in blocks:
        one_sum = (tile, team) if gemm == 0 else tile
        owners[one_sum].add(cta // cluster)
        sums_of_cta[cta].add(one_sum)
    assert all(len(clusters) == 1 for clusters in owners.values())
    assert cluster == 1 or all(len(sums) == 1 for sums in sums_of_cta.values())  # a cluster can join only once


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 132, 448, 2**16 + 1, 2**31 - 1])
def test_division_by_multiplying(native, divisor):
    multiples = [divisor * quotient for quotient in (1, 2, (2**32 - 3) // divisor)]
    for dividend in {0, 2**32 - 2, *(value + step for value in multiples for step in (-1, 0))}:
        assert native.divide(dividend, divisor) == divmod(dividend, divisor)
