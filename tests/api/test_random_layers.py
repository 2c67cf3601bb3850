"""Random shapes, formats, options and routings. A case depends only on its seed; `--random-cases` sets their number."""

import dataclasses
import random

import pytest
import torch

import cases
import fp8moe
import oracle
from fp8moe import Activation

pytestmark = pytest.mark.any_kind

ACTIVATIONS = [
    *map(Activation, fp8moe.spec.activation.KINDS),
    Activation("silu", limit=1.5),
    Activation("swiglu_oai", limit=2.0, alpha=1.25, beta=0.5),
    Activation("swiglustep", limit=1.5),
    Activation("situ", gate_softcap=1.5, up_softcap=2.0),
    Activation("relu2", up_softcap=2.0),
]
# Thousands of cases reach further into the tail: rounding alone takes a rare row of a narrow layer to 0.126.
FP8_RANDOM_LAYER = oracle.FP8_LAYER._replace(row=0.15)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--random-cases")))


def size(draw, kind):
    """A K for that kind of weight. Below 64 a single row's error scatters too much for the bounds."""
    columns = draw.choice([128 * draw.randint(1, 4), 32 * draw.randint(2, 12), 2 * draw.randint(32, 200)])
    return columns + -columns % cases.int4_group(kind)


def draw_layer(draw, target):
    is_triton = target.backend == "triton"
    kinds = [kind for kind in cases.TRITON_KINDS if kind != "nvfp4"] if is_triton else cases.KINDS
    if target.only_kind:
        kinds = cases.INT4_KINDS if target.only_kind in cases.INT4_KINDS else [target.only_kind]
    kind, activation = draw.choice(kinds), draw.choice(ACTIVATIONS)
    w2_kind = draw.choice([kind, kind, kind if is_triton else draw.choice(kinds)])
    if is_triton:
        cases.triton_for(kind)
    return cases.random_layer(
        draw.choice([1, 2, 3, 8, 17]),
        size(draw, kind),
        size(draw, w2_kind),
        kind,
        w2_kind=w2_kind,
        pair=activation.gated and draw.random() < 0.5,
        activation=activation,
        biases=draw.choice([(), (), ("w13",), ("w2",), ("w13", "w2")]),
    )


def draw_routing(draw, tokens, experts):
    """(topk_weights, topk_ids, options). Some ids name no expert, and their weights are NaN."""
    top_k, options = draw.choice([1, 2, 3, 8, 22]), {}
    count = experts + draw.choice([0, 0, 5])
    if count > experts:
        options["expert_map"] = torch.randperm(count).sub(2).to(draw.choice([torch.int32, torch.int64]))
    ids = (torch.rand(tokens, top_k) ** draw.choice([1, 1, 4, 50]) * count).to(draw.choice([torch.int32, torch.int64]))
    weights = (0.25 + torch.rand(tokens, top_k)).to(draw.choice([torch.float32, torch.bfloat16]))
    is_padding = torch.rand(tokens, top_k) < draw.choice([0, 0.1, 0.9])
    ids[is_padding], weights[is_padding] = draw.choice([-1, count, count + 1000]), torch.nan
    options |= {"output_scale": draw.choice([1.0, 1.5]), "weight_on_input": draw.random() < 0.2}
    return weights, ids, options


def draw_tokens(draw, *shape):
    x = cases.random_tokens(*shape, dtype=draw.choice(cases.HALF_DTYPES))
    format = draw.choice([None, None, None, "fp8_group", "fp8_channel"])
    return fp8moe.quantize(x, format) if format else x


@pytest.fixture
def case(target, seed):
    """(the source of choices, the layer, its Experts, the bound on errors)."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    if target.backend == "reference":
        target = dataclasses.replace(target, weight_only=draw.random() < 0.5)
    layer = draw_layer(draw, target)
    experts = target.prepare(layer, batch_invariant=draw.random() < 0.25)
    return draw, layer, experts, target.layer_bound if target.weight_only else FP8_RANDOM_LAYER


def test_fused_moe(target, case):
    draw, layer, experts, bound = case
    tokens = draw.choice([1, draw.randint(2, 16), draw.randint(17, 130), draw.randint(131, 700)])
    x, (weights, ids, options) = draw_tokens(draw, tokens, layer.hidden), draw_routing(draw, tokens, layer.experts)
    y = cases.run_fused(target, experts, x, weights, ids, **options)
    oracle.assert_close(y, oracle.fused_moe(x, layer, weights, ids, **options), bound)

    workspace = cases.dirty(experts.workspace_bytes(tokens, ids.shape[1]), torch.uint8, target.device)
    buffers = {"out": cases.dirty(y.shape, y.dtype, target.device), "workspace": workspace}
    oracle.assert_same_bits(cases.run_fused(target, experts, x, weights, ids, **options, **buffers), y)


def test_masked_moe(target, case):
    draw, layer, experts, bound = case
    capacity = draw.choice([1, 8, draw.randint(9, 140)])
    x = draw_tokens(draw, layer.experts, capacity, layer.hidden)
    counts = cases.int32([draw.choice([0, capacity, draw.randint(0, capacity)]) for _ in range(layer.experts)])
    y = fp8moe.masked_moe(target.put(x), experts, target.put(counts))
    oracle.assert_close(y, oracle.masked_moe(x, layer, counts), bound)
