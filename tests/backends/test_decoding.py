"""The real decoders, exhaustively and exactly. A one-hot token makes grouped_gemm return a column of the weight."""

import dataclasses

import pytest
import torch

import fp8moe
import oracle
from cases import E4M3, HALF_DTYPES, KINDS, int32, random_weight, with_codes
from fp8moe import QTensor

pytestmark = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)

K = 256
MX = ["mxfp8", "mxfp4"]
BLOCKS = ["fp8_block", "block64", "block32", "fp8_group"]
# How far below its row's largest scale an MX block still decodes exactly, in powers of two.
MX_DEPTH = {torch.bfloat16: 100, torch.float16: 22}
# A largest scale with which the type holds every code at every such depth. For fp16 there is only one.
MX_LARGEST = {torch.bfloat16: 127 + 50, torch.float16: 127 + 7}


@pytest.fixture
def target(weight_only_target):
    return weight_only_target


def products(target, weight, x):
    """x times the one expert's weight, from tiles of each size: the rows in a call choose among them."""
    packed, x = target.prepare_weight(weight), target.put(x)
    for rows in (4, 32, 256) if target.device == "cuda" else (256,):
        counts = target.put(int32([rows]))
        y = torch.cat([fp8moe.grouped_gemm(part, packed, counts) for part in x.split(rows)])
        yield rows, y.cpu().double()


def check_between(target, weight, x, low, high):
    for rows, y in products(target, weight, x):
        wrong = (~((low <= y) & (y <= high))).nonzero()
        assert not len(wrong), (
            f"{len(wrong)} wrong in calls of {rows} rows. (token, weight row, got, expected): "
            f"{[(t, n, y[t, n].item(), low[t, n].item()) for t, n in wrong[:8].tolist()]}"
        )


def check_exact(target, weight, x):
    expected = x.double() @ oracle.values(weight, 0).T
    assert expected.any() and torch.equal(expected.to(x.dtype).double(), expected), "the test's own values are wrong"
    check_between(target, weight, x, expected, expected)


def check_rounded_once(target, weight, x):
    """Allows a few float32 roundings before the last. Results too large for the type are not checked."""
    exact = x.double() @ oracle.values(weight, 0).T
    low, high = ((exact + sign * 2.0**-18 * exact.abs()).to(x.dtype).double() for sign in (-1, 1))
    held = low.isfinite() & high.isfinite()
    check_between(target, weight, x, low.where(held, -torch.inf), high.where(held, torch.inf))


def one_hot(dtype, value=1.0, columns=K):
    return (value * torch.eye(columns)).to(dtype)


def weight_of(kind, codes):
    """One expert, whose scales are random and near 1."""
    return with_codes(random_weight(1, *codes.shape, kind, gain=1024), codes[None])


def with_scale(weight, scale):
    return dataclasses.replace(weight, scale=scale.to(weight.scale.dtype).reshape(weight.scale.shape))


def with_powers_of_two(weight):
    """Rounds the float scales, so that 16 bits hold every value."""
    name = "scale" if weight.global_scale is None else "global_scale"
    scale = getattr(weight, name)
    if scale.dtype != torch.float32:
        return weight
    return dataclasses.replace(weight, **{name: (2 ** scale.abs().log2().round()).copysign(scale)})


def rolling_codes(shifts):
    """A row for each shift. Over 8 consecutive shifts, each block of 32 holds every code."""
    return (torch.arange(K) + 32 * shifts[:, None]) % 256


@pytest.mark.parametrize("kind", KINDS)
def test_every_code_at_every_position_of_a_block(target, kind, dtype):
    """Weights are packed in blocks of 32 x 64. Each block here is the one before it, plus one."""
    count = 16 if "fp4" in kind or "int4" in kind else 256
    blocks = torch.arange(count).view(-1, 1, K // 64, 1)
    codes = (blocks + torch.randint(count, (32, 1, 64))) % count
    check_exact(target, with_powers_of_two(weight_of(kind, codes.view(-1, K))), one_hot(dtype))


def test_every_fp4_code_with_every_e4m3_scale(target, dtype):
    """127 is prime, so over 127 slabs each scale also comes to every position in a slab."""
    rows = torch.arange(127 * 32)[:, None]
    scales = ((rows + 7 * torch.arange(K // 16)) % 127).to(torch.uint8).view(E4M3)
    weight = weight_of("nvfp4", (rows + torch.arange(K)) % 16)
    check_exact(target, QTensor(weight.data, scales[None], "nvfp4", torch.tensor([0.125])), one_hot(dtype))


@pytest.mark.parametrize("kind", MX)
def test_every_code_at_every_depth_below_the_largest_mx_scale(target, kind, dtype):
    depths = MX_DEPTH[dtype] + 1
    rows = torch.arange(8 * depths)
    depth = rows[:, None] % depths
    scales = MX_LARGEST[dtype] - depth * (torch.arange(8) != depth % 8)
    check_exact(target, with_scale(weight_of(kind, rolling_codes(rows // depths)), scales), one_hot(dtype))


@pytest.mark.parametrize("size", ["small", "one", "large"])
@pytest.mark.parametrize("kind", MX)
def test_the_largest_mx_scale_may_be_any_byte(target, kind, size, dtype):
    """A code is kept where its result is a normal number. Rows that keep none must give zeros."""
    small, large = {torch.bfloat16: (2.0**-40, 2.0**40), torch.float16: (2.0**-14, 2.0**15)}[dtype]
    token = {"small": small, "one": 1.0, "large": large}[size]
    rows = torch.arange(255)
    codes, scales = rolling_codes(rows), (rows[:, None] - torch.arange(8) % 2).clamp(min=0)
    weight = with_scale(weight_of(kind, codes), scales)
    sizes, limits = oracle.values(weight, 0).abs(), torch.finfo(dtype)
    held = (token * sizes >= limits.tiny) & (token * sizes <= limits.max)
    if target.backend == "reference":  # It holds weights in float32.
        held &= sizes < 2.0**128
    check_exact(target, with_codes(weight, (codes * held)[None]), one_hot(dtype, token))


@pytest.mark.parametrize("negative", [False, True], ids=["zeros", "signed-zeros"])
@pytest.mark.parametrize("kind", MX)
def test_a_zero_block_with_a_huge_mx_scale_harms_no_other(target, kind, negative, dtype):
    rows = torch.arange(64)
    zero = torch.arange(8) == rows[:, None] % 8
    zero[-1] = True
    signs = negative * (8 if kind == "mxfp4" else 128) * torch.randint(2, (64, K))
    codes = torch.where(zero.repeat_interleave(32, 1), signs, rolling_codes(rows // 8))
    scales = torch.where(zero, 254 - rows[:, None] % 3, torch.randint(120, 128, zero.shape))
    check_exact(target, with_scale(weight_of(kind, codes), scales), one_hot(dtype))


@pytest.mark.parametrize("kind", MX)
def test_one_value_anywhere_keeps_an_mx_block_from_counting_as_zero(target, kind, dtype):
    """Row n has the smallest code at column n, in a block whose scale is above the others'."""
    hot = torch.eye(K, dtype=torch.int64)
    lone = hot.view(K, 8, 32).any(2)
    codes = torch.where(lone.repeat_interleave(32, 1), hot, rolling_codes(torch.arange(K)))
    check_exact(target, with_scale(weight_of(kind, codes), 120 + 12 * lone), one_hot(dtype))


def int4_weight(scale, zero_point=None):
    """Each group of 32 holds every code twice."""
    codes = (torch.arange(len(scale))[:, None] + torch.arange(K)) % 16
    weight = with_codes(random_weight(1, len(scale), K, "int4"), codes[None])
    return dataclasses.replace(weight, scale=scale[None], zero_point=zero_point)


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_an_int4_weight_is_rounded_once_under_every_scale_of_the_tokens_type(target, has_zero_points, dtype):
    """17 is prime, so each zero point meets many scales, at every position."""
    steps = round(1 / torch.finfo(dtype).eps)
    index = torch.arange(4 * steps).view(-1, 8)
    scale = ((1 + index % steps / steps) * 2.0 ** -(index // steps) * (-1) ** (index // 3)).to(dtype)
    weight = int4_weight(scale, (index % 17).to(torch.uint8)[None] if has_zero_points else None)
    rounded = oracle.values(weight, 0).T.to(dtype).double()
    check_between(target, weight, one_hot(dtype), rounded, rounded)


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_int4_scales_far_below_the_largest_or_zero(target, has_zero_points, dtype):
    depths, largest = {torch.bfloat16: (29, 2.0**60), torch.float16: (25, 2.0**10)}[dtype]
    rows, groups = torch.arange(8 * depths)[:, None], torch.arange(8)
    scale = torch.where(groups == rows % 8, largest, 1.25 * largest * 2.0 ** -(rows // 8))
    scale[groups == (rows + 3) % 8] = 0
    zero_point = ((rows + groups) % 17).to(torch.uint8)[None] if has_zero_points else None
    check_exact(target, int4_weight(scale, zero_point), one_hot(dtype))


def test_a_zero_int4_group_with_a_huge_scale_harms_no_other(target, dtype):
    zero = torch.arange(8) == torch.arange(64)[:, None] % 8
    zero[-1] = True
    zero_point = torch.randint(16, (1, 64, 8), dtype=torch.uint8)
    weight = int4_weight(torch.where(zero, 2.0**100, 0.375), zero_point)
    codes = torch.where(zero, zero_point, torch.randint(16, zero.shape)).repeat_interleave(32, 2)
    check_exact(target, with_codes(weight, codes), one_hot(dtype))


@pytest.mark.parametrize("kind", ["fp8_tensor", "fp8_channel", *BLOCKS, "nvfp4"])
def test_float_scales_and_tokens_keep_all_their_bits(target, kind, dtype):
    weight = weight_of(kind, torch.randint(256, (160, K)))
    check_rounded_once(target, weight, one_hot(dtype, 1 + torch.finfo(dtype).eps))


@pytest.mark.parametrize("kind", BLOCKS)
def test_block_scales_far_below_the_largest_or_zero(target, kind, dtype):
    """In each row of the grid, one scale is up to 2^80 times the others, and one is zero. The last row is all zero."""
    weight = weight_of(kind, torch.randint(256, (7 * 128, 512)))
    scales = 1 + torch.rand(weight.scale.shape[1:])
    rows, columns = torch.arange(len(scales)), scales.shape[1]
    scales[rows, rows % columns] *= 2.0 ** torch.tensor([79, 60, 79, 40, 20, 79, 1])[rows % 7]
    scales[rows, (rows + 1 + rows // 2 % 3) % columns] = 0
    scales[-1] = 0
    check_rounded_once(target, with_scale(weight, scales), one_hot(dtype, columns=512))


@pytest.mark.parametrize("kind", BLOCKS)
def test_cancelling_blocks_leave_the_low_bits_of_a_scale(target, kind, dtype):
    """Each result is 2^-9 + 2^-12. A scale rounded to bf16 would leave 0, and one rounded to fp16 2^-9."""
    one, minus_one = 0x38, 0xB8
    weight = weight_of(kind, torch.tensor([one, minus_one]).repeat_interleave(K // 2).repeat(32, 1))
    scales = torch.ones_like(weight.scale)
    scales[..., : scales.shape[-1] // 2] += 2.0**-9 + 2.0**-12
    check_exact(target, with_scale(weight, scales), one_hot(dtype, columns=K // 2).repeat(2, 2))


@pytest.mark.parametrize("kind", ["fp8_tensor", "fp8_channel", *BLOCKS, *MX, "nvfp4", "int4"])
def test_nothing_overflows_before_a_scale_is_applied(target, kind, dtype):
    """Tokens near fp16's largest meet the largest code in every column, under a scale of 2^-21."""
    weight = weight_of(kind, torch.full((32, K), 7 if kind.endswith("fp4") else 0x7E))
    if kind == "nvfp4":
        weight = with_scale(weight, torch.full(weight.scale.shape, 448.0))
        weight = dataclasses.replace(weight, global_scale=torch.tensor([2.0**-21]))
    else:
        weight = with_scale(weight, torch.full(weight.scale.shape, 127 - 21 if kind in MX else 2.0**-21))
    check_exact(target, weight, torch.full((256, K), 7.0 * 2**13, dtype=dtype))
