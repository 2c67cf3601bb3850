"""Where a call keeps its scratch."""

import itertools
import random

import pytest

# Experts, top-k, H and I.
LAYERS = [(64, 6, 2048, 1408), (160, 6, 5120, 192), (8, 2, 4096, 14336), (512, 10, 2048, 32), (2048, 32, 77, 88)]
TOKENS = [1, 2, 16, 17, 64, 65, 1000, 8192, 2**20]


def check_regions(native, starts, experts, top_k, hidden, intermediate, tokens, /, **own):
    rows = tokens * top_k
    tiles = native.max_token_tiles(rows, experts, 16)
    needs = {
        "counters": 4 * (native.READY_COUNTERS + tiles + -(-hidden // 256)),
        "tile_count": 4,
        "raster_groups": 16 * tiles,
        "row_of_pair": 4 * rows,
        "token_of_row": 4 * rows,
        "weight_of_row": 4 * rows,
        "most_rows": 4,
        "partials": 2 * native.SPLIT_ROWS * 256 * 4,
        **own,
        "expert_outputs": rows * -(-hidden // 8) * 16,
    }
    assert starts.pop("pair_intermediate") == starts["expert_outputs"]  # no call has both
    for name, following in itertools.pairwise(sorted(starts, key=starts.get)):
        assert starts[name] % 256 == 0
        assert starts[following] - starts[name] >= needs[name], name


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("layer", LAYERS)
def test_regions_are_aligned_and_hold_what_kernels_write(native, layer, tokens):
    experts, top_k, hidden, intermediate = layer
    groups, intermediate_groups = tokens * -(-hidden // 128), tokens * top_k * -(-intermediate // 128)
    starts = native.workspace(experts, hidden, intermediate, tokens, top_k, True)
    own = {"input": 128 * groups, "input_scale": 4 * groups, "intermediate": 128 * intermediate_groups}
    check_regions(native, starts, *layer, tokens, intermediate_scale=4 * intermediate_groups, **own)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("layer", [*LAYERS, (32, 4, 2880, 2880)])
def test_weight_only_regions_and_their_documented_bound(native, layer, tokens):
    experts, top_k, hidden, intermediate = layer
    rows, row_bytes, intermediate_row_bytes = tokens * top_k, -(-hidden // 8) * 16, -(-intermediate // 64) * 128
    starts = native.weight_only_workspace(experts, hidden, intermediate, tokens, top_k)
    check_regions(native, starts, *layer, tokens, input=tokens * row_bytes, intermediate=rows * intermediate_row_bytes)
    bound = rows * (row_bytes + intermediate_row_bytes) + tokens * row_bytes + 32 * 2**20
    assert starts["end"] <= bound + 16 * max(rows - 10**6, 0)


@pytest.mark.parametrize(("experts", "top_k", "hidden", "intermediate"), LAYERS)
def test_a_workspace_serves_every_smaller_batch(native, experts, top_k, hidden, intermediate):
    batches = sorted({*TOKENS, *range(1, 300)})
    for sizes in (
        [native.workspace(experts, hidden, intermediate, tokens, top_k, True)["end"] for tokens in batches],
        [native.weight_only_workspace(experts, hidden, intermediate, tokens, top_k)["end"] for tokens in batches],
    ):
        assert sizes == sorted(sizes)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("experts", "top_k", "hidden", "intermediate"), LAYERS[:4])
def test_the_documented_bound(native, experts, top_k, hidden, intermediate, tokens):
    bound = tokens * top_k * (2 * hidden + 2 * intermediate) + 2 * tokens * hidden + 32 * 2**20
    assert native.workspace(experts, hidden, intermediate, tokens, top_k, True)["end"] <= bound


@pytest.mark.parametrize("intermediate", [8, 1408, 16448, 16456, 53248, 2**17, 2**18])
def test_every_small_batch_has_room_for_its_intermediate_rows(native, intermediate):
    for tokens, top_k in itertools.product(range(1, 17), range(1, 33)):
        for starts in (
            native.workspace(64, 2048, intermediate, tokens, top_k, True),
            native.weight_only_workspace(64, 2048, intermediate, tokens, top_k),
        ):
            room = starts["end"] - starts["pair_intermediate"]
            assert room >= tokens * top_k * 2 * intermediate or not native.fits_small_batch(top_k, intermediate, tokens)
            assert room <= max(8 * 2**20, 32 * 2 * intermediate)  # the expert outputs need less


@pytest.mark.parametrize("family", ["masked_workspace", "weight_only_masked_workspace", "w4a8_masked_workspace"])
@pytest.mark.parametrize(("experts", "_", "hidden", "intermediate"), [*LAYERS, (1, 1, 8, 8), (4, 8, 7168, 2048)])
def test_masked_calls_fit_what_workspace_bytes_promises(native, family, experts, _, hidden, intermediate):
    capacities = [*range(1, 300), 1024, 4096, 2**18]
    spaces = [getattr(native, family)(experts, hidden, intermediate, capacity) for capacity in capacities]
    for space in spaces:
        assert space["first_split_rows"] >= native.SPLIT_ROWS
        assert space["partial_bytes"] >= (native.SPLIT_ROWS + space["first_split_rows"]) * 256 * 4
        assert space["bytes"] <= space["routed_bytes"]
    for name in ("bytes", "routed_bytes"):
        sizes = [space[name] for space in spaces]
        assert sizes == sorted(sizes)


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (2880, 2880), (1000, 200), (320, 72), (77, 88)])
def test_expert_output_vectors_have_places_of_their_own(native, hidden, intermediate):
    offsets = native.expert_output_offsets(37, hidden, intermediate).flatten()
    starts = native.workspace(1, hidden, intermediate, 37, 1, False)
    assert len(set(offsets)) == len(offsets)
    assert not (offsets % 8).any()
    assert 0 <= offsets.min() <= 2 * (offsets.max() + 8) <= starts["end"] - starts["expert_outputs"]


@pytest.mark.parametrize("seed", range(40))
def test_sorted_input_stays_within_the_documented_bound(native, seed):
    rng = random.Random(seed)
    experts, top_k = rng.choice([1, 8, 128]), rng.choice([1, 2, 4, 8])
    hidden, intermediate = rng.choice([1000, 2880, 7168]), rng.choice([512, 1096, 2048, 2880, 14336])
    spaces = [native.w4a8_workspace(experts, hidden, intermediate, tokens, top_k) for tokens in TOKENS]
    assert [space["end"] for space in spaces] == sorted(space["end"] for space in spaces)
    for tokens, space in zip(TOKENS, spaces, strict=True):
        assert space["input_bytes"] >= max(tokens, space["sorted_rows"]) * -(-hidden // 128) * 128
        w8a8 = native.workspace(experts, hidden, intermediate, tokens, top_k, True)
        bound = tokens * top_k * (2 * hidden + 2 * intermediate) + 2 * tokens * hidden + 32 * 2**20
        assert space["end"] <= bound
        assert w8a8["end"] <= bound


def test_w8a8_has_room_for_a_padded_row_for_each_pair(native):
    starts, groups = native.workspace(8, 4096, 14336, 4000, 2, True), native.padded_row(8, 8000) * 4096 // 128
    assert starts["input_scale"] - starts["input"] >= 128 * groups
    assert starts["intermediate"] - starts["input_scale"] >= 4 * groups + 4 * 8000


@pytest.mark.parametrize("seed", range(10))
def test_padded_rows_keep_each_expert_apart_and_on_the_swizzles_grid(native, seed):
    counts = random.Random(seed).choices([0, 1, 7, 8, 9, 200], k=30)
    starts = [native.padded_row(expert, row) for expert, row in enumerate(itertools.accumulate(counts, initial=0))]
    assert all(start % 8 == 0 for start in starts)
    assert all(start + count <= following for start, count, following in zip(starts, counts, starts[1:], strict=False))
