"""A large batch is as accurate as a small one, on the inputs that show a difference most."""

import pytest
import torch

import fp8moe
import oracle
from cases import Layer, triton_for
from fp8moe import Activation

INTERMEDIATE, TOKENS, SMALL_BATCH = 256, 512, 64
FORMATS = ["fp8_channel", "fp8_tensor", "mxfp8", "fp8_block", "mxfp4"]


def one_expert(draw, format, hidden, activation, gain):
    rows = INTERMEDIATE * (1 + activation.gated)
    w13, w2 = gain * draw(1, rows, hidden, device="cuda"), draw(1, hidden, INTERMEDIATE, device="cuda") / 16
    return Layer(fp8moe.quantize(w13, format), fp8moe.quantize(w2, format), activation)


def results(target, layer, x):
    """In one batch, in small ones, and exactly."""
    experts = (triton_for(layer.w2.format) if target.backend == "triton" else target).prepare(layer)
    batch = x, torch.ones(len(x), 1, device="cuda"), torch.zeros(len(x), 1, dtype=torch.int32, device="cuda")
    parts = zip(*(each.split(SMALL_BATCH) for each in batch), strict=True)
    small = torch.cat([fp8moe.fused_moe(tokens, experts, *routing) for tokens, *routing in parts])
    large = fp8moe.fused_moe(x, experts, *batch[1:])
    return large.double(), small.double(), oracle.fused_moe(x, layer, *batch[1:]).cuda()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("hidden", [2048, 7168])
def test_terms_of_one_sign_are_not_summed_short(gpu_target, hidden, format):
    """The FP8 tensor cores round towards zero."""
    layer = one_expert(torch.rand, format, hidden, Activation("silu"), 8 / hidden)
    large, _, exact = results(gpu_target, layer, torch.rand(TOKENS, hidden, device="cuda").bfloat16())
    assert abs((large / exact).mean() - 1) <= 0.008


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["silu", "relu2"])
def test_outlier_channels(gpu_target, kind, format):
    """A scale shared by a whole token would round all its outliers but the largest."""
    hidden = 2048
    layer = one_expert(torch.randn, format, hidden, Activation(kind), 0.1 * hidden**-0.5)
    x = torch.randn(TOKENS, hidden, device="cuda")
    x[:, 5::300] *= 200
    large, small, exact = results(gpu_target, layer, x.bfloat16())
    assert (large - exact).norm() <= 1.3 * (small - exact).norm()
