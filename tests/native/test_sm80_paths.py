"""The GPU cases of sm80_cases.py reach their paths on an H100. If tuning moves them, change the cases."""

import pytest
from sm80_paths import every_path, paths_of

import sm80_cases
from cases import DECODERS
from fp8moe.backends.weight_only import decoders

MULTIPROCESSORS = 132
RIDGE = 160
ALL_KB = 163  # the back end uses no more than an A100 has

each_decoder = pytest.mark.parametrize("decoder", DECODERS)
each_tile = pytest.mark.parametrize("tile", sm80_cases.MEANS)


def decoder_id(format):
    if format == "int4-zp":
        return decoders.DECODERS.index(decoders.INT4_ZERO_POINTS)
    return next(i for i, decoder in enumerate(decoders.DECODERS) if format in decoder.formats)


def paths_taken(sm80, tile, decoder, case, shared_kb):
    """Follows the host's steps for the calls of `check_on_tile`."""
    index, tile_id, gpu = decoder_id(decoder), getattr(sm80, tile.upper()), (MULTIPROCESSORS, shared_kb * 1024)
    if tile_id == sm80.WIDE and not sm80.has_wide_tile(index):
        pytest.skip("this decoder has no wide tile")
    matrices = (2 * case.intermediate, case.hidden), (case.hidden, case.intermediate)
    shapes = [(-(-rows // decoders.SLAB_ROWS), -(-columns // decoders.CHUNK_COLUMNS)) for rows, columns in matrices]
    ctas, paths = sm80.pipeline(tile_id, index, *gpu).ctas, set()
    for counts in case.calls:
        tokens = sum(counts) + sm80_cases.dropped_ids(tile, counts)
        assert sm80.choose_tile(*gpu, RIDGE, index, tokens / len(counts), tokens, sm80.has_wide_tile(index)) == tile_id
        works = sm80.schedule(counts, *shapes, tile_id, ctas, True)
        paths |= paths_of(sm80, tile_id, shapes, works)
        if len(works) > 2 * ctas:
            paths.add("several items")
    return paths


@each_decoder
@each_tile
def test_the_cases_take_every_path(native, decoder, tile):
    cases = [sm80_cases.BLOCK_COUNTS[tile], *(sm80_cases.SPLITS.values() if tile == "narrow" else [sm80_cases.SPARSE])]
    cases += [sm80_cases.ROUNDS[name] for name, its_tile in sm80_cases.ROUNDS_ON_TILES if its_tile == tile]
    shared_kb = 99 if tile == "wide" else ALL_KB
    taken = set().union(*(paths_taken(native.sm80, tile, decoder, case, shared_kb) for case in cases))
    assert not every_path(native.sm80, getattr(native.sm80, tile.upper())) - taken


@each_decoder
@each_tile
def test_block_counts(native, decoder, tile):
    case, counts = sm80_cases.BLOCK_COUNTS[tile], native.sm80.tile(getattr(native.sm80, tile.upper())).block_counts
    assert not any(sm80_cases.dropped_ids(tile, call) for call in case.calls)  # `grouped_gemm` gets the same calls
    wanted = {"evened", *(f"{count} blocks" for count in counts)}
    for shared_kb in [99] if tile == "wide" and "4" in decoder else [99, ALL_KB]:
        assert not wanted - paths_taken(native.sm80, tile, decoder, case, shared_kb)


@pytest.mark.parametrize("gemm", sm80_cases.SPLITS)
def test_each_gemm_is_split_every_way(native, gemm):
    assert paths_taken(native.sm80, "narrow", "fp8_block", sm80_cases.SPLITS[gemm], ALL_KB) >= {
        f"{parts} parts" for parts in (1, 2, 4, 8)
    }


@each_decoder
@pytest.mark.parametrize("name", sm80_cases.SHORT_CALLS)
def test_short_calls(native, decoder, name):
    tile, case = sm80_cases.SHORT_CALLS[name]
    path = f"{name.removeprefix('split')} parts" if name.startswith("split") else "evened"
    assert path in paths_taken(native.sm80, tile, decoder, case, 99)


@each_tile
def test_short_runs(native, tile):
    wanted = {"ragged rounds", "several items"}
    if tile == "wide":
        wanted |= {"look-ahead in GEMM 0", "look-ahead in GEMM 1", "look-ahead after rounds"}
    assert not wanted - paths_taken(native.sm80, tile, *sm80_cases.SHORT_RUNS[tile], 99)
