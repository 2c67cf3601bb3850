"""sm80's pipelines in shared memory, and the choice between them."""

import itertools

import pytest

from fp8moe.backends.weight_only.decoders import DECODERS

pytestmark = pytest.mark.parametrize("decoder", range(len(DECODERS)), ids=[decoder.name for decoder in DECODERS])

A100_BYTES = 163 * 1024
RESERVED_BYTES = 1024  # by CUDA, for each CTA
MULTIPROCESSORS = 108


def compiled_tiles(sm80, decoder):
    return [tile for tile in sm80.TILES if tile != sm80.WIDE or sm80.has_wide_tile(decoder)]


def test_every_compiled_pipeline_holds_its_tile(native, decoder):
    sm80 = native.sm80
    for tile_id in compiled_tiles(sm80, decoder):
        tile, pipeline = sm80.tile(tile_id), sm80.pipeline(tile_id, decoder, MULTIPROCESSORS, A100_BYTES)
        weight_bytes = sm80.WARPS * (DECODERS[decoder].block_bytes + 2 * DECODERS[decoder].record_bytes)
        assert pipeline.stages >= 3
        assert pipeline.stages * pipeline.stage_bytes < pipeline.shared_bytes
        assert pipeline.stage_bytes >= weight_bytes + 128 * tile.rows
        # Token rows are swizzled by an XOR of their addresses.
        assert weight_bytes % 128 == pipeline.stage_bytes % 128 == pipeline.shared_bytes % 128 == 0
        # Parts of K divide the rows by shifts and masks.
        assert tile.rows.bit_count() == 1
        # A warp takes the first count that holds its tokens.
        assert list(tile.block_counts) == sorted({0, *tile.block_counts})
        assert tile.block_counts[-1] * sm80.TOKEN_BLOCK * tile.warp_slabs == tile.rows


@pytest.mark.parametrize("shared_kb", [99, 128, 163])
def test_every_compiled_pipeline_fits_the_gpu(native, decoder, shared_kb):
    """Whichever is chosen: the first GEMM's decoder chooses for the second's too."""
    shared_bytes = shared_kb * 1024
    for tile in compiled_tiles(native.sm80, decoder):
        pipeline = native.sm80.pipeline(tile, decoder, MULTIPROCESSORS, shared_bytes)
        resident = -(-pipeline.ctas // MULTIPROCESSORS)
        assert 0 < resident * (pipeline.shared_bytes + RESERVED_BYTES) <= shared_bytes + RESERVED_BYTES


def test_more_rows_never_get_a_smaller_tile_nor_a_wide_one_that_is_not_allowed(native, decoder):
    sm80 = native.sm80
    for shared_kb, ridge, spread, allows_wide in itertools.product(
        [99, 128, 163], [1, 70, 200, 2000], [1, 8, 256], [False, True]
    ):
        gpu = MULTIPROCESSORS, shared_kb * 1024, ridge
        means = [0.01, 1, 12, 30, 50, 64, 100, 1e6]
        chosen = [sm80.choose_tile(*gpu, decoder, mean, int(spread * mean) + 1, allows_wide) for mean in means]
        assert chosen == sorted(chosen, key=lambda tile: sm80.tile(tile).rows)
        assert chosen[0] == sm80.NARROW != chosen[-1]
        assert allows_wide or sm80.WIDE not in chosen
