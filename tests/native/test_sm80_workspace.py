"""Where an sm80 call keeps its scratch."""

import itertools

import pytest

# Experts, top-k, H and I.
LAYERS = [(64, 6, 2048, 1408), (160, 6, 5120, 192), (8, 2, 4096, 14336), (512, 10, 2048, 32), (2048, 32, 77, 88)]
TOKENS = [1, 2, 16, 17, 64, 65, 1000, 8192, 2**20]
FLAGS = list(itertools.product([False, True], repeat=2))

pytestmark = pytest.mark.parametrize(("experts", "top_k", "hidden", "intermediate"), LAYERS)


@pytest.mark.parametrize(("routes", "converts_input"), FLAGS)
def test_regions_are_aligned_and_hold_what_kernels_write(
    native, experts, top_k, hidden, intermediate, routes, converts_input
):
    tile_rows = min(native.sm80.tile(tile).rows for tile in native.sm80.TILES)
    for tokens in TOKENS:
        starts = vars(native.sm80.workspace(experts, hidden, intermediate, tokens, top_k, routes, converts_input))
        rows, row_bytes = tokens * top_k, -(-hidden // 8) * 16
        tiles = native.max_token_tiles(rows, experts, tile_rows)
        needs = {
            "counters": 4 * (native.sm80.READY_COUNTERS + tiles),
            "tile_count": 4,
            "most_rows": 4,
            "raster_groups": 16 * tiles,
            "row_of_pair": routes * 4 * rows,
            "token_of_row": routes * 4 * rows,
            "weight_of_row": routes * 4 * rows,
            "input": converts_input * tokens * row_bytes,
            "intermediate": rows * -(-intermediate // 16) * 32,
            "expert_outputs": routes * rows * row_bytes,
            "end": 0,
        }
        assert all(0 <= start <= starts["end"] and start % 256 == 0 for start in starts.values())
        for name, following in itertools.pairwise(sorted(starts, key=lambda name: (starts[name], needs[name]))):
            assert starts[following] - starts[name] >= needs[name], (name, tokens)


def test_the_size_that_is_asked_for_serves_every_smaller_call(native, experts, top_k, hidden, intermediate):
    largest = 0
    for tokens in TOKENS:
        sizes = {
            flags: native.sm80.workspace(experts, hidden, intermediate, tokens, top_k, *flags).end for flags in FLAGS
        }
        largest = max(largest, *sizes.values())
        assert sizes[True, True] == largest


def test_the_documented_bound(native, experts, top_k, hidden, intermediate):
    """Its constant pays for routing tables and padding, which outgrow it when there are millions of pairs."""
    tokens = 2**19 // top_k
    bound = tokens * top_k * (2 * hidden + 2 * intermediate) + 2 * tokens * hidden + 32 * 2**20
    assert native.sm80.workspace(experts, hidden, intermediate, tokens, top_k, True, True).end <= bound


def test_a_bound_for_any_batch(native, experts, top_k, hidden, intermediate):
    padded_hidden, padded_intermediate = hidden + -hidden % 8, intermediate + -intermediate % 16
    for tokens in [*TOKENS, (2**31 - 1) // top_k]:
        per_pair = 2 * padded_hidden + 2 * padded_intermediate + 16
        bound = tokens * top_k * per_pair + 2 * tokens * padded_hidden + 64 * 1024
        assert native.sm80.workspace(experts, hidden, intermediate, tokens, top_k, True, True).end <= bound, tokens
