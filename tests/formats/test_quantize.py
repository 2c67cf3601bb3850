"""QTensor and quantize."""

import dataclasses
import math
import weakref

import pytest
import torch

import oracle
from cases import FORMATS, random_weight
from fp8moe import QTensor, quantize, quantize_experts
from oracle import Bound, assert_close, assert_same_bits
from twins import assert_same_results

FLOAT_FORMATS = [format for format in FORMATS if format != "int4"]


@pytest.mark.parametrize("kind", [*FORMATS, "halves", "e8m0", "block64", "block32"])
def test_dequantize(any_device, kind):
    weight = random_weight(3, 130, 200, kind)
    assert weight.shape == (3, 130, 200)
    moved = weight.to(any_device)
    torch.testing.assert_close(moved.dequantize().cpu(), oracle.values(weight).float(), rtol=1e-6, atol=0)
    assert_same_bits(moved.dequantize(torch.bfloat16), moved.dequantize().bfloat16())


def test_qtensor_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        random_weight(1, 8, 8).format = "mxfp8"


@pytest.mark.parametrize("shape", [(130, 200), (2, 3, 5, 256)])
@pytest.mark.parametrize("format", FORMATS)
def test_round_trip(any_device, format, shape):
    values = torch.randn(shape) * 2 ** torch.randn(*shape[:-2], 1, 1).mul(8)
    q = quantize(values.to(any_device), format).to("cpu")
    assert (q.format, q.shape) == (format, shape)
    # int4 has one scale for a row of 200, whose largest value sets its error.
    bounds = {"nvfp4": Bound(0.16, 0.13), "mxfp4": Bound(0.16, 0.13), "int4": Bound(0.22, 0.14)}
    assert_close(oracle.values(q), values.double(), bounds.get(format, Bound(0.04, 0.03)))


def test_the_largest_value_survives_in_a_ragged_block(any_device):
    values = torch.randn(2, 192, 320, device=any_device)
    values[1, -1, -1] = 1000
    q = quantize(values, "fp8_block")
    assert q.scale.shape == (2, 2, 3)
    assert q.dequantize()[1, -1, -1].item() == pytest.approx(1000)
    assert (q.scale.flatten()[:-1] < 0.02).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [0.0, 1e-38, 1e-44, 1e38])
def test_extreme_maxima_stay_finite(any_device, format, size):
    values = quantize(torch.full((4, 64), size, device=any_device), format).dequantize()
    assert ((values.double() - size).abs() <= max(0.2 * size, 1e-38 if size else 0)).all()


@pytest.mark.parametrize("format", FLOAT_FORMATS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_and_inf_make_nan_of_what_shares_their_scale_and_no_more(any_device, format, poison):
    values, expected = torch.randn(2, 130, 200), torch.zeros(2, 130, 200, dtype=torch.bool)
    values[1, 0, 3] = poison
    reach = {
        "fp8_channel": (1, 200),
        "fp8_group": (1, 128),
        "fp8_block": (128, 128),
        "mxfp8": (1, 32),
        "mxfp4": (1, 32),
    }
    rows, columns = reach.get(format, (130, 200))
    expected[1, :rows, :columns] = True
    q = quantize(values.to(any_device), format).to("cpu")
    assert q.dequantize().isnan().equal(expected) and q.dequantize()[~expected].isfinite().all()
    codes = q.data.view(torch.uint8)[1, :rows, : columns // 2 if "fp4" in format else columns]
    assert (codes == (0 if "fp4" in format else 0x7F)).all()


def test_under_a_given_global_scale_inf_saturates_and_nan_takes_its_block():
    values = torch.ones(1, 48)
    values[0, 0], values[0, 16] = torch.inf, torch.nan
    result = quantize(values, "nvfp4", scale=1 / 6).dequantize()[0]
    assert result[0] == 448 and result[16:32].isnan().all() and (result[32:] == 1).all()


@pytest.mark.parametrize("format", FLOAT_FORMATS)
def test_a_zero_block_has_the_smallest_scale_and_keeps_its_signs(format):
    q = quantize(torch.tensor([[0.0, -0.0]]), format)
    assert q.data.view(torch.uint8).tolist() == [[0x80] if "fp4" in format else [0, 0x80]]
    assert q.scale.float().item() == (2.0**-126 if format.startswith("fp8") else 0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(0, 64), (0, 4, 64), (2, 0, 64)])
def test_empty(format, shape):
    assert quantize(torch.zeros(shape), format).dequantize().shape == shape


@pytest.mark.parametrize("scale", [0.5, torch.tensor(0.5), torch.tensor([0.5]).bfloat16()])
def test_a_given_scale_saturates(any_device, scale):
    scale = scale.to(any_device) if isinstance(scale, torch.Tensor) else scale
    q = quantize(torch.tensor([[1.0, 235.0, -1e9, torch.inf]], device=any_device), "fp8_tensor", scale=scale)
    assert q.dequantize().tolist() == [[1.0, 224.0, -224.0, 224.0]]


def test_a_given_scale_for_each_matrix():
    scale = torch.tensor([0.25, 4.0])
    assert quantize(torch.ones(2, 1, 16), "fp8_tensor", scale=scale).data.float()[:, 0, 0].tolist() == [4.0, 0.25]
    q = quantize(torch.full((2, 1, 16), 6.0), "nvfp4", scale=scale)
    assert q.global_scale.tolist() == [0.25, 4.0] and q.scale.float().flatten().tolist() == [4.0, 0.25]


@pytest.mark.parametrize(("format", "largest"), [("mxfp8", 448), ("mxfp4", 6), ("fp8_channel", 448)])
@pytest.mark.parametrize("rounding", ["up", "floor"])
def test_power_of_two_scales_for_every_bf16_mantissa(format, largest, rounding):
    maxima = torch.arange(0x3E00, 0x4100, dtype=torch.int16).view(torch.bfloat16)
    q = quantize(maxima[:, None].expand(-1, 32), format, rounding=rounding)
    exponents = q.scale.int() - 127 if format.startswith("mx") else q.scale.double().log2()
    if rounding == "up":
        expected = [math.ceil(math.log2(value / largest)) for value in maxima.tolist()]
    else:
        expected = [math.floor(math.log2(value)) - math.floor(math.log2(largest)) for value in maxima.tolist()]
    assert exponents.flatten().tolist() == expected
    assert q.dequantize().isfinite().all()


def test_mx_rounds_up_by_default_and_stores_zero_for_a_zero_block():
    values = torch.tensor([0.0, 448.0, 450.0]).repeat_interleave(32)[None]
    assert quantize(values, "mxfp8").scale.tolist() == [[0, 127, 128]]


def test_fp4_ties_go_to_even_and_the_even_column_is_the_low_nibble():
    q = quantize(torch.tensor([[6.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5.0]]), "mxfp4")
    assert q.data.tolist() == [[0x07, 0x22, 0x44, 0xE6]]


def test_converting_equals_quantizing_the_values():
    source = random_weight(2, 130, 224, "nvfp4")
    converted, expected = quantize(source, "fp8_block"), quantize(source.dequantize(), "fp8_block")
    assert isinstance(converted, QTensor)
    assert_same_bits(converted.data, expected.data)
    assert_same_bits(converted.scale, expected.scale)


def test_the_input_is_not_changed():
    values = torch.randn(128, 128, requires_grad=True)
    before = values.detach().clone()
    assert not any(quantize(values, format).scale.requires_grad for format in FORMATS)
    assert_same_bits(values.detach(), before)


@pytest.mark.parametrize(
    ("format", "options"), [("mxfp8", {"rounding": "floor"}), ("nvfp4", {"swizzle": True}), ("fp8_tensor", {})]
)
def test_experts_one_at_a_time_equal_all_at_once(any_device, format, options):
    values = torch.randn(3, 130, 72).bfloat16()
    stacked = quantize_experts(values, format, device=any_device, **options)
    assert stacked.device.type == any_device
    assert_same_results(stacked, quantize(values, format, **options))


def test_experts_may_be_quantized_already():
    sources = [quantize(torch.randn(8, 64), format) for format in ("nvfp4", "fp8_block")]
    expected = quantize(torch.stack([source.dequantize() for source in sources]), "mxfp8")
    assert_same_results(quantize_experts(sources, "mxfp8", device="cpu"), expected)


def test_an_expert_is_let_go_before_the_next_is_read():
    references = []

    def read():
        assert all(reference() is None for reference in references)
        matrix = torch.randn(8, 64)
        references.append(weakref.ref(matrix))
        return matrix

    assert quantize_experts((read() for _ in range(3)), "mxfp8", device="cpu", experts=3).shape == (3, 8, 64)


@pytest.mark.gpu
def test_loading_experts_needs_scratch_for_one():
    values = torch.randn(16, 256, 512).bfloat16()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    stacked = quantize_experts(values, "mxfp8", device="cuda")
    scratch = torch.cuda.max_memory_allocated() - before - stacked.data.nbytes - stacked.scale.nbytes
    assert scratch < 2 * values[0].nbytes


@pytest.mark.parametrize(
    ("matrices", "experts", "error", "message"),
    [
        (iter([]), None, TypeError, "experts: .*no length, got None"),
        ([], None, ValueError, "experts: expected at least 1, got 0"),
        (torch.ones(2, 4, 32), 3, ValueError, "matrices: expected 3, got 2"),
        (torch.ones(2, 4, 32), 1, ValueError, "matrices: expected 1, got more"),
        (torch.ones(4, 32), None, ValueError, r"matrices\[0\]: .*\[N, K\], got \[32\]"),
        ([torch.ones(4, 32), torch.ones(1, 32)], None, ValueError, r"matrices\[1\]: .*\[4, 32\], got \[1, 32\]"),
        ([torch.ones(4, 32), None], None, TypeError, r"matrices\[1\]: .*got NoneType"),
    ],
)
def test_experts_that_do_not_stack_are_refused(matrices, experts, error, message):
    with pytest.raises(error, match=f"^{message}"):
        quantize_experts(matrices, "mxfp8", device="cpu", experts=experts)


def test_a_saved_qtensor_names_the_module_that_every_release_has(tmp_path):
    weight = quantize(torch.randn(4, 64), "nvfp4")
    torch.save(weight, tmp_path / "weight.pt")
    assert torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "weight.pt") == ["fp8moe.formats.QTensor"]
    with torch.serialization.safe_globals([QTensor]):
        assert torch.equal(torch.load(tmp_path / "weight.pt").dequantize(), weight.dequantize())
