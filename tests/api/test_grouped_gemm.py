"""grouped_gemm. On rows that are already quantized little is left to round, so the bound is tight."""

import pytest
import torch

import fp8moe
import oracle
from cases import E4M3, FORMATS, REFERENCE, ROWS_PER_EXPERT, VIEWS, dirty, int32, random_tokens, random_weight
from fp8moe import QTensor
from oracle import TIGHT, assert_close, assert_same_bits

KINDS = [pytest.param(None, marks=pytest.mark.any_kind, id="default"), "fp8_channel", "fp8_tensor", "block32"]


def check(target, weight, *all_counts, format="fp8_group"):
    packed = target.prepare_weight(weight)
    for counts in all_counts:
        x = fp8moe.quantize(random_tokens(sum(counts), oracle.pieces(weight)[0].shape[-1]), format)
        y = fp8moe.grouped_gemm(target.put(x), packed, target.put(int32(counts)))
        assert_close(y, oracle.grouped_gemm(x, weight, int32(counts)), TIGHT)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", ROWS_PER_EXPERT)
def test_rows_per_expert(target, rows, kind):
    check(target, random_weight(2, 384, 384, kind), [rows, rows])


@pytest.mark.parametrize("format", ["fp8_group", "fp8_channel", "fp8_tensor"])
@pytest.mark.parametrize("kind", ["e8m0", "block64", "halves"])
def test_experts_of_every_size_in_one_call(target, kind, format):
    counts = [0, *ROWS_PER_EXPERT[:-1], 0, 1]
    check(target, random_weight(len(counts), 272, 264, kind), counts, format=format)


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel", "block32"])
@pytest.mark.parametrize(
    ("n", "k"), [(128, 128), (264, 136), (192, 192), (88, 216), (77, 131), (513, 385), (40, 1), (33, 8), (300, 88)]
)
def test_sizes_off_the_grid(target, n, k, kind):
    check(target, random_weight(3, n, k, kind), [3, 0, 9], [150, 70, 1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", [2048, 2136, 7168])
def test_few_rows_with_a_long_reduction(target, k, kind):
    check(target, random_weight(2, 264, k, kind), [0, 1], [5, 9], [64, 0], [30, 33])


def test_many_experts(target):
    check(target, random_weight(1025, 64, 64), [e % 3 * (e % 5 == 4) for e in range(1025)])


@pytest.mark.parametrize(
    "pieces",
    [
        [(256, "fp8_block"), (128, "fp8_block"), (72, "fp8_block")],
        [(192, "fp8_block"), (100, "fp8_block")],
        [(100, "fp8_tensor"), (28, "fp8_tensor"), (131, "fp8_tensor")],
        [(128, "fp8_channel"), (128, "fp8_block"), (50, "fp8_tensor")],
        [(45, "fp8_channel"), (130, "block64"), (50, "fp8_tensor")],
    ],
    ids=["on-grid", "off-grid", "tensors", "mixed", "mixed-fine"],
)
def test_joined_weights(target, pieces):
    check(target, [random_weight(2, rows, 200, kind) for rows, kind in pieces], [4, 7], [140, 90])


def test_a_single_matrix(target):
    weight = random_weight(1, 136, 256)
    x, counts = fp8moe.quantize(random_tokens(10, 256), "fp8_group"), int32([10])
    packed = target.prepare_weight(QTensor(weight.data[0], weight.scale[0], weight.format))
    y = fp8moe.grouped_gemm(target.put(x), packed, target.put(counts))
    assert_close(y, oracle.grouped_gemm(x, weight, counts), TIGHT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("k", [256, 216, 131])
def test_sixteen_bit_rows(target, k, dtype):
    weight, x, counts = random_weight(3, 200, k), random_tokens(180, k, dtype=dtype), int32([9, 170, 1])
    y = fp8moe.grouped_gemm(target.put(x), target.prepare_weight(weight), target.put(counts))
    assert y.dtype == dtype
    assert_close(y, oracle.grouped_gemm(x, weight, counts), target.gemm_bound)


def test_every_finite_code_is_read_exactly(target):
    codes = torch.arange(256, dtype=torch.uint8)
    data = codes.masked_fill(codes % 128 == 127, 0).view(E4M3).reshape(1, 256, 1)
    packed = target.prepare_weight(QTensor(data, torch.ones(1), "fp8_tensor"))
    x = QTensor(torch.ones(1, 1).to(E4M3), torch.tensor(1.0), "fp8_tensor")
    y = fp8moe.grouped_gemm(target.put(x), packed, target.put(int32([1])))
    assert y.flatten().tolist() == data.float().flatten().tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gain", [1e-20, 1e20])
def test_extreme_scales_that_cancel(target, gain, kind, dtype):
    weight, counts = random_weight(2, 136, 256, kind, gain=gain), int32([3, 140])
    x = fp8moe.quantize(random_tokens(143, 256).float() / gain, "fp8_group")
    out = torch.empty(143, 136, dtype=dtype, device=target.device)
    fp8moe.grouped_gemm(target.put(x), target.prepare_weight(weight), target.put(counts), out=out)
    assert_close(out, oracle.grouped_gemm(x, weight, counts), TIGHT)


@pytest.mark.parametrize("kind", KINDS)
def test_results_near_the_largest_float32(target, kind):
    weight, counts = random_weight(2, 136, 4096, kind), int32([3, 140])
    x = fp8moe.quantize(random_tokens(143, 4096).float() * 1e36, "fp8_group")
    y = fp8moe.grouped_gemm(target.put(x), target.prepare_weight(weight), target.put(counts))
    assert_close(y, oracle.grouped_gemm(x, weight, counts), TIGHT)


@pytest.mark.any_kind
@pytest.mark.parametrize(
    ("counts", "live"),
    [([3, 0, 4], 7), ([-5, 6, -1], 6), ([0, 0, 0], 0), ([15, 15, 15], 20), ([2, 2**31 - 1, 2**31 - 1], 20)],
)
def test_rows_past_the_counts_are_neither_read_nor_written(target, counts, live):
    weight, x, counts = random_weight(3, 136, 256), random_tokens(20, 256), int32(counts)
    packed = target.prepare_weight(weight)
    clean = fp8moe.grouped_gemm(target.put(x), packed, target.put(counts))
    assert_close(clean, oracle.grouped_gemm(x, weight, counts), target.gemm_bound)

    x[live:] = torch.nan
    out, expected = (dirty((24, 136), x.dtype, target.device) for _ in range(2))
    workspace = dirty((packed.workspace_bytes(20) + 1,), torch.uint8, target.device)
    fp8moe.grouped_gemm(target.put(x), packed, target.put(counts), out=out[:20], workspace=workspace[:-1])
    expected[:live] = clean[:live]
    assert_same_bits(out, expected)
    assert workspace[-1] == 0xFF


def test_no_rows(target):
    packed = target.prepare_weight(random_weight(2, 136, 256))
    assert fp8moe.grouped_gemm(target.put(random_tokens(0, 256)), packed, target.put(int32([0, 0]))).shape == (0, 136)


@pytest.mark.parametrize("view", VIEWS)
def test_views(target, view):
    packed, counts = target.prepare_weight(random_weight(2, 136, 256)), target.put(int32([140, 10]))
    x = target.put(fp8moe.quantize(random_tokens(150, 256), "fp8_group"))
    expected = fp8moe.grouped_gemm(x, packed, counts)
    out = view(torch.zeros_like(expected))
    fp8moe.grouped_gemm(QTensor(view(x.data), view(x.scale), x.format), packed, view(counts), out=out)
    assert_same_bits(out, expected)


@pytest.mark.parametrize("rows", [5, 300])
def test_out_may_be_x(target, rows):
    packed, counts = target.prepare_weight(random_weight(2, 512, 512)), target.put(int32([rows, rows]))
    x = target.put(random_tokens(2 * rows, 512))
    expected = fp8moe.grouped_gemm(x, packed, counts)
    assert_same_bits(fp8moe.grouped_gemm(x, packed, counts, out=x), expected)


def test_update(target):
    old, new = random_weight(2, 136, 256), random_weight(2, 136, 256)
    packed = target.prepare_weight(old)
    packed.update(target.put(new))
    for got, expected in zip(packed.tensors(), target.prepare_weight(new).tensors(), strict=True):
        assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("format", FORMATS)
def test_reference_takes_every_format(format):
    check(REFERENCE, random_weight(3, 130, 208, format), [4, 0, 9])
