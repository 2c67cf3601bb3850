"""The decoders, from a checkpoint's codes and scales to what the MMA multiplies. torch does the 16-bit products."""

import random

import pytest
import torch

import oracle

BF16, FP16 = torch.bfloat16, torch.float16
each_mx = pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])

# Of each code, by its bits. e4m3 has two NaNs, which packing refuses.
VALUES = {
    8: torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double(),
    4: torch.tensor([*oracle.E2M1, *(-value for value in oracle.E2M1)], dtype=torch.float64),
}
# Moving a code's bits leaves it too small by the difference of the exponents' biases.
BIASES = {8: 7, 4: 1, BF16: 127, FP16: 15}
# How many powers of two below its row's largest scale an MX block decodes exactly.
MX_DEPTHS = {("mxfp8", BF16): 116, ("mxfp8", FP16): 22, ("mxfp4", BF16): 130, ("mxfp4", FP16): 24}


@pytest.fixture(params=[BF16, FP16], ids=str)
def dtype(request):
    return request.param


def typed(module, name, dtype):
    return getattr(module, f"{str(dtype).removeprefix('torch.')}_{name}")


def shuffled(items):
    """Always in the same order, so that padding its start moves every item through a group's four rows."""
    return random.Random(0).sample(items, len(items))


def halves(words, dtype):
    """[..., n] words as [..., 2n] numbers."""
    return torch.tensor(words, dtype=torch.uint32).view(dtype)


def unpack(codes, rows, dtype):
    """Encodes each row of codes as a word, and returns the numbers that its pairs hold."""
    words = [codes.encode(sum(code << i * codes.BITS for i, code in enumerate(row))) for row in rows]
    pair = typed(codes, "pair", dtype)
    return halves([[pair(word, index) for index in range(16 // codes.BITS)] for word in words], dtype)


def factors(decoder, stored, dtype):
    """Packs the stored scales of four rows at a time, and returns each one's factor."""
    start, words = decoder.group_offset(0), []
    for first in range(0, len(stored), 4):
        group = stored[first : first + 4]
        word = sum(byte << 8 * (decoder.scale_offset(row, 0) - start) for row, byte in enumerate(group))
        words += [typed(decoder, "factors", dtype)(word, fragment) for fragment in range(2)]
    return halves(words, dtype)[: len(stored)]


def decode(decoder, factors, dtype):
    """What the kernel makes of every finite code with each factor, as [factor, code], and those codes' values."""
    values = VALUES[decoder.codes.BITS]
    numbers = unpack(decoder.codes, [[code] for code in range(len(values))], dtype)[values.isfinite(), 0]
    products = factors[:, None] * numbers
    assert products.dtype == dtype
    return products.double() * 2.0 ** typed(decoder, "gain", dtype), values[values.isfinite()]


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "mxfp4_indexed"])
def test_every_code_in_every_position_whatever_its_neighbours(native, name, dtype):
    codes, rng = getattr(native.dequant, name).codes, random.Random(0)
    values, positions = VALUES[codes.BITS], range(32 // codes.BITS)
    rows = [
        [code if i == position else neighbour() for i in positions]
        for neighbour in (lambda: 0, lambda: len(values) - 1, lambda: rng.randrange(len(values)))
        for position in positions
        for code in range(len(values))
    ]
    got = unpack(codes, rows, dtype).double() * 2.0 ** (BIASES[dtype] - BIASES[codes.BITS])
    expected = values[torch.tensor(rows)]
    finite = expected.isfinite()
    assert torch.equal(got[finite], expected[finite])
    assert torch.equal(got[finite].signbit(), expected[finite].signbit())


@pytest.mark.parametrize("name", ["fp8", "fp8_blocks", "fp8_row_blocks"])
def test_fp8_is_exact(native, name, dtype):
    decoder = getattr(native.dequant, name)
    constants = halves([typed(decoder, "factors", dtype)(0, fragment) for fragment in range(2)], dtype)
    got, values = decode(decoder, constants, dtype)
    assert torch.equal(got, values.expand_as(got))
    assert dtype == BF16 or (constants == 1).all()  # the kernel leaves this product out


@pytest.mark.parametrize("first_row", range(4))
def test_nvfp4_is_exact_for_every_scale(native, first_row, dtype):
    decoder = native.dequant.nvfp4
    scales = [0x7E] * first_row + shuffled(range(1, 0x7F))
    got, values = decode(decoder, factors(decoder, [decoder.store(scale) for scale in scales], dtype), dtype)
    assert torch.equal(got, VALUES[8][scales, None] * values)


def test_a_zero_nvfp4_scale_leaves_its_zeroed_codes_zero(native, dtype):
    decoder = native.dequant.nvfp4
    assert factors(decoder, [decoder.store(0x00), decoder.store(0x80)], dtype).isfinite().all()


def decode_mx(decoder, depths, dtype):
    """What blocks so far below the largest scale decode to, and should, in units of that scale."""
    stored = [decoder.store(254 - depth, 254) for depth in depths]
    got, values = decode(decoder, factors(decoder, stored, dtype), dtype)
    return got, 2.0 ** -torch.tensor(depths, dtype=torch.float64)[:, None] * values


@each_mx
def test_mx_stores_only_the_depth_below_the_largest_scale(native, name):
    store = getattr(native.dequant, name).store
    by_depth = [store(254 - depth, 254) for depth in range(255)]
    for largest in range(255):
        assert [store(largest - depth, largest) for depth in range(largest + 1)] == by_depth[: largest + 1]


@pytest.mark.parametrize("first_row", range(4))
@each_mx
def test_mx_is_exact_down_to_its_depth_and_no_further(native, name, first_row, dtype):
    depths = [0] * first_row + shuffled(range(255))
    got, expected = decode_mx(getattr(native.dequant, name), depths, dtype)
    assert (got == expected).all(1).tolist() == [depth <= MX_DEPTHS[name, dtype] for depth in depths]


@each_mx
def test_deeper_mx_blocks_fade_and_never_wrap_around(native, name, dtype):
    depths = list(range(MX_DEPTHS[name, dtype] + 1, 255))
    got, expected = decode_mx(getattr(native.dequant, name), depths, dtype)
    assert ((got - expected).abs() <= expected.abs()).all()


@each_mx
def test_an_all_zero_mx_block_above_the_largest_scale_stays_zero(native, name, dtype):
    decoder = getattr(native.dequant, name)
    assert factors(decoder, [decoder.store(exponent, 0) for exponent in range(255)], dtype).isfinite().all()


def test_every_int4_code_in_every_position_whatever_its_neighbours(native):
    """Pairs count in bf16's smallest steps, and odd ones in sixteens."""
    rng = random.Random(0)
    rows = [[code if i == place else rng.randrange(16) for i in range(8)] for place in range(8) for code in range(16)]
    steps = 2.0**-133 * torch.tensor([1, 1, 16, 16] * 2, dtype=torch.float64)
    assert torch.equal(unpack(native.dequant.int4.codes, rows, BF16).double(), torch.tensor(rows) * steps)


def int4_scales(decoder, scales, dtype):
    """What one step of a code is worth under each scale, which is relative to its row's exponent."""
    stored = [decoder.store(scale) for scale in scales.tolist()]
    words = [first | second << 16 for first, second in zip(stored[0::2], stored[1::2], strict=True)]
    step = {BF16: 2.0**-133, FP16: 2.0**-4}[dtype]
    gain = 2.0 ** typed(decoder, "gain", dtype)
    return halves([typed(decoder, "factors", dtype)(word) for word in words], dtype).double() * step * gain


@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 8), (FP16, 11)], ids=str)
def test_an_int4_scale_of_the_tokens_type_is_exact_at_every_depth(native, dtype, bits):
    decoder = native.dequant.int4
    sizes = (1 + torch.arange(2 ** (bits - 1)) / 2 ** (bits - 1)) * 2.0 ** -torch.arange(decoder.OCTAVES + 1)[:, None]
    scales = sizes.flatten().double().copysign(torch.randn(sizes.numel()))
    assert torch.equal(int4_scales(decoder, scales, dtype), scales)


@pytest.mark.parametrize(("dtype", "bound"), [(BF16, 2.0**-8 + 2.0**-11), (FP16, 2.0**-11)], ids=str)
def test_other_int4_scales_are_rounded_to_nearest(native, dtype, bound):
    scales = torch.cat([1 + torch.rand(4094), torch.tensor([2 - 2.0**-23, -2 + 2.0**-23])]).double()
    assert ((int4_scales(native.dequant.int4, scales, dtype) / scales - 1).abs() <= bound).all()


def test_a_zeroed_int4_record_has_finite_factors(native, dtype):
    assert halves([typed(native.dequant.int4, "factors", dtype)(0)], dtype).isfinite().all()
