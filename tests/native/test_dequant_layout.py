"""Weight-only blocks, as the pack kernel writes them, the layer kernels read them and Python allocates them."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from fp8moe.backends.weight_only import decoders, tables
from fp8moe.backends.weight_only.decoders import CHUNK_COLUMNS, DECODERS, SLAB_ROWS


@pytest.fixture(params=[decoder.name for decoder in DECODERS])
def decoder(request, native):
    return getattr(native.dequant, request.param)


@pytest.fixture(params=[decoder.name for decoder in DECODERS if not decoder.record_bytes])
def with_block_scales(request, native):
    return getattr(native.dequant, request.param)


def test_python_has_the_binarys_decoders(native):
    assert (SLAB_ROWS, CHUNK_COLUMNS) == (native.dequant.SLAB_ROWS, native.dequant.CHUNK)
    assert CHUNK_COLUMNS // native.dequant.fp8_blocks.SCALE_STEPS == decoders.SCALE_COLUMNS
    for index, (name, block_bytes, _, record_bytes) in enumerate(DECODERS):
        decoder = getattr(native.dequant, name)
        assert (index, block_bytes, record_bytes) == (decoder.ID, decoder.BLOCK_BYTES, decoder.RECORD_BYTES)
        assert decoder.IS_FOUND_BY_ID


def test_codes_and_then_scales_fill_a_block_once(native, with_block_scales):
    decoder = with_block_scales
    rows = range(2 if decoder is native.dequant.fp8_blocks else SLAB_ROWS)
    words = [decoder.codes.offset(row, word) for row in range(SLAB_ROWS) for word in range(decoder.codes.ROW_WORDS)]
    scales = [decoder.scale_offset(row, step) for row in rows for step in range(decoder.SCALE_STEPS)]
    code_bytes = SLAB_ROWS * CHUNK_COLUMNS * decoder.codes.BITS // 8
    assert sorted(words) == list(range(0, code_bytes, 4))
    end = code_bytes + len(scales) * decoder.SCALE_SIZE
    assert sorted(scales) == list(range(code_bytes, end, decoder.SCALE_SIZE))
    assert end + -end % 32 == decoder.BLOCK_BYTES  # whole sectors of L2


def test_a_rows_words_hold_each_column_once(decoder):
    codes = decoder.codes
    columns = [codes.column(word, code) for word in range(codes.ROW_WORDS) for code in range(32 // codes.BITS)]
    assert sorted(columns) == list(range(CHUNK_COLUMNS))


def test_a_lanes_vectors_are_its_mma_fragments(decoder):
    codes, per_word = decoder.codes, 32 // decoder.codes.BITS
    for row, word, code in itertools.product(range(SLAB_ROWS), range(codes.ROW_WORDS), range(per_word)):
        vector, in_vector = divmod(codes.offset(row, word) // 4, 32 * 4)
        half, in_half = divmod(in_vector, 32 * codes.VECTOR_ROWS)
        lane, member = divmod(in_half, codes.VECTOR_ROWS)
        assert row == lane // 4 * 4 + half * codes.VECTOR_ROWS + member
        # In m16n8k16, lane 4g + t has columns 2t and 2t + 1 of each eight.
        assert codes.column(word, code) == 8 * ((vector * per_word + code) // 2) + 2 * (lane % 4) + code % 2


def test_a_groups_scales_are_one_aligned_load_with_a_step_after_another(with_block_scales):
    decoder = with_block_scales
    for group in range(SLAB_ROWS // 4):
        start = decoder.group_offset(group)
        places = [
            offset
            for step in range(decoder.SCALE_STEPS)
            for offset in sorted({decoder.scale_offset(4 * group + member, step) for member in range(4)})
        ]
        size = len(places) * decoder.SCALE_SIZE
        assert places == list(range(start, start + size, decoder.SCALE_SIZE))
        assert size == 0 or start % min(size, 16) == 0


def test_fp8_blocks_has_one_scale_for_gate_rows_and_one_for_up_rows(native):
    decoder = native.dequant.fp8_blocks
    for row, step in itertools.product(range(SLAB_ROWS), range(decoder.SCALE_STEPS)):
        assert decoder.scale_offset(row, step) == decoder.scale_offset(row % 2, step)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("part_rows", [1, 15, 16, 17, 32, 88, 257])
def test_each_row_has_its_own_place_and_pythons_tables_put_it_there(native, part_rows, parts):
    matrix, rows = SimpleNamespace(parts=parts, part_rows=part_rows), range(parts * part_rows)
    table = tables._slab_order(matrix, torch.tensor([rows]) + 1)[0]
    assert len(table) == tables.slabs(matrix) == -(-len(rows) // SLAB_ROWS)
    assert [table[native.dequant.packed_row(row, part_rows * (parts - 1))].item() - 1 for row in rows] == list(rows)
