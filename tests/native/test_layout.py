"""The packed weight layout, as the pack kernel writes it and the layer kernel reads it."""

import itertools

import numpy as np
import pytest

from cases import random_weight
from fp8moe.backends import panel_tables
from fp8moe.backends.sm90 import backend
from fp8moe.spec.problem import Matrix

SIZES = [(1, 1), (8, 64), (88, 2048), (128, 128), (192, 192), (257, 129), (300, 88), (704, 320)]


@pytest.mark.parametrize(("rows", "depth"), SIZES)
def test_every_byte_has_its_own_place(native, rows, depth):
    layout = native.MatrixLayout(rows, depth)
    assert 0 <= layout.rows - rows < 8
    assert 0 <= layout.depth - depth < 64
    assert np.array_equal(np.sort(layout.offsets(), axis=None), np.arange(layout.bytes()))


@pytest.mark.parametrize(("rows", "depth"), SIZES)
def test_a_block_is_the_image_that_wgmma_reads(native, rows, depth):
    layout = native.MatrixLayout(rows, depth)
    offsets = layout.offsets()
    for panel, block in itertools.product(range(-(-rows // 128)), range(layout.k_blocks())):
        inside = offsets[128 * panel :, 128 * block :][:128, :128] - layout.block_offset(panel, block)
        assert inside.shape == (layout.panel_rows(panel), layout.row_bytes(block))
        row, column = np.indices(inside.shape)
        width = inside.shape[1]
        # The 128-byte swizzle repeats every 8 rows in steps of one; the 64-byte one in steps of two.
        shift = row % 8 if width == 128 else row % 8 // 2
        assert np.array_equal(inside, row * width + 16 * (column // 16 ^ shift) + column % 16)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "depth"), SIZES)
def test_the_tiles_copies_cover_the_weights_once(native, rows, depth, gated):
    matrix = native.MatrixLayout(rows, depth)
    layout = native.WeightLayout(matrix, gated)
    reads = np.zeros(3 * (1 + gated) * matrix.bytes(), int)
    for expert, tile, half, block in itertools.product(*map(range, (3, layout.tiles(), 2, matrix.k_blocks()))):
        size = matrix.panel_rows(layout.panel(tile, half)) * matrix.row_bytes(block)
        start = layout.block_offset(expert, tile, half, block)
        assert size > 0 or half == 1
        assert start % 16 == size % 16 == 0
        reads[start : start + size] += 1
    assert (reads == 1).all()


def test_offsets_past_2_to_the_32(native):
    matrix = native.MatrixLayout(2**17, 2**16)
    assert matrix.offset(2**17 - 8, 2**16 - 1) == 2**33 - 7 * 128 - 1
    assert native.WeightLayout(matrix, True).block_offset(2047, 0, 1, 0) == 4095 * 2**33


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "depth"), SIZES)
def test_python_allocates_what_the_kernels_index(native, rows, depth, gated):
    weights = Matrix(name="w", pieces=(random_weight(2, rows * (1 + gated), depth, "fp8_channel"),), gated=gated)
    matrix = native.MatrixLayout(rows, depth)
    tiles = native.WeightLayout(matrix, gated).tiles()
    block_scale, _, row_scale, _ = panel_tables.table_specs(weights, fine=False)
    assert backend._data_spec(weights).shape == (2, 1 + gated, matrix.bytes())
    assert block_scale.shape == (2, tiles, matrix.k_blocks(), 4)
    assert row_scale.shape == (2, tiles * 256)
