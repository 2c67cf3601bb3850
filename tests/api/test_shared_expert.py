"""`prepare_experts(shared=...)`, through `fused_moe`."""

import copy

import pytest
import torch

import fp8moe
import oracle
from cases import (
    KINDS,
    REFERENCE,
    as_shared,
    dirty,
    int32,
    random_batch,
    random_layer,
    random_router,
    random_tokens,
    run_fused,
    strided_copy,
)
from memory import contents
from oracle import assert_close, assert_same_bits

FOLDED = "runs in their launches"


def prepare(target, layer, shared, gate=None, **options):
    return target.prepare(layer, **target.put(as_shared(shared, gate)), **options)


def expect(x, weights, ids, layer, shared, gate=None, **options):
    return oracle.fused_moe(x, layer, weights, ids, **options) + oracle.shared_expert(x, shared, gate)


@pytest.mark.any_kind
@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize(("width", "is_folded"), [(128, True), (384, True), (192, False), (64, False)])
def test_a_shared_expert_of_any_width_is_added(target, width, is_folded, has_gate):
    layer, shared = random_layer(pair=True), random_layer(1, intermediate=width, pair=True)
    gate = random_router(1, 256) if has_gate else None
    experts = prepare(target, layer, shared, gate)
    assert (FOLDED in experts.explain()) == is_folded
    for tokens in (1, 7, 150):
        batch = random_batch(layer, tokens)
        assert_close(run_fused(target, experts, *batch), expect(*batch, layer, shared, gate), target.layer_bound)
    assert run_fused(target, experts, *random_batch(layer, 0)).shape == (0, 256)


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_is_cut_into_slices(weight_only_target, kind):
    layer, shared = random_layer(kind=kind), random_layer(1, intermediate=256, kind=kind)
    batch = random_batch(layer, 9)
    y = run_fused(weight_only_target, prepare(weight_only_target, layer, shared), *batch)
    assert_close(y, expect(*batch, layer, shared), weight_only_target.layer_bound)


def test_it_may_have_another_format_than_the_routed_experts(weight_only_target):
    layer, shared = random_layer(kind="mxfp4"), random_layer(1, kind="fp8_block")
    experts, batch = prepare(weight_only_target, layer, shared), random_batch(layer, 9)
    assert FOLDED not in experts.explain()
    y = run_fused(weight_only_target, experts, *batch)
    assert_close(y, expect(*batch, layer, shared), weight_only_target.layer_bound)


@pytest.mark.any_kind
@pytest.mark.parametrize("activation", ["swiglu_oai", "relu2"])
def test_it_has_the_routed_experts_activation_and_no_bias(target, activation):
    layer, shared = random_layer(activation=activation, biases=("w13", "w2")), random_layer(1, activation=activation)
    batch = random_batch(layer, 9)
    y = run_fused(target, prepare(target, layer, shared), *batch)
    assert_close(y, expect(*batch, layer, shared), target.layer_bound)


@pytest.mark.any_kind
@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"output_scale": 2.5},
        {"weight_on_input": True},
        {"weight_on_input": True, "output_scale": 2.5},
        {"expert_map": int32([3, 4, -1, 0])},
    ],
    ids=str,
)
def test_the_routed_experts_options_leave_it_alone(target, options, has_gate):
    layer, shared, gate = random_layer(), random_layer(1), random_router(1, 256) if has_gate else None
    batch = random_batch(layer, 11)
    y = run_fused(target, prepare(target, layer, shared, gate), *batch, **options)
    assert_close(y, expect(*batch, layer, shared, gate, **options), target.layer_bound)


@pytest.mark.any_kind
@pytest.mark.parametrize("top_k", [3, 31, 32])
def test_no_routed_id_names_it(target, top_k):
    layer, shared = random_layer(), random_layer(1)
    x, weights, ids = random_batch(layer, 6, top_k)
    ids = ids.long()
    ids[::2, 0], ids[1::2, 1], ids[:, 2], weights[:, 2] = 4, 2**32 + 1, -1, torch.nan
    experts, inputs = prepare(target, layer, shared), target.put((x, weights.bfloat16(), ids))
    y = fp8moe.fused_moe(inputs[0], experts, *map(strided_copy, inputs[1:]))
    assert_close(y, expect(x, weights.bfloat16(), ids, layer, shared), target.layer_bound)


@pytest.mark.any_kind
@pytest.mark.parametrize("width", [128, 64])
def test_buffers_and_fp8_tokens(target, width):
    layer, shared, gate = random_layer(), random_layer(1, intermediate=width), random_router(1, 256)
    experts, (x, weights, ids) = prepare(target, layer, shared, gate), random_batch(layer, 40)
    y = run_fused(target, experts, x, weights, ids)
    own, workspace = target.put(x).clone(), dirty(experts.workspace_bytes(40, 2), torch.uint8, target.device)
    assert_same_bits(run_fused(target, experts, own, weights, ids, out=own, workspace=workspace), y)
    x = fp8moe.quantize(x, "fp8_group")
    expected = expect(x, weights, ids, layer, shared, gate)
    assert_close(run_fused(target, experts, x, weights, ids), expected, target.layer_bound)


@pytest.mark.any_kind
def test_masked_moe_runs_the_routed_experts_alone(target):
    layer, (x, counts) = random_layer(), target.put((random_tokens(4, 20, 256), int32([3, 0, 20, 9])))
    y = fp8moe.masked_moe(x, prepare(target, layer, random_layer(1)), counts)
    assert_same_bits(y, fp8moe.masked_moe(x, target.prepare(layer), counts))


@pytest.mark.any_kind
@pytest.mark.parametrize("width", [128, 64])
def test_update_replaces_all_or_nothing(target, width):
    old, new = ((random_layer(), random_layer(1, intermediate=width), random_router(1, 256)) for _ in range(2))
    experts, batch = prepare(target, *old), random_batch(old[0], 5)
    twin, before = copy.deepcopy(experts), run_fused(target, experts, *batch)
    routed, saved = target.put(new[0].weights()), contents(experts.tensors())
    for shared in ({}, as_shared(new[1]), as_shared(random_layer(1, intermediate=256), new[2])):
        with pytest.raises(ValueError, match="update: expected weights that pack like"):
            experts.update(**routed, **target.put(shared))
    with pytest.raises(ValueError, match="shared_gate: expected finite"):
        experts.update(**routed, **target.put(as_shared(new[1], new[2] * torch.inf)))
    assert contents(experts.tensors()) == saved
    experts.update(**routed, **target.put(as_shared(*new[1:])))
    assert_same_bits(run_fused(target, experts, *batch), run_fused(target, prepare(target, *new), *batch))
    assert_same_bits(run_fused(target, twin, *batch), before)


def test_mistakes_are_named():
    layer, (w13, w2) = random_layer(), as_shared(random_layer(1))["shared"]
    poisoned = fp8moe.QTensor(w2.data, w2.scale * torch.nan, w2.format)
    for options, error, message in [
        ({"shared": w13}, TypeError, r"shared: expected the pair \(w13, w2\)"),
        ({"shared": (w13, w2.dequantize())}, TypeError, "shared w2: expected a QTensor"),
        ({"shared": (layer.w13, layer.w2)}, ValueError, r"shared w2: expected .*\[256, S\]"),
        ({"shared": (w2, w2)}, ValueError, "shared w13: expected .* to match shared w2"),
        ({"shared": (w13, poisoned)}, ValueError, "scale of shared w2"),
        ({"shared": (w13, w2), "shared_gate": torch.ones(2, 256)}, ValueError, r"shared_gate: expected .*\[1, 256\]"),
        ({"shared_gate": torch.ones(1, 256)}, ValueError, "shared_gate: expected None without"),
    ]:
        with pytest.raises(error, match=message):
            REFERENCE.prepare(layer, **options)
