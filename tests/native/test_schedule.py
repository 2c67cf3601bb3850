"""The layer kernel's work indices."""

import collections
import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest
from schedules import check_prerequisites

UNKNOWN = 2**31 - 1  # an expert's most rows, outside the masked layout


class Case(NamedTuple):
    family: str
    counts: list[int]
    shapes: tuple[tuple[int, int], tuple[int, int]]  # each GEMM's weight tiles and blocks of K
    tile_rows: int
    splits_k: bool
    works_in_pairs: bool
    rooms: tuple[int, int]  # each GEMM's rows of partial sums
    with_spares: list  # each work index's item, for both CTAs of a pair

    @property
    def works(self):
        return [work for work in self.with_spares if not work.is_spare]

    def blocks_of(self, work):
        blocks = 2 if self.family == "four_bit_schedule" and work.rows <= 32 else 1
        assert 0 <= work.k_begin < work.k_end <= -(-self.shapes[work.gemm][1] // blocks)
        return slice(blocks * work.k_begin, blocks * work.k_end)


def routed_case(native, seed):
    rng = random.Random(seed)
    largest = rng.choice([1, 16, 64, 300, 7000])
    counts = [rng.choice([0, 1, largest, rng.randint(0, largest)]) for _ in range(rng.choice([1, 3, 20]))]
    counts[0] += 1
    first, second = [(rng.choice([1, 2, 7]), rng.choice([1, 3, 8, 17, 56])) for _ in range(2)]
    if rng.random() < 0.2:
        first = (0, 0)
    splits_k = largest <= 300 and rng.random() < 0.8  # repeated ids can give an expert more rows than was planned for
    tile_rows = rng.choice([16, 64] if splits_k else [64, 128, 128, 128])
    splits_k |= seed < 90 and second[1] == 56  # W8A8 splits long items of any rows
    cluster = 2 if tile_rows == 128 and rng.random() < 0.6 else 1
    leaving = rng.choice([0, 5]) if cluster == 1 else 0
    ctas = rng.choice([16, 114, 132, 500])
    family = "schedule"
    if seed >= 90:
        family, cluster = "weight_only_schedule", 1
        tile_rows = tile_rows if splits_k else rng.choice([48, 160, 160])
    works = getattr(native, family)(counts, first, second, tile_rows, ctas, splits_k, cluster, leaving)
    return Case(family, counts, (first, second), tile_rows, splits_k, cluster == 2, (native.SPLIT_ROWS,) * 2, works)


def masked_case(native, seed):
    """The tiles are chosen for a capacity, and the scheduler learns how much of it is used."""
    rng = random.Random(seed)
    family, tile_sizes = [
        ("schedule", [128]),
        ("schedule", [16, 32, 64, 128]),
        ("weight_only_schedule", [48, 64, 160]),
        ("four_bit_schedule", [32, 64, 160]),
        ("w4a8_schedule", [64, 112]),
    ][seed % 5]
    sizes = [1, 16, 17, 32, 33, 48, 64, 65, 128, 129, 256, 300]
    largest = sizes[seed // 5 % len(sizes)]
    counts = [largest, *(rng.choice([0, 1, largest, rng.randint(0, largest)]) for _ in range(rng.choice([0, 3, 15])))]
    rng.shuffle(counts)
    shapes = tuple((rng.choice([1, 2, 7, 16]), rng.choice([1, 8, 17, 56, 113])) for _ in range(2))
    tile_rows, ctas, splits_k = rng.choice(tile_sizes), rng.choice([16, 132, 264, 1000]), rng.random() < 0.9
    cluster = 2 if family == "schedule" and tile_rows == 128 and rng.random() < 0.8 else 1
    most_rows = rng.choice([largest, largest, largest, largest + 1, 2 * largest, UNKNOWN])
    rooms = rng.choice([1, 2, 6]) * native.SPLIT_ROWS, native.SPLIT_ROWS
    works = getattr(native, family)(counts, *shapes, tile_rows, ctas, splits_k, cluster, 0, most_rows, rooms[0])
    return Case(family, counts, shapes, tile_rows, splits_k, cluster == 2 and most_rows > 128, rooms, works)


@pytest.fixture(params=range(310))
def case(request, native):
    return (routed_case if request.param < 130 else masked_case)(native, request.param)


def test_each_product_is_computed_once_with_its_own_expert(case):
    expert_of_row = np.repeat(np.arange(len(case.counts)), case.counts)
    times = [np.zeros((sum(case.counts), *shape), np.int8) for shape in case.shapes]
    for work in case.works:
        rows = slice(work.first_row, work.first_row + work.rows)
        assert 1 <= work.rows <= case.tile_rows
        assert expert_of_row[rows].tolist() == [work.expert] * work.rows
        times[work.gemm][rows, work.column_tile, case.blocks_of(work)] += 1
    assert all((counted == 1).all() for counted in times)


def test_an_item_waits_for_exactly_the_earlier_items_that_write_its_rows(case):
    """Of a split tile's items only one writes."""
    check_prerequisites([work for work in case.works if work.split == work.splits - 1])


def test_a_pair_fills_its_pipelines_in_step_and_shares_only_the_same_weights(case):
    if not case.works_in_pairs:
        assert not any(work.multicasts or work.is_spare for work in case.with_spares)
        return
    for pair in zip(case.with_spares[0::2], case.with_spares[1::2], strict=True):
        assert len({(work.gemm, work.k_begin, work.k_end, work.borrows_stage(), work.multicasts) for work in pair}) == 1
        assert not pair[0].multicasts or len({(work.expert, work.column_tile) for work in pair}) == 1
        assert all(0 <= work.column_tile < case.shapes[work.gemm][0] for work in pair)


def test_beside_the_combine_each_strip_is_finished_before_the_next(native):
    works = native.schedule([3, 0, 200, 9], (2, 8), (5, 2), 128, 132, False, 1, 20)
    assert [work.column_tile for work in works if work.gemm == 1] == sorted(list(range(5)) * 4)


@pytest.mark.parametrize("cluster", [1, 2])
def test_the_second_gemm_ends_on_halves_only_of_long_wide_tiles(native, cluster):
    def splits(k_blocks):
        works = native.schedule([256] * 8, (112, 32), (16, k_blocks), 128, 132, True, cluster, 0)
        return [work.splits for work in works if work.gemm == 1]

    assert splits(112) == [1] * (256 - 36) + [2] * 72
    assert splits(31) == [1] * 256


def test_split_tiles_fit_their_scratch_in_the_order_of_k(case, native):
    tiles = collections.defaultdict(list)
    for work in case.works:
        tiles[work.gemm, work.token_tile, work.column_tile].append(work)
    for (gemm, _, _), parts in tiles.items():
        assert [(work.split, work.splits) for work in parts] == [(split, len(parts)) for split in range(len(parts))]
        assert all(before.k_end == after.k_begin for before, after in itertools.pairwise(parts))
        if len(parts) > 1:
            first_item, split_rows = parts[0].item, parts[0].split_rows
            assert case.splits_k
            assert [work.item for work in parts] == [*range(first_item, first_item + len(parts))]
            # A consumer stores the whole of the tile that it took, and only W8A8 can join a wide one.
            assert split_rows in ((16, 32, 64, 128) if case.family == "schedule" else (16, 32, 64))
            assert parts[0].rows <= split_rows
            assert first_item + len(parts) <= min(native.MAX_SPLIT_ITEMS, case.rooms[gemm] // split_rows)


@pytest.mark.parametrize("gemm", [0, 1])
def test_split_items_do_not_share_their_scratch(case, gemm):
    parts = [work for work in case.works if work.gemm == gemm and work.splits > 1]
    assert len({work.item for work in parts}) == len(parts)
    assert len({work.split_rows for work in parts}) <= 1


@pytest.mark.parametrize(
    ("family", "tile_rows", "cluster"),
    [("schedule", 128, 2), ("weight_only_schedule", 160, 1), ("four_bit_schedule", 160, 1), ("w4a8_schedule", 112, 1)],
)
@pytest.mark.parametrize(("rows", "split_rows"), [(1, 16), (16, 16), (17, 32), (32, 32), (33, 64), (64, 64)])
def test_unused_capacity_changes_no_item(native, family, tile_rows, cluster, rows, split_rows):
    def items(tile_rows, cluster, most_rows):
        works = getattr(native, family)([rows, 0, 1], (8, 112), (14, 32), tile_rows, 132, True, cluster, 0, most_rows)
        assert all(work.splits > 1 for work in works)
        return [(w.gemm, w.expert, w.rows, w.column_tile, w.k_begin, w.k_end, w.item, w.split_rows) for w in works]

    assert items(tile_rows, cluster, rows) == items(split_rows, 1, UNKNOWN)


@pytest.mark.parametrize(("rows", "split_rows"), [(16, 16), (32, 32), (64, 64)])
@pytest.mark.parametrize("first_room", [1, 2, 6])
def test_with_ctas_to_spare_each_gemm_splits_as_far_as_its_own_room(native, rows, split_rows, first_room):
    rooms = first_room * native.SPLIT_ROWS, native.SPLIT_ROWS
    works = native.schedule([rows], (4, 4000), (4, 4000), 128, 10_000, True, 2, 0, rows, rooms[0])
    for gemm, room in enumerate(rooms):
        items = sorted(work.item for work in works if work.gemm == gemm)
        assert items == [*range(min(native.MAX_SPLIT_ITEMS, room // split_rows))]


def test_a_cluster_works_as_a_pair_only_if_an_expert_has_two_tiles(native):
    alone, paired = (native.schedule([rows, 3], (3, 8), (3, 8), 128, 132, False, 2, 0, rows) for rows in (128, 129))
    assert not any(work.multicasts or work.is_spare for work in alone)
    assert any(work.multicasts for work in paired)


def test_the_plan_has_room_for_every_token_tile(case, native):
    room = native.max_token_tiles(sum(case.counts), len(case.counts), case.tile_rows)
    assert max(work.token_tile for work in case.works) < room


@pytest.mark.parametrize("rows", [161, 320, 321, 1000, 3681])
def test_weight_only_tiles_share_an_experts_rows_evenly(native, rows):
    works = native.weight_only_schedule([rows], (0, 0), (1, 4), 160, 132, False, 1, 0)
    granules = [-(-work.rows // 16) for work in works]
    assert len(works) == -(-rows // 160)
    assert sum(granules) == -(-rows // 16)
    assert max(granules) - min(granules) <= 1


@pytest.mark.parametrize("splits_k", [False, True])
@pytest.mark.parametrize("chunks", [1, 2, 17, 112])
def test_short_four_bit_items_take_two_chunks_a_stage(native, chunks, splits_k):
    works = native.four_bit_schedule([1, 32, 33], (0, 0), (1, chunks), 64, 132, splits_k, 1, 0)
    stages = {rows: [k for w in works if w.rows == rows for k in range(w.k_begin, w.k_end)] for rows in (1, 32, 33)}
    assert stages == {1: [*range(-(-chunks // 2))], 32: stages[1], 33: [*range(chunks)]}
    assert all(work.k_begin < work.k_end for work in works)


@pytest.mark.parametrize("experts", [1, 5, 9, 16, 20, 31, 40, 100])
@pytest.mark.parametrize(("tile_rows", "ctas"), [(16, 264), (32, 264), (64, 132), (64, 3)])
def test_a_split_last_wave_covers_k_once_and_fits_its_scratch(native, experts, tile_rows, ctas):
    shapes = (17, 34), (9, 224)
    works = native.four_bit_schedule([2] * experts, *shapes, tile_rows, ctas, True, 1, 0)
    check_prerequisites([work for work in works if work.split == work.splits - 1])
    for gemm, (columns, chunks) in enumerate(shapes):
        own = [work for work in works if work.gemm == gemm]
        stages = [(work.expert, work.column_tile, k) for work in own for k in range(work.k_begin, work.k_end)]
        assert stages == [*itertools.product(range(experts), range(columns), range(chunks // 2))]
        parts = [work.item for work in own if work.splits > 1]
        assert parts == [*range(len(parts))] and len(parts) <= native.SPLIT_ROWS // tile_rows


def test_only_the_tiles_past_the_first_wave_are_split(native):
    works = native.four_bit_schedule([1] * 150, (2, 80), (20, 3), 32, 264, True, 1, 0)
    assert [work.splits for work in works if work.gemm == 0] == [1] * 264 + [5] * 36 * 5


def test_no_rows_give_no_work(native):
    assert native.schedule([0, 0], (2, 8), (2, 8), 16, 132, True, 1, 0) == []
    assert native.schedule([0, 0], (2, 8), (2, 8), 128, 132, True, 2, 0, most_rows=0) == []


def test_one_token_spreads_over_the_gpu(native):
    works = native.schedule([1] * 8, (2, 56), (28, 2), 16, 132, True, 1, 0)
    assert 100 < sum(work.gemm == 0 for work in works) <= 132


@pytest.mark.parametrize(("experts", "items"), [(30, 120), (33, 132), (34, 204), (57, 228), (67, 134)])
def test_a_first_gemm_takes_two_waves_where_one_has_no_room_to_split(native, experts, items):
    works = native.schedule([1] * experts, (2, 56), (28, 2), 16, 132, True, 1, 0)
    assert sum(work.gemm == 0 for work in works) == items


@pytest.mark.parametrize("tiles", [1, 2, 24, 25, 49, 100])
def test_an_experts_tiles_share_weights_in_even_raster_groups(native, tiles):
    works = native.schedule([128 * tiles], (0, 0), (2, 4), 128, 132, False, 1, 0)
    raster_groups = [len(list(run)) for _, run in itertools.groupby(works, lambda work: work.column_tile)][::2]
    assert len(raster_groups) == -(-tiles // native.MAX_RASTER_TILES)
    assert max(raster_groups) - min(raster_groups) < len(raster_groups)
    assert all(work.shares_weights == (tiles > 1) for work in works)
