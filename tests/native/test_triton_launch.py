"""Which tile a call of the Triton back end takes, and where it keeps its scratch."""

import itertools

import pytest

from fp8moe.backends.triton.variants import LARGE, MEDIUM, SMALL
from fp8moe.prepare.self_check import _CROWD, _MEAN_ROWS

TILES = [SMALL, MEDIUM, LARGE]
# Experts, top-k, H and I.
LAYERS = [(64, 6, 2048, 1408), (160, 6, 5120, 192), (8, 2, 4096, 14336), (2048, 32, 77, 88)]


def test_the_tile_holds_nearly_every_experts_rows(native):
    chosen = [native.triton.choose_tile(TILES, mean, 10**6) for mean in (0.1, 12, 13, 56, 57, 5000)]
    assert chosen == [SMALL, SMALL, MEDIUM, MEDIUM, LARGE, LARGE]
    assert native.triton.choose_tile(TILES, 16, 16) == SMALL
    assert native.triton.choose_tile([MEDIUM], 1, 1) == native.triton.choose_tile(TILES[:2], 5000, 5000) == MEDIUM


def test_a_probe_reaches_every_tile(native):
    assert {native.triton.choose_tile(TILES, mean, _CROWD) for mean in _MEAN_ROWS} == set(TILES)


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize("tokens", [1, 17, 1000, 2**20])
@pytest.mark.parametrize(("experts", "top_k", "hidden", "intermediate"), LAYERS)
def test_regions_hold_what_kernels_write_within_the_documented_bound(
    native, experts, top_k, hidden, intermediate, tokens, is_staged
):
    starts, rows = native.triton.workspace(experts, hidden, intermediate, tokens, top_k, is_staged), tokens * top_k
    h, i = (-(-size // 128) * 128 for size in (hidden, intermediate))
    needs = {
        "partials": native.triton.MAX_PROGRAMS * SMALL * 256 * 4,
        "input": tokens * h,
        "input_scales": tokens * h // 16,
        "input_factors": tokens * 4,
        "intermediate": rows * i,
        "intermediate_scales": rows * i // 16,
        "intermediate_factors": rows * 4,
        "halves": rows * -(-max(hidden, is_staged * intermediate) // 8) * 16,
    }
    for name, following in itertools.pairwise(sorted(starts, key=starts.get)):
        assert starts[name] % 256 == 0 and starts[following] - starts[name] >= needs[name], name
    assert starts["end"] <= rows * (2 * max(h, is_staged * i) + 2 * i) + 2 * tokens * h + 32 * 2**20
