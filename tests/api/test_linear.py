"""linear's values. On rows that are already quantized little is left to round, so the bound is tight."""

import dataclasses

import pytest
import torch

import fp8moe
import oracle
from cases import DECODERS, E4M3, FORMATS, HALF_DTYPES, KINDS, int32, random_tokens, random_weight, triton_for
from fp8moe import QTensor
from oracle import TIGHT, assert_same_bits

# Each side of every token tile.
TOKENS = [1, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 300]
BIAS_DTYPES = [torch.float32, *HALF_DTYPES]


def fitted(target, kind):
    return triton_for(kind) if target.backend == "triton" else target


def quantized(target, weight, x):
    """triton would round the rows again for MX weights, unless their scales are powers of two."""
    is_mx = oracle.pieces(weight)[0].format in ("mxfp8", "mxfp4")
    return fp8moe.quantize(x, "fp8_group", rounding="up" if is_mx and target.backend == "triton" else None)


def quantized_bound(target):
    return oracle.FP4_GEMM if target.fp4_activations else TIGHT


def assert_close(got, expected, bound, label="result"):
    """A result of a few values scatters as much as a single row does."""
    oracle.assert_close(got, expected, bound if got.numel() > 2000 else bound._replace(overall=bound.row), label)


def rows_of(x, rows):
    return QTensor(x.data[rows], x.scale[rows], x.format)


def check(target, weight, token_counts, bias_dtype=torch.float32):
    """The calls share one run of the oracle, and each takes the last rows, so no two start alike."""
    packed, bound = target.prepare_weight(weight), quantized_bound(target)
    x = quantized(target, weight, random_tokens(max(token_counts), weight.shape[-1]))
    products = oracle.linear(x, weight)
    bias = torch.randn(products.shape[1]).to(bias_dtype)
    for tokens in token_counts:
        rows, expected = target.put(rows_of(x, slice(-tokens, None))), products[-tokens:]
        assert_close(fp8moe.linear(rows, packed), expected, bound, f"{tokens} tokens")
        y = fp8moe.linear(rows, packed, target.put(bias))
        assert_close(y, expected + bias.double(), bound, f"{tokens} tokens with a bias")


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_at_every_tile(target, kind):
    target = fitted(target, kind)
    weight = random_weight(1, 328, 1184, kind)
    check(target, weight, TOKENS)

    packed, x, bias = target.prepare_weight(weight), random_tokens(300, 1184), torch.randn(328)
    expected = oracle.linear(x, weight, bias)
    for dtype in HALF_DTYPES:
        for tokens in TOKENS:
            y = fp8moe.linear(target.put(x[-tokens:].to(dtype)), packed, target.put(bias))
            assert y.dtype == dtype
            assert_close(y, expected[-tokens:], target.gemm_bound, f"{tokens} tokens in {dtype}")


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel", "mxfp8", "nvfp4", "mxfp4"])
def test_calls_on_each_side_of_filling_the_gpu(gpu_target, kind):
    """17 tiles of 128 along N, so that 132 SMs are full from the eighth tile of tokens."""
    target = fitted(gpu_target, kind)
    check(target, random_weight(1, 2120, 288, kind), [1, 64, 400, 896, 897, 2100])


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
def test_more_tiles_along_n_than_the_gpu_has_sms(gpu_target, kind):
    check(gpu_target, random_weight(1, 20_040, 256, kind), [1, 17, 130])


@pytest.mark.parametrize("kind", ["fp8_block", "block32", "mxfp8", "nvfp4"])
def test_deepseek_v2_lite_sizes_with_ragged_blocks(target, kind):
    target = fitted(target, kind)
    token_counts = [1, 7, 33, 130] if target.device == "cuda" else [7]
    check(target, random_weight(1, 576, 10944, kind), token_counts)


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_tensor", "block32"])
def test_sizes_off_the_grid(target, kind):
    for n, k in [(40, 1), (40, 7), (33, 8), (77, 131), (264, 136), (513, 385), (88, 2137)]:
        check(target, random_weight(1, n, k, kind), [1, 9, 70, 150])


@pytest.mark.parametrize(("kind", "k"), [("mxfp8", 32), ("mxfp8", 1120), ("nvfp4", 16), ("nvfp4", 1104), ("mxfp4", 96)])
def test_grouped_scales_off_the_grid(weight_only_target, kind, k):
    check(weight_only_target, random_weight(1, 77, k, kind), [1, 9, 70, 150])


@pytest.mark.parametrize("n", [1, 7])
def test_a_few_outputs(target, n):
    """Small integers, whose sums are exact: a relative bound on so short a row would fail where its terms cancel."""
    for k in (1, 7, 1100):
        codes, values, bias = torch.randint(-2, 3, (n, k)), torch.randint(-2, 3, (140, k)), torch.randint(9, (n,))
        packed = target.prepare_weight(QTensor(codes.to(E4M3), torch.tensor(0.5), "fp8_tensor"))
        x = QTensor(values.to(E4M3), torch.full((140, 1), 2.0), "fp8_channel")
        expected = (values @ codes.T + bias).bfloat16()
        for tokens in (1, 9, 140):
            y = fp8moe.linear(target.put(rows_of(x, slice(tokens))), packed, target.put(bias.float()))
            assert torch.equal(y.cpu(), expected[:tokens]), f"K = {k}, {tokens} tokens"


@pytest.mark.parametrize("dtype", BIAS_DTYPES, ids=str)
def test_bias_in_each_dtype(target, dtype):
    token_counts = [1, 20, 130, 6000] if target.device == "cuda" else [20]
    check(target, random_weight(1, 333, 520), token_counts, bias_dtype=dtype)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_bias_is_added_before_the_one_rounding(target, dtype):
    """Each product is 131073, past fp16's range and between two bf16 values. The bias needs float32 too."""
    codes, values = torch.zeros(136, 1024), torch.zeros(9000, 1024)
    codes[:, 0], values[:, 0], codes[:, -1], values[:, -1] = 256, 256, 1, 0.5
    packed = target.prepare_weight(QTensor(codes.to(E4M3), torch.tensor(2.0), "fp8_tensor"))
    x, expected = QTensor(values.to(E4M3), torch.ones(9000, 1), "fp8_channel"), torch.arange(136.0)
    for tokens in (1, 20, 130, 9000) if target.device == "cuda" else (20,):
        out = torch.empty(tokens, 136, dtype=dtype, device=target.device)
        fp8moe.linear(target.put(rows_of(x, slice(tokens))), packed, target.put(expected - 131073), out=out)
        assert torch.equal(out.cpu().float(), expected.expand(tokens, -1)), f"{tokens} tokens"


@pytest.mark.parametrize("format", [None, "fp8_group", "fp8_channel", "fp8_tensor"])
def test_leading_dimensions(target, format):
    weight, bias = random_weight(1, 136, 264), torch.randn(136)
    packed = target.prepare_weight(weight)
    for leading in [(5,), (2, 3), (1, 1), (3, 1, 7), *([] if format else [()])]:
        x = random_tokens(*leading, 264)
        x = fp8moe.quantize(x, format) if format else x
        y = fp8moe.linear(target.put(x), packed, target.put(bias))
        assert y.is_contiguous()
        assert_close(y[None], oracle.linear(x, weight, bias)[None], TIGHT if format else target.gemm_bound)


def test_empty_batches(target):
    packed, bias = target.prepare_weight(random_weight(1, 136, 256)), target.put(torch.randn(136))
    for leading in [(0,), (2, 0), (0, 3)]:
        x = target.put(random_tokens(*leading, 256))
        y = fp8moe.linear(x, packed, bias)
        assert (y.shape, y.dtype) == ((*leading, 136), x.dtype)
        assert fp8moe.linear(x, packed, out=y) is y


JOINS = {
    "tensors": [(200, "fp8_tensor"), (28, "fp8_tensor"), (131, "fp8_tensor")],
    "global-scales": [(200, "nvfp4"), (40, "nvfp4"), (77, "nvfp4")],
    "blocks-on-grid": [(256, "fp8_block"), (128, "fp8_block"), (72, "fp8_block")],
    "blocks-off-grid": [(192, "fp8_block"), (100, "fp8_block"), (45, "fp8_block")],
    "mixed": [(45, "fp8_channel"), (130, "block64"), (50, "fp8_tensor")],
    "mx": [(72, "mxfp8"), (131, "mxfp8"), (40, "mxfp8")],
}


def joined(name, k):
    """The pieces differ so much in size that one scale for all would wipe out the smallest."""
    gains = (1, 3e-7, 7e4)
    return [random_weight(1, n, k, kind, gain=gain) for (n, kind), gain in zip(JOINS[name], gains, strict=True)]


@pytest.mark.parametrize("name", JOINS)
def test_each_joined_weight_keeps_its_own_scales(target, name):
    kind, pieces = JOINS[name][0][1], joined(name, 1184)
    target = fitted(target, kind)
    packed, x = target.prepare_weight(pieces), quantized(target, pieces, random_tokens(140, 1184))
    bound = quantized_bound(target)
    bound = bound._replace(row=1.5 * bound.row)  # the rows of a short piece scatter
    for tokens in (1, 20, 140):
        rows = rows_of(x, slice(tokens))
        results = fp8moe.linear(target.put(rows), packed).split([n for n, _ in JOINS[name]], 1)
        for i, (y, piece) in enumerate(zip(results, pieces, strict=True)):
            assert_close(y, oracle.linear(rows, piece), bound, f"piece {i}, {tokens} tokens")


@pytest.mark.parametrize("name", JOINS)
def test_joining_changes_no_value(target, name):
    """Unit rows read the weights back. Rounding the result is off by at most 2^-8, and a changed code by 2^-4."""
    pieces = joined(name, 160)
    target = fitted(target, JOINS[name][0][1])
    packed, expected = target.prepare_weight(pieces), oracle.matrix(pieces, 0).T
    x = QTensor(torch.eye(160).to(E4M3), torch.ones(160, 1), "fp8_channel")
    # Re-basing MXFP8 may round the values that are far below their row's largest.
    slack = 2**-16 * expected.abs().amax(0) if name == "mx" else 0
    for rows in (slice(0, 7), slice(120, 160), slice(None)):
        y = fp8moe.linear(target.put(rows_of(x, rows)), packed).cpu().double()
        assert ((y - expected[rows]).abs() <= 1.01 * 2**-8 * expected[rows].abs() + slack).all()


@pytest.mark.parametrize("kind", DECODERS)
def test_extreme_scales_that_cancel(target, kind):
    target = fitted(target, kind)
    for gain in (1e-20, 1e20):
        weight, bias = random_weight(1, 136, 1152, kind, gain=gain), torch.randn(136)
        packed, x = target.prepare_weight(weight), quantized(target, weight, random_tokens(140, 1152).float() / gain)
        expected = oracle.linear(x, weight, bias)
        for tokens, dtype in [(3, torch.float16), (40, torch.bfloat16), (140, torch.float16)]:
            out = torch.empty(tokens, 136, dtype=dtype, device=target.device)
            fp8moe.linear(target.put(rows_of(x, slice(tokens))), packed, target.put(bias), out=out)
            assert_close(out, expected[:tokens], quantized_bound(target), f"gain {gain}, {tokens} tokens")


def test_zero_rows_and_weights_give_the_bias(target):
    weight, bias = random_weight(1, 136, 1152), target.put(torch.randn(136).bfloat16())
    silent = dataclasses.replace(weight, scale=torch.zeros_like(weight.scale))
    for tokens in (3, 140):
        x = target.put(random_tokens(tokens, 1152))
        for rows, matrix in [(torch.zeros_like(x), weight), (x, silent)]:
            assert_same_bits(fp8moe.linear(rows, target.prepare_weight(matrix), bias), bias.expand(tokens, -1))


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_matrix_serves_linear_and_grouped_gemm(weight_only_target, format):
    target, weight, x = weight_only_target, fp8moe.quantize(torch.randn(136, 256), format), random_tokens(5, 256)
    packed, expected = target.prepare_weight(weight), x.double() @ oracle.values(weight).T
    assert_close(fp8moe.linear(target.put(x), packed), expected, TIGHT)
    assert_close(fp8moe.grouped_gemm(target.put(x), packed, target.put(int32([5]))), expected, TIGHT)
