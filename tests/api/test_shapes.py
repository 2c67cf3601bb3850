"""Layers against the oracle, over the shapes and formats that select different kernel paths."""

import pytest
import torch

import fp8moe
import oracle
from cases import (
    FORMATS,
    REFERENCE,
    ROWS_PER_EXPERT,
    Target,
    int32,
    random_batch,
    random_layer,
    random_tokens,
    run_fused,
)
from fp8moe import Activation
from oracle import TIGHT, assert_close

BOTH = ("w13", "w2")
VARIANTS = {
    "block": {"hidden": 384, "intermediate": 256},
    "block-limit-bias": {"activation": Activation("silu", limit=1.5), "biases": BOTH},
    "channel-gelu": {"kind": "fp8_channel", "activation": "gelu", "intermediate": 192},
    "channel-oai-bias": {"kind": "fp8_channel", "activation": "swiglu_oai", "biases": BOTH, "hidden": 320},
    "tensor-tanh": {"kind": "halves", "w2_kind": "fp8_tensor", "activation": "gelu_tanh", "intermediate": 200},
    "relu2-bias": {"activation": "relu2", "biases": BOTH, "intermediate": 384},
    "fine": {"intermediate": 192},
    "fine-relu2-bias": {"kind": "block32", "activation": "relu2", "biases": BOTH, "intermediate": 288},
}
SCALE_LAYOUTS = {
    "e8m0": {"kind": "e8m0"},
    "block64": {"kind": "block64"},
    "block32-pair": {"kind": "block32", "pair": True},
    "block-pair": {"pair": True},
    "tensor": {"kind": "fp8_tensor"},
    "tensor-pair": {"kind": "fp8_tensor", "pair": True},
    "channel-pair": {"kind": "fp8_channel", "pair": True},
    "channel-then-block": {"kind": "fp8_channel", "w2_kind": "fp8_block"},
    "channel-then-fine": {"kind": "fp8_channel", "w2_kind": "block64"},
    "halves-then-fine": {"kind": "halves", "w2_kind": "block32"},
    "fine-then-tensor": {"kind": "block64", "w2_kind": "fp8_tensor"},
    "w13-bias-only": {"biases": ("w13",)},
    "w2-bias-only": {"biases": ("w2",)},
}


def check_fused(target, layer, *batches, **options):
    experts = target.prepare(layer, **options)
    x, weights, ids = (torch.cat(parts) for parts in zip(*batches, strict=True))
    answers = oracle.fused_moe(x, layer, weights, ids).split([len(batch[0]) for batch in batches])
    for (x, weights, ids), expected in zip(batches, answers, strict=True):
        y = run_fused(target, experts, x, weights, ids)
        assert y.dtype == x.dtype
        assert_close(y, expected, target.layer_bound)


def batch_with_counts(layer, counts):
    """Top-1 routing that gives expert e exactly counts[e] tokens, in shuffled order."""
    x, weights, _ = random_batch(layer, sum(counts), 1)
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return x, weights, ids[torch.randperm(len(ids)), None]


def check_masked(target, layer, counts, capacity):
    x, counts = random_tokens(layer.experts, capacity, layer.hidden), int32(counts)
    y = fp8moe.masked_moe(target.put(x), target.prepare(layer), target.put(counts))
    assert_close(y, oracle.masked_moe(x, layer, counts), target.layer_bound)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("rows", ROWS_PER_EXPERT)
def test_fused_rows_per_expert(target, rows, variant):
    layer = random_layer(2, **VARIANTS[variant])
    check_fused(target, layer, batch_with_counts(layer, [rows, rows]))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("rows", ROWS_PER_EXPERT)
def test_masked_rows_per_expert(target, rows, variant):
    check_masked(target, random_layer(2, **VARIANTS[variant]), [rows, rows], rows)


@pytest.mark.parametrize("variant", ["block", "channel-oai-bias", "fine"])
def test_experts_of_every_size_in_one_call(target, variant):
    counts = [0, *ROWS_PER_EXPERT[:-1], 0, 1]
    layer = random_layer(len(counts), **VARIANTS[variant])
    check_fused(target, layer, batch_with_counts(layer, counts))
    check_masked(target, layer, counts, max(counts))


@pytest.mark.parametrize("layout", SCALE_LAYOUTS)
def test_scale_layouts(target, layout):
    layer = random_layer(3, 320, 200, **SCALE_LAYOUTS[layout])
    check_fused(target, layer, random_batch(layer, 5), random_batch(layer, 250, dtype=torch.float16))


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize(
    ("hidden", "intermediate"), [(192, 192), (136, 264), (216, 64), (2048, 88), (131, 77), (385, 129), (72, 120)]
)
def test_sizes_off_the_grid(target, hidden, intermediate, kind):
    layer = random_layer(3, hidden, intermediate, kind)
    check_fused(target, layer, random_batch(layer, 4), random_batch(layer, 230))


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("variant", ["block", "channel-oai-bias", "relu2-bias", "fine-relu2-bias"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(4096, 128), (256, 2048), (2136, 200)])
def test_few_tokens_with_a_long_reduction(target, hidden, intermediate, variant, batch_invariant):
    layer = random_layer(3, **{**VARIANTS[variant], "hidden": hidden, "intermediate": intermediate})
    batches = [random_batch(layer, tokens) for tokens in (1, 7, 24, 64)]
    check_fused(target, layer, *batches, batch_invariant=batch_invariant)


@pytest.mark.any_kind
@pytest.mark.parametrize(
    ("experts", "tokens", "top_k"),
    [
        (1, 9, 1),
        (1, 70, 9),
        (8, 64, 8),
        (8, 57, 9),
        (257, 3, 22),
        (257, 70, 9),
        (1025, 30, 9),
        (2048, 4, 32),
        (33, 5200, 8),
    ],
)
def test_expert_counts_and_top_k(target, experts, tokens, top_k):
    layer = random_layer(experts, 128, 64, "fp8_channel")
    x, weights, ids = random_batch(layer, tokens, top_k)
    ids[0, 0], ids[-1, -1] = 0, experts - 1
    check_fused(target, layer, (x, weights, ids))


@pytest.mark.large
@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel", "mxfp4"])
@pytest.mark.parametrize(
    ("experts", "hidden", "intermediate"), [(4, 2880, 2880), (4, 2688, 1856), (2, 4096, 14336), (64, 2048, 1408)]
)
def test_model_sizes(gpu_target, experts, hidden, intermediate, kind):
    layer = random_layer(experts, hidden, intermediate, kind, device="cuda")
    check_fused(gpu_target, layer, *(random_batch(layer, tokens, 4, device="cuda") for tokens in (1, 33, 1500)))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(("hidden", "intermediate"), [(2880, 2880), (2688, 1856), (4096, 14336)])
def test_model_sizes_on_the_reference(hidden, intermediate):
    layer = random_layer(2, hidden, intermediate, device="cuda")
    check_fused(Target("reference", "cuda"), layer, random_batch(layer, 33, device="cuda"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("weight_only", [None, True])
def test_reference_is_exact_for_every_format(format, weight_only):
    layer = random_layer(3, 160, 96, format, pair=True, biases=BOTH)
    x, weights, ids = random_batch(layer, 20)
    y = run_fused(REFERENCE, REFERENCE.prepare(layer, weight_only=weight_only), x, weights, ids)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), TIGHT)


@pytest.mark.parametrize("variant", VARIANTS)
def test_reference_is_exact_for_every_activation(variant):
    layer = random_layer(3, **VARIANTS[variant], gains=(3.0, 1.0))
    x, weights, ids = random_batch(layer, 20)
    with torch.autocast("cpu"):
        y = run_fused(REFERENCE, REFERENCE.prepare(layer, weight_only=True), x, weights, ids)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), TIGHT)


def test_reference_rounds_activations_when_allowed():
    layer = random_layer()
    x, weights, ids = random_batch(layer, 20)
    y = run_fused(REFERENCE, REFERENCE.prepare(layer, weight_only=False), x, weights, ids)
    expected = oracle.fused_moe(x, layer, weights, ids)
    assert 0.035 < (y - expected).norm() / expected.norm() < 0.055
