"""sm80's pipelines in shared memory, and the choice between them."""

import itertools

import pytest

from fp8moe.backends.sm80_decoders import DECODERS

pytestmark = pytest.mark.parametrize("decoder", range(len(DECODERS)), ids=[decoder.name for decoder in DECODERS])

A100_BYTES = 163 * 1024
RESERVED_BYTES = 1024  # by CUDA, for each CTA
MULTIPROCESSORS = 108


def test_every_compiled_ring_holds_its_tile(native, decoder):
    sm80 = native.sm80
    for is_wide, is_deep in itertools.product([False, True], repeat=2):
        tiles = sm80.tiles(is_wide, is_deep, decoder, MULTIPROCESSORS, A100_BYTES)
        if not tiles.is_compiled:
            continue
        weight_bytes = sm80.TILE_SLABS * DECODERS[decoder].block_bytes
        assert tiles.stages >= 3
        assert tiles.stages * tiles.stage_bytes < tiles.shared_bytes <= A100_BYTES
        assert tiles.stage_bytes >= weight_bytes + 128 * tiles.token_rows
        # Token rows are swizzled by an XOR of their addresses.
        assert weight_bytes % 128 == tiles.stage_bytes % 128 == tiles.shared_bytes % 128 == 0
        # One plan serves two decoders, and parts of K divide the rows by shifts.
        assert tiles.token_rows == tiles.tile_rows
        assert is_wide or tiles.token_rows.bit_count() == 1
        # A warp takes the first count that holds its tokens.
        assert list(tiles.block_counts) == sorted(set(tiles.block_counts))
        assert tiles.block_counts[-1] == sm80.WARP_BLOCKS


@pytest.mark.parametrize("shared_kb", [99, 128, 163])
def test_whatever_is_chosen_fits_the_gpu(native, decoder, shared_kb):
    sm80, shared_bytes = native.sm80, shared_kb * 1024
    for ridge, mean_rows, spread, allows_wide in itertools.product(
        [1, 70, 200, 2000], [0.01, 1, 12, 30, 50, 64, 100, 1e6], [1, 8, 256], [False, True]
    ):
        most_rows = int(spread * mean_rows) + 1
        choice = sm80.choose_tiles(MULTIPROCESSORS, shared_bytes, ridge, decoder, mean_rows, most_rows, allows_wide)
        assert allows_wide or not choice[0]
        # The first GEMM's decoder chooses for both.
        for second in range(len(DECODERS)):
            tiles = sm80.tiles(*choice, second, MULTIPROCESSORS, shared_bytes)
            if tiles.is_compiled:
                resident = -(-tiles.ctas // MULTIPROCESSORS)
                assert 0 < resident * (tiles.shared_bytes + RESERVED_BYTES) <= shared_bytes + RESERVED_BYTES
