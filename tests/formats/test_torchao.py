"""The plain-torch twins give torchao's bytes."""

import pytest
import torch

from fp8moe import quantize, swizzle_scales
from oracle import assert_same_bits

mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
mx_utils = pytest.importorskip("torchao.prototype.mx_formats.utils")


@pytest.mark.parametrize(("rounding", "mode"), [("up", "RCEIL"), ("floor", "FLOOR")])
def test_mxfp8_with_every_finite_bf16_as_a_maximum(rounding, mode):
    maxima = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    maxima = maxima[maxima.isfinite(), None]
    fractions = (2 * torch.rand(len(maxima), 31) - 1) * 2.0 ** -torch.arange(31).div(2).floor()
    blocks = torch.cat([maxima, (maxima * fractions).bfloat16()], 1)
    assert blocks.abs().amax(1, keepdim=True).equal(maxima.abs())
    scale, data = mx_tensor.to_mx(blocks, torch.float8_e4m3fn, 32, mx_tensor.ScaleCalculationMode[mode])
    q = quantize(blocks, "mxfp8", rounding=rounding)
    assert_same_bits(q.scale, scale.view(torch.uint8))
    assert_same_bits(q.data, data)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 5), (300, 90)], ids=str)
def test_swizzle(shape):
    scale = torch.randint(1, 256, shape, dtype=torch.uint8)
    assert_same_bits(swizzle_scales(scale), mx_utils.to_blocked(scale).flatten())


def test_mxfp8_with_swizzled_scales():
    values = (torch.randn(130, 160) * 2 ** torch.randn(130, 1).mul(8)).bfloat16()
    mode = mx_tensor.ScaleCalculationMode.RCEIL
    scale, _ = mx_tensor.to_mx(values, torch.float8_e4m3fn, 32, mode, is_swizzled_scales=True)
    assert_same_bits(quantize(values, "mxfp8", swizzle=True).scale, scale.view(torch.uint8).flatten())
