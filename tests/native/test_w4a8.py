"""W4A8's decoding to e4m3, and the order in which it takes K."""

import itertools
import random

import pytest
import torch

import oracle
from fp8moe.backends.sm90.folding import FOLDED_OCTAVES

VALUES = [*oracle.E2M1, *(-value for value in oracle.E2M1)]


def look_up(native, codes, stored_scale):
    """Eight codes as the numbers that wgmma gets, in the codes' order."""
    word = native.dequant.mxfp4_indexed.codes.encode(sum(code << 4 * i for i, code in enumerate(codes)))
    halves = [native.w4a8.look_up(word, half, stored_scale) for half in range(2)]
    numbers = torch.tensor(halves, dtype=torch.uint32).view(torch.float8_e4m3fn).double() * 2.0**native.w4a8.GAIN
    places = [4 * half + (native.w4a8.order_of(half) >> 4 * byte & 7) for half in range(2) for byte in range(4)]
    return numbers[torch.tensor(places).argsort()].tolist()


@pytest.mark.parametrize("depth", range(FOLDED_OCTAVES + 1))
def test_every_code_is_exact_in_every_position(native, depth):
    rng, stored = random.Random(depth), native.dequant.mxfp4_indexed.store(200 - depth, 200)
    for code, position in itertools.product(range(16), range(8)):
        codes = [code if i == position else rng.randrange(16) for i in range(8)]
        assert look_up(native, codes, stored) == [VALUES[each] * 2.0**-depth for each in codes]


def test_any_byte_as_a_scale_keeps_zeros_zero_and_the_rest_finite(native):
    for stored in range(256):
        zero, *others = look_up(native, range(8), stored)
        assert zero == 0 and all(0 < value <= 6 for value in others)


def test_the_steps_take_each_word_once_and_from_different_banks(native):
    words = [[native.w4a8.word_of_step(step, span) for span in range(4)] for step in range(4)]
    assert all(sorted(line) == [0, 1, 2, 3] for line in (*words, *zip(*words, strict=True)))
    offsets = itertools.starmap(native.w4a8.token_offset, itertools.product(range(4), range(4), range(2)))
    assert sorted(offsets) == [*range(0, 128, 4)]


def test_a_threads_token_scales_are_vectors(native):
    for first, lane in itertools.product(range(0, native.w4a8.TILE_ROWS, 16), range(4)):
        tokens = [first + 2 * lane + offset for offset in (0, 1, 8, 9)]
        assert [*map(native.w4a8.scale_index, tokens)] == [
            first + 4 * native.w4a8.word_of_step(0, lane) + i for i in range(4)
        ]


@pytest.mark.parametrize(("experts", "rows"), [(1, 1), (8, 5), (8, 97), (256, 300), (32, 100_000)])
def test_the_intermediate_scales_have_room_for_every_token_tile(native, experts, rows):
    room = native.w4a8.scale_rows(experts, rows)
    assert room % 4 == 0
    for tile_rows in range(16, native.w4a8.TILE_ROWS + 1, 16):
        assert native.max_token_tiles(rows, experts, tile_rows) * tile_rows <= room
