"""Known answers, extreme scales and tokens that arrive quantized."""

import math

import pytest
import torch

import fp8moe
import oracle
from cases import HALF_DTYPES, Layer, identity_weight, int32, random_batch, random_layer, random_tokens, run_fused
from fp8moe import Activation, QTensor
from oracle import assert_close


def run_on_ones(target, layer, tokens=1, dtype=torch.bfloat16):
    """Sends tokens of ones to every expert, with weight 1."""
    ids = torch.arange(layer.experts).repeat(tokens, 1)
    x = torch.ones(tokens, 128, dtype=dtype)
    return run_fused(target, target.prepare(layer), x, torch.ones(ids.shape), ids).float().cpu()


# The activation, the gate, the up projection, and the result.
KNOWN_ANSWERS = [
    (Activation("silu"), 1.0, 4.0, 2.924),
    (Activation("silu"), 16.0, 16.0, 256.0),
    (Activation("silu", limit=10), 16.0, 16.0, 100.0),
    (Activation("silu", limit=10), 16.0, -16.0, -100.0),
    (Activation("silu", limit=2), -4.0, 1.0, -0.07194),  # the gate has no lower limit
    (Activation("silu", limit=2), 4.0, 1.0, 1.7616),
    (Activation("gelu"), -3.0, 1.0, -0.004050),
    (Activation("gelu_tanh"), -3.0, 1.0, -0.003637),
    (Activation("swiglu_oai"), 16.0, 16.0, 56.0),
    (Activation("swiglu_oai"), -1.0, -16.0, 0.9253),
    (Activation("swiglu_oai", limit=3, alpha=0.5), 16.0, 1.0, 4.9055),
    (Activation("swiglu_oai", beta=0), 16.0, 16.0, 49.0),
    (Activation("swiglu_oai", beta=-2.5), 16.0, 1.0, -10.5),
    (Activation("swiglustep"), 16.0, -16.0, -49.0),
    (Activation("swiglustep", limit=2), 4.0, 1.0, 2.0),  # the limit comes after the silu
    (Activation("swiglustep", limit=2), 1.0, 4.0, 1.4621),
    (Activation("situ"), 16.0, -16.0, -56.45),
    (Activation("situ"), -2.0, 2.0**-20, -2.1014e-7),  # a cap leaves a tiny value its relative accuracy
    (Activation("situ", gate_softcap=1, up_softcap=math.inf), 2.0, 64.0, 54.34),
    (Activation("relu2"), None, 3.0, 9.0),
    (Activation("relu2", up_softcap=2), None, 3.0, 3.2772),
    (Activation("relu2", up_softcap=2), None, -3.0, 0.0),
    (Activation("silu_no_mul"), None, -3.0, -0.14228),
    (Activation("silu_no_mul"), None, 16.0, 16.0),
    (Activation("gelu_no_mul"), None, -3.0, -0.004050),
    (Activation("gelu_tanh_no_mul"), None, -3.0, -0.003637),
]


def test_every_kind_has_a_known_answer():
    assert {activation.kind for activation, *_ in KNOWN_ANSWERS} == set(fp8moe.spec.activation.KINDS)


@pytest.mark.parametrize("tokens", [1, 20, 200])
@pytest.mark.parametrize(("activation", "gate", "up", "expected"), KNOWN_ANSWERS, ids=str)
def test_known_answers(target, activation, gate, up, expected, tokens):
    inputs = [gate, up] if activation.gated else [up]
    w13 = identity_weight([[*map(abs, inputs)]] if activation.gated else [abs(up)], copies=len(inputs))
    signs = torch.tensor(inputs).sign().repeat_interleave(128)[:, None]
    w13 = QTensor((w13.data.float() * signs).to(w13.data.dtype), w13.scale, w13.format)
    y = run_on_ones(target, Layer(w13, identity_weight([1.0]), activation), tokens)
    torch.testing.assert_close(y, torch.full_like(y, expected), rtol=0.015, atol=0)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize("gains", [(2.0**14, 2.0**-28), (2.0**-20, 2.0**40)], ids=["large", "small"])
def test_intermediates_outside_the_range_of_fp16(target, gains, kind, dtype):
    layer = random_layer(kind=kind, gains=gains)
    experts = target.prepare(layer)
    for tokens in (8, 300):
        x, weights, ids = random_batch(layer, tokens, dtype=dtype)
        assert_close(
            run_fused(target, experts, x, weights, ids), oracle.fused_moe(x, layer, weights, ids), target.layer_bound
        )


@pytest.mark.parametrize("tokens", [1, 200])
def test_terms_overflow_fp16_but_their_sum_does_not(target, tokens):
    w2 = identity_weight([2.0**17, 3 * 2.0**15])
    w2 = QTensor((w2.data.float() * torch.tensor([1, -1])[:, None, None]).to(w2.data.dtype), w2.scale, w2.format)
    y = run_on_ones(target, Layer(identity_weight([1.0, 1.0]), w2, Activation("relu2")), tokens, torch.float16)
    torch.testing.assert_close(y, torch.full_like(y, 2.0**15), rtol=0.02, atol=0)


@pytest.mark.parametrize("tokens", [8, 400])
def test_zero_tokens_blocks_and_experts(target, tokens):
    layer = random_layer(4, 384, 256)
    layer.w13.scale[0] = 0
    layer.w13.data.view(torch.uint8)[1] = 0
    layer.w13.scale[2, :, 1] = 0
    layer.w2.scale[3, 0, 0] = 0
    x, weights, ids = random_batch(layer, tokens)
    x[0], x[1, :128], ids[2] = 0, 0, int32([0, 1])
    y = run_fused(target, target.prepare(layer), x, weights, ids)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), target.layer_bound)
    assert not y[0].any() and not y[2].any()


@pytest.mark.any_kind
@pytest.mark.parametrize("size", [1e-19, 1e-36, 2e-38, 1e-40])
def test_maxima_near_the_smallest_float32(target, size):
    layer = random_layer()
    x, weights, ids = random_batch(layer, 8)
    y = run_fused(target, target.prepare(layer), (x.float() * size).bfloat16(), weights, ids)
    assert (y.float().abs() < 1e-30).all()


@pytest.mark.parametrize("format", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize("size", [0.0, 1e-36, 1e-40])
def test_weights_near_the_smallest_float32(target, size, format):
    """Expert 0's gate and up are tiny, expert 1's down is, and expert 2 is sound."""
    w13, w2 = torch.randn(3, 256, 256) / 16, torch.randn(3, 256, 128) / 16
    w13[0] *= size
    w2[1] *= size
    layer = Layer(fp8moe.quantize(w13, format), fp8moe.quantize(w2, format))
    experts = target.prepare(layer)
    for tokens in (3, 300):
        x, weights, _ = random_batch(layer, tokens, 1)
        ids = torch.arange(tokens)[:, None] % 3
        y, is_sound = run_fused(target, experts, x, weights, ids).cpu(), ids[:, 0] == 2
        assert (y[~is_sound].float().abs() < 1e-30).all()
        assert_close(y[is_sound], oracle.fused_moe(x, layer, weights, ids)[is_sound], target.layer_bound)


@pytest.mark.any_kind
@pytest.mark.parametrize("format", ["fp8_group", "fp8_channel", "fp8_tensor"])
@pytest.mark.parametrize("out_dtype", [None, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [5, 200])
def test_quantized_tokens(target, tokens, out_dtype, format):
    layer = random_layer(3, 328, 128)
    experts = target.prepare(layer)

    def out_for(x):
        return None if out_dtype is None else torch.zeros(x.shape, dtype=out_dtype, device=target.device)

    x, weights, ids = random_batch(layer, tokens)
    x = fp8moe.quantize(x, format)
    y = run_fused(target, experts, x, weights, ids, out=out_for(x))
    assert y.dtype == (out_dtype or torch.bfloat16)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), target.layer_bound)

    x = fp8moe.quantize(random_tokens(3, tokens, 328) * torch.tensor([1, 0.5, 2])[:, None, None], format)
    counts = int32([tokens, 1, tokens - 2])
    y = fp8moe.masked_moe(target.put(x), experts, target.put(counts), out=out_for(x))
    assert_close(y, oracle.masked_moe(x, layer, counts), target.layer_bound)
