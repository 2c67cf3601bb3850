"""sm80's tickets, and each warp's share of one."""

import collections
import random
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest


class Case(NamedTuple):
    counts: list[int]
    shapes: tuple[tuple[int, int], tuple[int, int]]  # each GEMM's slabs and chunks
    tiles: SimpleNamespace
    splits_k: bool
    works: list


def tiles_of(native, is_wide, is_deep):
    return native.sm80.tiles(is_wide, is_deep, native.sm80.fp8.ID, 108, 163 * 1024)


@pytest.fixture(scope="module", params=range(80))
def case(request, native):
    rng = random.Random(request.param)
    is_wide = rng.random() < 0.25
    tiles = tiles_of(native, is_wide, rng.random() < 0.5)
    largest = rng.choice([1, 4, 8, 9, 16, 32, 33, 64, 300, 4000])
    experts = rng.choice([1, 3, 20]) if largest <= 64 else 2
    counts = [largest, *(rng.choice([0, 1, largest, rng.randint(0, largest)]) for _ in range(experts - 1))]
    rng.shuffle(counts)
    shapes = [(rng.choice([1, 2, 7, 8, 19]), rng.choice([1, 3, 8, 17, 33, 64])) for _ in range(2)]
    if rng.random() < 0.3:
        shapes[rng.randrange(2)] = (0, 0)  # with two decoders, each GEMM has its own launch
    splits_k = not is_wide and rng.random() < 0.8  # the wide kernel has no parts
    works = native.sm80.schedule(counts, *shapes, is_wide, tiles.tile_rows, rng.choice([1, 16, 108, 264]), splits_k)
    return Case(counts, tuple(shapes), tiles, splits_k, works)


def test_each_product_is_computed_once_with_its_own_expert(case):
    expert_of_row = np.repeat(np.arange(len(case.counts)), case.counts)
    times = [np.zeros((sum(case.counts), *shape), np.int8) for shape in case.shapes]
    for work in case.works:
        assert expert_of_row[work.first_row :][: work.rows].tolist() == [work.expert] * work.rows
        assert work.rows > 0
        assert work.first_slab < case.shapes[work.gemm][0]
        for share in work.shares:
            assert 0 <= share.first_token <= share.first_token + share.tokens <= work.rows
            row, slab = work.first_row + share.first_token, work.first_slab + share.slab
            # Slabs and chunks past the matrix's last arrive as zeros, so the slices may clip them.
            chunks = slice(share.part * work.part_chunks, (share.part + 1) * work.part_chunks)
            times[work.gemm][row : row + share.tokens, slab : slab + case.tiles.warp_slabs, chunks] += 1
    assert all((counted == 1).all() for counted in times)


def test_an_item_waits_for_exactly_the_earlier_tickets_that_write_its_rows(case):
    writers, rows_of_tile = collections.Counter(), {}
    for work in case.works:
        assert rows_of_tile.setdefault(work.token_tile, (work.first_row, work.rows)) == (work.first_row, work.rows)
        assert work.prerequisites == (writers[work.token_tile] if work.gemm == 1 else 0)
        writers[work.token_tile] += work.gemm == 0
    assert [work.gemm for work in case.works] == sorted(work.gemm for work in case.works)


def test_shares_fit_the_stage_and_a_warps_registers(case, native):
    warp_rows = native.sm80.WARP_BLOCKS * native.sm80.TOKEN_BLOCK
    for work in case.works:
        assert work.rows * work.parts <= case.tiles.token_rows
        for share in work.shares:
            assert 0 <= share.part < work.parts
            assert 0 <= share.slab <= native.sm80.TILE_SLABS // work.parts - case.tiles.warp_slabs
            assert share.tokens <= (warp_rows if work.parts == 1 else warp_rows // 2)  # all that is joined


def test_k_is_split_only_if_allowed_and_never_inside_a_scale_period(case):
    for work in case.works:
        assert work.part_chunks > 0
        assert work.parts == 1 or (case.splits_k and work.part_chunks * 64 % 128 == 0)


def test_the_plan_has_room_for_every_token_tile(case, native):
    room = native.max_token_tiles(sum(case.counts), len(case.counts), case.tiles.tile_rows)
    assert max(work.token_tile for work in case.works) < room


def test_no_rows_give_no_work(native):
    assert native.sm80.schedule([0, 0], (8, 8), (8, 8), False, tiles_of(native, False, True).tile_rows, 108, True) == []


def test_one_token_splits_k_to_spread_over_the_gpu(native):
    tile_rows = tiles_of(native, False, True).tile_rows
    whole, split = (native.sm80.schedule([1], (16, 112), (0, 0), False, tile_rows, 216, on) for on in (False, True))
    assert len(split) > len(whole)
