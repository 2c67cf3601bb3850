"""The quantize and dequantize kernels give the bytes of their twins."""

import functools

import pytest
import torch

from cases import KINDS, random_weight
from fp8moe import QTensor, quantize
from fp8moe.formats.table import KERNEL_FORMATS
from fp8moe.impls import register
from fp8moe.reference import quantizers
from twins import assert_equals_twin, assert_same_results

pytestmark = pytest.mark.gpu

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SWIZZLED = ["mxfp8", "nvfp4", "mxfp4"]
TARGETS = [{"format": format} for format in KERNEL_FORMATS]
TARGETS += [{"format": format, "swizzle": True} for format in SWIZZLED]
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: "-".join(map(str, target.values())))
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def varied(*shape, dtype=torch.bfloat16):
    """Matrices, rows and columns each have their own size, so that no two scales are alike."""
    gains = torch.randn(*shape[:-2], 1, 1) + torch.randn(shape[-2], 1) + torch.randn(shape[-1])
    return (torch.randn(shape) * 2**gains).to(dtype)


def fits(shape, target):
    return shape[-1] % 2 == 0 or "fp4" not in target["format"]


def check(values, target, view=lambda values: values, **options):
    label = f"{list(values.shape)} {options}"
    assert_equals_twin(lambda values: quantize(view(values), **target, **options), values, label=label)


def test_the_kernels_are_what_runs(monkeypatch):
    for name in ("quantize", "dequantize"):
        monkeypatch.delattr(quantizers, name)
    ones = torch.ones(2, 64, device="cuda")
    assert quantize(quantize(ones, "mxfp4"), "mxfp8").dequantize().equal(ones)


@pytest.mark.racecheck
@each_target
def test_one_ragged_stack(target):
    """Each type has a reader of its own, and so have rows that are not aligned."""
    for dtype in DTYPES:
        check(varied(2, 130, 1096, dtype=dtype), target)
    check(varied(2, 130, 1098), target)


@each_dtype
@each_target
def test_shapes(target, dtype):
    shapes = [(1, 2), (1, 8), (3, 1), (2, 128, 256), (2, 3, 5, 48), (257, 136), (33, 131), (2, 131, 70), (9, 2056)]
    for shape in [*shapes, (2, 2, 16392), (1, 40002), (0, 64), (0, 4, 64), (2, 0, 64), (2, 3, 0)]:
        if fits(shape, target):
            check(varied(*shape, dtype=dtype), target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@each_target
def test_views(target, dtype):
    """NaN surrounds the values."""
    values = torch.full((2, 3, 42, 208), torch.nan, dtype=dtype)
    values[:, :, 1:-1, 8:-8] = varied(2, 3, 40, 192)
    views = [
        lambda x: x,
        lambda x: x[1, ::2, ::3, :160],
        lambda x: x[0, :, :, 2:130],
        lambda x: x[0, :, :, 4:132],
        lambda x: x[0, :, :, ::2],
        lambda x: x[0].mT,
        lambda x: x[0].transpose(0, 1),
        lambda x: x.transpose(0, 1),
        lambda x: x[0, :1, :1].expand(2, 5, -1),
    ]
    for view in views:
        check(values, target, lambda values, view=view: view(values[:, :, 1:-1, 8:-8]))


def sweep(dtype):
    """Rows that run through every 16-bit pattern, or through every float32 exponent. Then fractions of each row."""
    if dtype == torch.float32:
        patterns = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32).sort().values
    else:
        patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    rows = patterns.view(dtype).view(-1, 128)
    return torch.cat([rows, rows * (2 ** -torch.randint(16, rows.shape).float()).to(dtype)])


@each_dtype
@each_target
def test_values_of_every_size(target, dtype):
    values = sweep(dtype)
    for rounding in [None] if target["format"] == "nvfp4" else [None, "up", "floor"]:
        check(values.view(32, -1, 128), target, rounding=rounding)


@each_dtype
@each_target
def test_zero_tiny_huge_and_non_finite_blocks(target, dtype):
    info = torch.finfo(dtype)
    sizes = [0.0, -0.0, info.tiny * info.eps, info.tiny, 300 * info.tiny, 3000 * info.tiny, info.max]
    values = torch.rand(len(sizes) + 4, 3, 160).sub(0.5).mul(2).to(dtype)
    values[: len(sizes)] *= torch.tensor(sizes, dtype=dtype)[:, None, None]
    values[len(sizes) :, 1, 37] = torch.tensor([torch.inf, -torch.inf, torch.nan, -torch.nan])
    check(values, target)
    assert_equals_twin(lambda values: quantize(values, **target).dequantize(dtype), values)


@pytest.mark.parametrize("target", [{"format": "fp8_tensor"}, {"format": "nvfp4"}, TARGETS[-2]], ids=str)
def test_given_scales(target):
    values = sweep(torch.bfloat16)
    for scale in (1.0, 0.37, 2e-38, 3e38):
        check(values, target, scale=scale)
    scales = torch.tensor([1.0, 0.01, 0.0, -1.0, 1e-42, torch.inf, torch.nan])
    assert_equals_twin(lambda values, scales: quantize(values, **target, scale=scales), varied(7, 5, 72), scales)


def stored(kind, shape):
    if kind.endswith("-swizzled"):
        return quantize(varied(*shape), kind.removesuffix("-swizzled"), swizzle=True)
    if kind in ("bfloat16", "float16"):
        weight = random_weight(*shape, "fp8_group")
        return QTensor(weight.data, weight.scale.to(getattr(torch, kind)), weight.format)
    return random_weight(*shape, kind)


each_storage = pytest.mark.parametrize(
    "kind", [*KINDS, "halves", "bfloat16", "float16", *(f"{format}-swizzled" for format in SWIZZLED)]
)


def spread_out(q):
    """The same QTensor, with a gap after every element and nothing aligned."""

    def gapped(tensor):
        bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        return torch.stack([bits, bits], -1).view(tensor.dtype)[..., 1]

    return q.map(gapped)


@pytest.mark.racecheck
@each_storage
def test_dequantize(kind):
    for shape in [(2, 130, 200), (3, 6, 1100), (1, 2, 2)]:
        weight = stored(kind, shape)
        assert_equals_twin(lambda q: [q.dequantize(dtype) for dtype in DTYPES], weight, label=str(shape))
        assert_equals_twin(lambda q: spread_out(q).dequantize(), weight, label=str(shape))


@pytest.mark.parametrize("format", SWIZZLED)
def test_dequantize_every_code_with_every_scale(format):
    template = quantize(torch.ones(256, 512), format)
    data = torch.arange(template.data.numel()).to(torch.uint8).view(template.data.dtype).view_as(template.data)
    scale = torch.arange(256, dtype=torch.uint8)[:, None].expand_as(template.scale).view(template.scale.dtype)
    weight = QTensor(data, scale, format, template.global_scale)
    assert_equals_twin(lambda q: [q.dequantize(dtype) for dtype in (*DTYPES, torch.float64)], weight)


@each_storage
def test_convert(kind):
    for shape in [(2, 130, 136), (2, 4, 1100)]:
        assert_equals_twin(lambda q: [quantize(q, **target) for target in TARGETS], stored(kind, shape))


@each_target
def test_the_twin_serves_a_gpu_that_the_binary_cannot(target, monkeypatch):
    assert register.binary_serves(torch.device("cuda", torch.cuda.current_device()))
    monkeypatch.setattr("fp8moe.impls.quantize.binary_serves", lambda device: False)
    call = functools.partial(quantize, **target)
    assert_equals_twin(lambda values: [call(values), call(values).dequantize()], varied(2, 130, 200))


@pytest.mark.graph
def test_a_graph_replays_with_new_values():
    def call(values):
        results = [quantize(values, **target) for target in TARGETS]
        others = [quantize(values, "fp8_tensor", scale=0.5), quantize(results[-2], "fp8_block")]
        return [*results, *others, *(q.dequantize() for q in results)]

    values = 100 * varied(2, 130, 200).cuda()
    call(values)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(values)
    for new in (10 * varied(2, 130, 200), varied(2, 130, 200)):
        values.copy_(new)
        graph.replay()
        assert_same_results(results, call(new))


@pytest.mark.large
@pytest.mark.parametrize("shape", [(1, 2**19 + 128, 4096), (2**12 + 1, 128, 4096)], ids=["rows", "matrices"])
def test_more_than_2_to_the_31_values(shape):
    """Each band of rows repeats the first, but for the last. That has the same maximum, and so the same scale."""
    band = varied(128, shape[-1]).cuda()
    values = band.repeat(shape[0], shape[1] // 128, 1)
    values[-1, -128:] = band.flip(0, 1)
    for target in TARGETS:
        whole, last = quantize(values, **target), quantize(values[-1, -128:], **target)
        tails = [big.flatten()[-small.numel() :] for big, small in zip(whole.tensors(), last.tensors(), strict=True)]
        assert_same_results(tails, [tensor.flatten() for tensor in last.tensors()], str(target))
        ends = whole.dequantize(torch.bfloat16).view(-1, *band.shape)[[0, -1]]
        expected = [quantize(band, **target).dequantize(torch.bfloat16), last.dequantize(torch.bfloat16)]
        assert_same_results(list(ends), expected, str(target))
    converted = quantize(whole, "fp8_group").data[-1, -128:]
    assert_same_results(converted, quantize(last, "fp8_group").data)
