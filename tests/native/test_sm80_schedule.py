"""sm80's work indices, and each warp's share of one."""

import itertools
import random
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from schedules import check_prerequisites
from sm80_paths import every_path, paths_of

SEEDS = 150


class Case(NamedTuple):
    counts: list[int]
    shapes: list[tuple[int, int]]  # each GEMM's slabs and chunks
    tile: SimpleNamespace
    ctas: int
    works: list


def random_case(sm80, tile_id, seed):
    rng, tile = random.Random(seed), sm80.tile(tile_id)
    if seed % 30 == 0:
        counts = [0, rng.randint(25 * tile.rows, 30 * tile.rows)]  # several raster groups
    else:
        # K is split only where no expert has more than a few rows.
        largest = rng.choice([1, 4, 5, 8, 9, 16, 17, tile.rows, tile.rows + 1, rng.randint(1, 3 * tile.rows)])
        counts = [
            largest,
            *(rng.choice([0, 1, largest, rng.randint(0, largest)]) for _ in range(rng.choice([0, 2, 9]))),
        ]
    rng.shuffle(counts)
    shapes = [(rng.choice([1, 2, 7, 8, 19, 27, 43, 64]), rng.choice([1, 3, 7, 13, 16, 34, 49])) for _ in range(2)]
    if rng.random() < 0.3:
        shapes[rng.randrange(2)] = (0, 0)  # with two decoders, each GEMM has its own launch
    ctas = rng.choice([1, 2, 5, 16, 108, 264])
    return Case(counts, shapes, tile, ctas, sm80.schedule(counts, *shapes, tile_id, ctas, True))


@pytest.fixture(scope="module", params=["NARROW", "MEDIUM", "WIDE"])
def tile_id(request, native):
    return getattr(native.sm80, request.param)


@pytest.fixture(scope="module")
def cases(native, tile_id):
    return [random_case(native.sm80, tile_id, seed) for seed in range(SEEDS)]


def every_work(cases):
    return ((case, work) for case in cases for work in case.works)


def test_the_cases_take_every_path(native, tile_id, cases):
    taken = set().union(*(paths_of(native.sm80, tile_id, case.shapes, case.works) for case in cases))
    assert not every_path(native.sm80, tile_id) - taken


def test_each_product_is_computed_once_with_its_own_expert(cases):
    for seed, case in enumerate(cases):
        expert_of_row = np.repeat(np.arange(len(case.counts)), case.counts)
        times = [np.zeros((slabs, sum(case.counts), chunks), np.int8) for slabs, chunks in case.shapes]
        for work in case.works:
            assert expert_of_row[work.first_row :][: work.rows].tolist() == [work.expert] * work.rows, seed
            for slab, part, first_token, tokens in work.multiplied.reshape(-1, 4).tolist():
                assert slab >= 0 and 0 <= first_token <= first_token + tokens <= work.rows, seed
                row = work.first_row + first_token
                # Slabs and chunks past the matrix's last arrive as zeros, so the slices may clip them.
                slabs = slice(slab, slab + case.tile.warp_slabs * work.rounds, work.rounds)
                chunks = slice(part * work.part_chunks, (part + 1) * work.part_chunks)
                times[work.gemm][slabs, row : row + tokens, chunks] += 1
        assert all((counted == 1).all() for counted in times), seed


def test_a_warp_multiplies_the_blocks_that_were_loaded_for_it(native, cases):
    """A stage holds a block from each warp. A warp reads those of its own group of `warp_slabs` warps."""
    warps = np.arange(native.sm80.WARPS)
    for case, work in every_work(cases):
        for i in range(case.tile.warp_slabs):
            loaded = work.loaded[:, warps - warps % case.tile.warp_slabs + i]
            assert (loaded[..., :2] == work.multiplied[..., :2] + [i * work.rounds, 0]).all()


def test_a_warp_loads_one_run_of_blocks(cases):
    """The producer finds the first round's address, and counts on from there."""
    for case, work in every_work(cases):
        assert (np.diff(work.loaded[..., 0], axis=0) == 1).all()
        assert work.rounds == 1 or (work.parts, work.part_chunks) == (1, case.shapes[work.gemm][1])


def test_parts_belong_to_consecutive_warps(cases):
    """Token rows are loaded, and accumulators joined, by thread index."""
    for _, work in every_work(cases):
        slabs, parts = work.loaded[0, :, :2].T.reshape(2, work.parts, -1)
        assert (slabs == slabs[0]).all()
        assert (np.arange(work.parts) == parts.T).all()


def test_an_item_waits_for_exactly_the_earlier_items_that_write_its_rows(cases):
    for case in cases:
        check_prerequisites(case.works)


def test_shares_fit_the_stage_and_a_warps_registers(native, cases):
    block = native.sm80.TOKEN_BLOCK
    for case, work in every_work(cases):
        assert 0 < work.rows * work.parts <= case.tile.rows
        warp_rows = case.tile.block_counts[-1] * block
        for first_token, tokens in set(map(tuple, work.multiplied[..., 2:].reshape(-1, 2).tolist())):
            assert tokens <= (warp_rows if work.parts == 1 else warp_rows // 2)  # all that is joined
            assert first_token + warp_rows <= case.tile.rows
            assert tokens == 0 or first_token % block == 0  # or the swizzle would differ between its blocks


def test_k_is_split_only_by_a_tile_that_can_and_never_inside_a_scale_period(native, cases):
    for case, work in every_work(cases):
        assert work.part_chunks > 0 and work.rounds > 0
        assert work.parts == 1 or (case.tile.splits_k and work.part_chunks * native.dequant.CHUNK % 128 == 0)


def test_k_stays_whole_for_batch_invariance(native, tile_id, cases):
    for case in cases:
        for work in native.sm80.schedule(case.counts, *case.shapes, tile_id, case.ctas, False):
            assert (work.parts, work.part_chunks) == (1, case.shapes[work.gemm][1])


def test_the_last_wave_of_a_gemm_does_not_look_ahead(cases):
    for case in cases:
        for _, works in itertools.groupby(case.works, lambda work: work.gemm):
            assert not any(work.looks_ahead for work in list(works)[-case.ctas :])


def test_the_plan_has_room_for_every_token_tile(native, cases):
    for case in cases:
        room = native.max_token_tiles(sum(case.counts), len(case.counts), case.tile.rows)
        assert max(work.token_tile for work in case.works) < room


def test_an_experts_rows_are_cut_into_the_fewest_tiles(native, tile_id):
    """Every count, as evening depends on the remainder."""
    tile_rows = native.sm80.tile(tile_id).rows
    for rows in range(1, 3 * tile_rows + 2):
        works = native.sm80.schedule([rows], (0, 0), (1, 1), tile_id, 108, True)
        assert len(works) == -(-rows // tile_rows)
        assert all(0 < work.rows <= tile_rows for work in works)
        assert [row for work in works for row in range(work.first_row, work.first_row + work.rows)] == [*range(rows)]


def test_no_rows_give_no_work(native, tile_id):
    assert native.sm80.schedule([0, 0], (8, 8), (8, 8), tile_id, 108, True) == []


def test_one_token_splits_k_to_spread_over_the_gpu(native):
    whole, split = (native.sm80.schedule([1], (16, 112), (0, 0), native.sm80.NARROW, 216, on) for on in (False, True))
    assert len(split) > len(whole)
