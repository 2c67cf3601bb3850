"""The layer kernel's work indices."""

import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest
from schedules import check_prerequisites


class Case(NamedTuple):
    counts: list[int]
    shapes: tuple[tuple[int, int], tuple[int, int]]  # each GEMM's weight tiles and blocks of K
    tile_rows: int
    splits_k: bool
    cluster: int
    with_spares: list  # each work index's item for every CTA of a cluster

    @property
    def works(self):
        return [work for work in self.with_spares if not work.is_spare]


@pytest.fixture(params=range(130))
def case(request, native):
    rng = random.Random(request.param)
    largest = rng.choice([1, 16, 64, 300, 7000])
    counts = [rng.choice([0, 1, largest, rng.randint(0, largest)]) for _ in range(rng.choice([1, 3, 20]))]
    counts[0] += 1
    first, second = [(rng.choice([1, 2, 7]), rng.choice([1, 3, 8, 17, 56])) for _ in range(2)]
    if rng.random() < 0.2:
        first = (0, 0)
    splits_k = largest <= 300 and rng.random() < 0.8  # repeated ids can give an expert more rows than was planned for
    tile_rows = rng.choice([16, 64] if splits_k else [64, 128, 128, 128])
    cluster = 2 if tile_rows == 128 and rng.random() < 0.6 else 1
    leaving = rng.choice([0, 5]) if cluster == 1 else 0
    ctas = rng.choice([16, 114, 132, 500])
    schedule = native.schedule
    if request.param >= 90:
        schedule, cluster = native.weight_only_schedule, 1
        tile_rows = tile_rows if splits_k else rng.choice([48, 160, 160])
    works = schedule(counts, first, second, tile_rows, ctas, splits_k, cluster, leaving)
    return Case(counts, (first, second), tile_rows, splits_k, cluster, works)


def test_each_product_is_computed_once_with_its_own_expert(case):
    expert_of_row = np.repeat(np.arange(len(case.counts)), case.counts)
    times = [np.zeros((sum(case.counts), *shape), np.int8) for shape in case.shapes]
    for work in case.works:
        rows = slice(work.first_row, work.first_row + work.rows)
        assert 1 <= work.rows <= case.tile_rows
        assert 0 <= work.k_begin < work.k_end <= case.shapes[work.gemm][1]
        assert expert_of_row[rows].tolist() == [work.expert] * work.rows
        times[work.gemm][rows, work.column_tile, work.k_begin : work.k_end] += 1
    assert all((counted == 1).all() for counted in times)


def test_an_item_waits_for_exactly_the_earlier_items_that_write_its_rows(case):
    """Of a split tile's items only one writes."""
    check_prerequisites([work for work in case.works if work.split == work.splits - 1])


def test_a_pair_fills_its_pipelines_in_step_and_shares_only_the_same_weights(case):
    if case.cluster == 1:
        assert not any(work.multicasts or work.is_spare for work in case.with_spares)
        return
    for pair in zip(case.with_spares[0::2], case.with_spares[1::2], strict=True):
        assert len({(work.gemm, work.k_begin, work.k_end, work.borrows_stage(), work.multicasts) for work in pair}) == 1
        assert not pair[0].multicasts or len({(work.expert, work.column_tile) for work in pair}) == 1
        assert all(0 <= work.column_tile < case.shapes[work.gemm][0] for work in pair)


def test_beside_the_combine_each_strip_is_finished_before_the_next(native):
    works = native.schedule([3, 0, 200, 9], (2, 8), (5, 2), 128, 132, False, 1, 20)
    assert [work.column_tile for work in works if work.gemm == 1] == sorted(list(range(5)) * 4)


def test_split_tiles_fit_their_scratch_in_the_order_of_k(case, native):
    for (_, first_item, _, _), group in itertools.groupby(
        case.works, lambda work: (work.gemm, work.item - work.split, work.token_tile, work.column_tile)
    ):
        parts = list(group)
        assert [work.split for work in parts] == list(range(parts[0].splits))
        assert all(before.k_end == after.k_begin for before, after in itertools.pairwise(parts))
        if len(parts) > 1:
            assert case.splits_k
            assert case.tile_rows <= 64
            assert first_item + len(parts) <= min(native.MAX_SPLIT_ITEMS, native.SPLIT_ROWS // case.tile_rows)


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


def test_one_token_spreads_over_the_gpu(native):
    works = native.schedule([1] * 8, (2, 56), (28, 2), 16, 132, True, 1, 0)
    assert 100 < sum(work.gemm == 0 for work in works) <= 132


@pytest.mark.parametrize("tiles", [1, 2, 24, 25, 49, 100])
def test_an_experts_tiles_share_weights_in_even_raster_groups(native, tiles):
    works = native.schedule([128 * tiles], (0, 0), (2, 4), 128, 132, False, 1, 0)
    raster_groups = [len(list(run)) for _, run in itertools.groupby(works, lambda work: work.column_tile)][::2]
    assert len(raster_groups) == -(-tiles // native.MAX_RASTER_TILES)
    assert max(raster_groups) - min(raster_groups) < len(raster_groups)
    assert all(work.shares_weights == (tiles > 1) for work in works)
