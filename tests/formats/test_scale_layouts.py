"""The 128x4 swizzle and DeepGEMM's layouts, against their index formulas."""

import itertools
import math

import pytest
import torch

import fp8moe
from cases import REFERENCE, int32, random_weight
from fp8moe import QTensor, deepgemm_scales, quantize, swizzle_expert_scales, swizzle_scales, unswizzle_scales
from twins import assert_equals_twin, assert_same_results

SHAPES = [(1, 1), (130, 5), (300, 90), (128, 4), (2, 3, 129, 7), (0, 4), (5, 0), (0, 3, 3)]
SWIZZLED = ["mxfp8", "nvfp4", "mxfp4"]


def random_bytes(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8)


def by_formula(scale):
    *batch, rows, columns = scale.shape
    r, c, tiles = torch.arange(rows)[:, None], torch.arange(columns), math.ceil(columns / 4)
    offsets = 512 * (r // 128 * tiles + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    result = scale.new_zeros(*batch, 512 * math.ceil(rows / 128) * tiles)
    result[..., offsets.flatten()] = scale.flatten(-2)
    return result


@pytest.mark.racecheck
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_swizzle_and_back(any_device, shape):
    scale = random_bytes(*shape)
    swizzled = swizzle_scales(scale.to(any_device))
    assert_same_results(swizzled, by_formula(scale))
    assert_same_results(unswizzle_scales(swizzled, *shape[-2:]), scale)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu, torch.float8_e4m3fn], ids=str)
def test_swizzle_takes_views(any_device, dtype):
    scale = random_bytes(3, 21, 280)
    swizzled = swizzle_scales(scale.to(any_device).view(dtype)[::2, 1:, 1::2].mT)
    assert_same_results(swizzled, by_formula(scale[::2, 1:, 1::2].mT))
    shifted = torch.nn.functional.pad(swizzled[0], (1, 0)).view(dtype)[1:]
    assert_same_results(unswizzle_scales(shifted, 140, 20), scale[0, 1:, 1::2].mT)


COUNTS = {
    "edges": [0, 1, 127, 128, 129, 0, 15],
    "spare-rows": [3, 0, 40],
    "bad": [-5, 300, 2**31 - 1, 2**31 - 1, 7],
    "one-each": [1] * 70,
    "many": [0, 2, -1, 0, 0] * 409,
    "none": [],
}


@pytest.mark.racecheck
@pytest.mark.parametrize(("rows", "columns"), [(400, 9), (0, 4), (7, 0)])
@pytest.mark.parametrize("counts", COUNTS.values(), ids=COUNTS)
def test_each_expert_is_padded_on_its_own(any_device, counts, rows, columns):
    scale = random_bytes(rows, columns)
    swizzled, starts = swizzle_expert_scales(scale.to(any_device), int32(counts).to(any_device))
    ends = list(itertools.accumulate((max(count, 0) for count in counts), initial=0))
    runs = [scale[start:end] for start, end in itertools.pairwise(ends)]
    assert starts.tolist() == list(itertools.accumulate((128 * math.ceil(len(run) / 128) for run in runs), initial=0))
    expected = torch.cat([random_bytes(0), *(by_formula(run) for run in runs if len(run))])
    assert_same_results(swizzled[: len(expected)], expected)
    assert not swizzled[len(expected) :].any()


@pytest.mark.parametrize("format", SWIZZLED)
def test_a_swizzled_qtensor_acts_as_the_plain_one(any_device, format):
    values = torch.randn(2, 130, 200, device=any_device)
    plain, swizzled = quantize(values, format), quantize(values, format, swizzle=True)
    assert swizzled.is_swizzled and not plain.is_swizzled and "swizzled" in repr(swizzled)
    assert_same_results(swizzled.scale, swizzle_scales(plain.scale))
    assert_same_results(swizzled.unswizzled(), plain)
    assert_same_results(swizzled.to("cpu").dequantize(), plain.dequantize())
    assert_same_results(swizzled.dequantize_matrix((1,)), plain.dequantize()[1])
    assert_same_results(quantize(swizzled, "fp8_block"), quantize(plain, "fp8_block"))


@pytest.mark.parametrize("format", SWIZZLED)
def test_preparing_gives_the_same_with_swizzled_scales(weight_only_target, format):
    w13, w2 = torch.randn(2, 144, 200), torch.randn(2, 200, 72)

    def packed(swizzle):
        weights = weight_only_target.put([quantize(w, format, swizzle=swizzle) for w in (w13, w2, w2[0])])
        experts = fp8moe.prepare_experts(*weights[:2], backend=weight_only_target.backend, weight_only=True)
        return [*experts.tensors(), *weight_only_target.prepare_weight(weights[2]).tensors()]

    assert_same_results(packed(swizzle=True), packed(swizzle=False))


def test_the_pack_ops_take_swizzled_scales():
    q = quantize(torch.randn(2, 40, 64), "nvfp4", swizzle=True)
    packed, _ = torch.ops.fp8moe.pack_weight([q.data], [q.scale], [q.global_scale], "nvfp4", [128])
    assert_same_results(packed, REFERENCE.prepare_weight(q.unswizzled()).tensors())


@pytest.mark.parametrize("rows", [1, 8, 131])
def test_deepgemm_sm90_activations_are_column_major(any_device, rows):
    q = random_weight(3, rows, 600, "fp8_group")
    scale, padded = deepgemm_scales(q.to(any_device), "sm90"), 4 * math.ceil(rows / 4)
    assert scale.stride() == (5 * padded, 1, padded)
    assert_same_results(scale, q.scale)


def test_deepgemm_sm90_weights_are_plain_floats(any_device):
    q = random_weight(2, 130, 300, "e8m0")
    scale = deepgemm_scales(q.to(any_device), "sm90")
    assert scale.is_contiguous()
    assert_same_results(scale, q.scale.float())


@pytest.mark.parametrize("kind", ["fp8_group", "fp8_block", "block32", "e8m0", "mxfp8", "mxfp4"])
def test_deepgemm_sm100_packs_four_exponents_for_every_row(any_device, kind):
    q = random_weight(2, 131, 600, kind)
    exponents = q.scale.view(torch.uint8) if q.scale.element_size() == 1 else random_bytes(*q.scale.shape) % 254 + 1
    if q.scale.dtype == torch.float32:
        q = QTensor(q.data, 2.0 ** (exponents.float() - 127), q.format, block=q.block)
    per_row = exponents[:, torch.arange(131) // (q.block[0] if q.format == "fp8_block" else 1)]
    expected = torch.nn.functional.pad(per_row, (0, -per_row.shape[-1] % 4)).contiguous().view(torch.int32)
    words = deepgemm_scales(q.to(any_device), "sm100")
    assert words.stride() == (132 * expected.shape[-1], 1, 132)
    assert_same_results(words, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("wrong", [1.5, 0.0101, -2.0, torch.inf])
def test_deepgemm_sm100_never_drops_a_mantissa(any_device, wrong, dtype):
    scale = torch.tensor([[0.25, wrong, 0.0, 1.0]], dtype=dtype, device=any_device)
    [[word, *_]] = torch.ops.fp8moe.transpose_scales(scale, 1, 1, True).cpu()
    assert word[None].view(torch.uint8).tolist() == [125, 255, 0, 127]
    q = QTensor(torch.zeros(1, 512, device=any_device).to(torch.float8_e4m3fn), scale, "fp8_group")
    if any_device == "cpu":
        with pytest.raises(ValueError, match="powers of two"):
            deepgemm_scales(q, "sm100")
    else:
        assert deepgemm_scales(q, "sm100").item() == word


@pytest.mark.gpu
@pytest.mark.racecheck
@pytest.mark.parametrize("pack_exponents", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.uint8], ids=str)
def test_transposed_scales_equal_the_twin_with_their_padding(dtype, pack_exponents):
    scale = torch.randint(256, (2, 7, 100 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    assert_equals_twin(lambda scale: torch.ops.fp8moe.transpose_scales(scale.mT, 299, 3, pack_exponents), scale)


@pytest.mark.gpu
@pytest.mark.graph
def test_a_graph_reads_new_counts():
    scale, counts = random_bytes(300, 6).cuda(), int32([100, 200]).cuda()
    swizzle_expert_scales(scale, counts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = swizzle_expert_scales(scale, counts)
    counts.copy_(int32([129, 3]))
    graph.replay()
    assert_same_results(result, swizzle_expert_scales(scale.cpu(), counts.cpu()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: swizzle_scales(torch.ones(4, 4)), TypeError, "scale: .*uint8.*got torch.float32"),
        (lambda: swizzle_scales(random_bytes(4)), ValueError, r"scale: .*got \[4\]"),
        (lambda: unswizzle_scales(random_bytes(512), 129, 4), ValueError, r"swizzled: .*1024.*got \[512\]"),
        (lambda: unswizzle_scales(random_bytes(512), -1, 4), ValueError, "rows: .*got -1"),
        (lambda: unswizzle_scales(random_bytes(512), 1, 4.0), TypeError, "cols: .*got float"),
        (lambda: swizzle_expert_scales(random_bytes(4, 4), torch.ones(2).long()), TypeError, "counts: .*int64"),
        (lambda: swizzle_expert_scales(random_bytes(4, 4), int32([[1]])), ValueError, r"counts: .*got \[1, 1\]"),
        (lambda: swizzle_expert_scales(random_bytes(1, 4, 4), int32([1])), ValueError, r"scale: .*got \[1, 4, 4\]"),
        (lambda: deepgemm_scales(torch.ones(4, 4), "sm90"), TypeError, "tensor: .*got Tensor"),
        (lambda: deepgemm_scales(random_weight(1, 4, 32), "sm80"), ValueError, "layout: .*got 'sm80'"),
        (lambda: deepgemm_scales(random_weight(1, 4, 32, "mxfp8"), "sm90"), ValueError, "tensor: .*got mxfp8"),
        (lambda: deepgemm_scales(random_weight(1, 4, 32, "block64"), "sm100"), ValueError, r"block .*got \(64, 64\)"),
        (lambda: torch.ops.fp8moe.transpose_scales(torch.ones(2, 2), 5, 2, False), ValueError, r"scale: .*\[2, 2\]"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()
