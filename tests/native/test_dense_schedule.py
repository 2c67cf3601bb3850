"""The dense kernels' schedules cover each product once, stay within their buffers, and fill the GPU."""

import collections
import itertools
import math
import random

import pytest

AUTO = (-1, -1, -1, -1)
GPC_SMS = (16, 16, 16, 16, 16, 16, 18, 18)
SMS = sum(GPC_SMS)
ROOM = [0, *(sum(sms // size for sms in GPC_SMS) for size in range(1, 17))]
# The columns of a tile and the depth of a block.
FAMILIES = {"w8a8": (128, 128), "fine": (128, 128), "weight_only": (256, 64)}
A100_SMS, A10_SMS = 108, 72
PROJECTIONS = [(2048, 2048), (2048, 10944), (4096, 14336), (5120, 2048), (7168, 7168), (24576, 1536)]


def random_calls():
    """Tokens, N, K, and what is forced."""
    rng = random.Random(0)
    for _ in range(300):
        tokens, rows, depth = (int(2 ** rng.uniform(0, most)) for most in (9, 14, 14))
        forced = (1, rng.choice([-1, 1, 8, 24, 64]), rng.randint(-1, 40), rng.randint(-1, 4))
        yield tokens, rows, depth, rng.choice([(1, -1, -1, -1), forced])


def assert_tiles_exactly(spans, end):
    edges = [0, *itertools.chain.from_iterable(sorted(spans)), end]
    assert edges[::2] == edges[1::2] and all(first < last for first, last in spans)


def assert_covers(items, tokens, column_tiles, blocks):
    along_k = collections.defaultdict(list)
    for first_row, rows, column_tile, _, begin, end in items:
        along_k[(first_row, first_row + rows), column_tile].append((begin, end))
    token_spans = {span for span, _ in along_k}
    assert_tiles_exactly(token_spans, tokens)
    assert set(along_k) == set(itertools.product(token_spans, range(column_tiles)))
    for spans in along_k.values():
        assert_tiles_exactly(spans, blocks)


@pytest.mark.parametrize("family", FAMILIES)
def test_sm90_covers_every_product_once_with_a_cluster_for_each_tile(native, family):
    width, block = FAMILIES[family]
    for tokens, rows, depth, forced in random_calls():
        tile_rows, items = native.dense.sm90(family, tokens, rows, depth, ROOM, forced)
        assert_covers(items, tokens, math.ceil(rows / width), math.ceil(depth / block))
        assert max(item[1] for item in items) <= tile_rows <= (64 if family == "fine" else 128)
        splits = 1 + max(item[3] for item in items)
        assert splits <= 16
        for cta, item in enumerate(items):
            assert item[3] == cta % splits and item[:3] == items[cta - item[3]][:3]
        assert forced[2] >= 0 or splits == 1 or len(items) // splits <= ROOM[splits]


@pytest.mark.parametrize("width", [96, 128, 160, 192, 256])
def test_persistent_pairs_take_each_tile_once_and_share_a_side(native, width):
    rng = random.Random(width)
    for _ in range(100):
        tokens, rows, depth = (int(2 ** rng.uniform(0, most)) for most in (14, 13, 17))
        _, pairs = native.dense.persistent(tokens, rows, depth, rng.choice([1, 7, 66]), width)
        items = [*itertools.chain.from_iterable(pairs)]
        assert all(pairs)
        assert {(item[2] - item[0], item[3] - item[1]) for item in items} in ({(128, 0)}, {(0, width)})
        tiles = [tile for item in items for tile in (item[:2], item[2:]) if tile[0] < tokens and tile[1] < rows]
        assert sorted(tiles) == [*map(list, itertools.product(range(0, tokens, 128), range(0, rows, width)))]


@pytest.mark.parametrize(("rows", "depth"), PROJECTIONS)
def test_persistent_tiles_waste_little_of_their_last_round(native, rows, depth):
    assert native.dense.persistent(16, rows, depth, SMS // 2, -1) is None
    assert native.dense.persistent(4096, rows, depth, 0, -1) is None  # a slice of a GPU with no room for a pair
    for tokens in range(1024, 8192, 128):
        width, pairs = native.dense.persistent(tokens, rows, depth, SMS // 2, -1)
        assert tokens * rows / (SMS * len(pairs[0]) * 128 * width) > 0.7, tokens


@pytest.mark.parametrize("sms", [A100_SMS, A10_SMS])
def test_sm80_covers_every_product_once_within_its_buffers(native, sms):
    for tokens, rows, depth, forced in random_calls():
        parts, partial_floats, items = native.dense.sm80(tokens, rows, depth, sms, forced)
        slabs, chunks = math.ceil(rows / 32), math.ceil(depth / 64)
        inside = [(*item[:5], min(item[5], chunks)) for item in items if item[2] < slabs and item[4] < chunks]
        assert_covers(inside, tokens, slabs, chunks)
        assert all(item[4] % 2 == 0 for item in items), "a part must start where a block of scales does"
        assert max(item[1] for item in items) <= (64 if parts == 1 else 32 // parts)
        splits = 1 + max(item[3] for item in items)
        assert splits == 1 or splits * tokens * math.ceil(rows / 8) * 8 <= partial_floats


@pytest.mark.parametrize(("rows", "depth"), PROJECTIONS)
def test_one_token_has_at_least_half_the_sms(native, rows, depth):
    """On sm90 the smallest weight takes a little fewer: a larger cluster takes longer to add up its parts."""
    share = 0.4 if (rows, depth) == (2048, 2048) else 0.5
    for family in FAMILIES:
        assert len(native.dense.sm90(family, 1, rows, depth, ROOM, AUTO)[1]) >= SMS * share
    assert len(native.dense.sm80(1, rows, depth, A100_SMS, AUTO)[2]) / native.sm80.WARPS >= A100_SMS / 2


@pytest.mark.parametrize(("sm90_tokens", "sm80_tokens"), [(4096, 8192), (2**31 - 1, 2**31 - 1)])
def test_large_calls_go_to_the_layer_kernels(native, sm90_tokens, sm80_tokens):
    assert all(native.dense.sm90(family, sm90_tokens, 4096, 4096, ROOM, AUTO) is None for family in FAMILIES)
    assert native.dense.sm80(sm80_tokens, 4096, 4096, A100_SMS, AUTO) is None
