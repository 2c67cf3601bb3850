"""Weight validation, `update`, and what a prepared object holds."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch

import fp8moe
from cases import DECODERS, KINDS, REFERENCE, VIEWS, dirty, random_batch, random_layer, random_weight, run_fused
from fp8moe import QTensor
from memory import Temporaries, contents
from oracle import assert_same_bits


@pytest.mark.parametrize("name", ["w13", "w2"])
@pytest.mark.parametrize("value", [-1.0, torch.nan, torch.inf])
@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel", "fp8_tensor"])
def test_bad_scales_are_refused(target, kind, value, name):
    layer = random_layer(kind=kind)
    getattr(layer, name).scale.view(4, -1)[2, -1] = value
    with pytest.raises(ValueError, match=rf"scale of {name}: .* in expert 2$"):
        target.prepare(layer)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("hidden", [128, 2048])
def test_nan_codes_are_refused(target, hidden, code):
    layer = random_layer(hidden=hidden)
    layer.w13.data.view(torch.uint8)[1::2, -1, -1] = code
    with pytest.raises(ValueError, match=r"data of w13: .* NaN code in expert 1 and 1 more"):
        target.prepare(layer)


@pytest.mark.parametrize(
    ("kind", "field", "byte"),
    [
        ("e8m0", "scale", 0xFF),
        ("mxfp8", "scale", 0xFF),
        ("mxfp4", "scale", 0xFF),
        ("nvfp4", "scale", 0x7F),
        ("nvfp4", "scale", 0xB8),
        ("nvfp4", "global_scale", 0xFF),
    ],
)
def test_bad_narrow_scales_are_refused(weight_only_target, kind, field, byte):
    weight = random_weight(3, 32, 64, kind)
    getattr(weight, field).view(torch.uint8).view(3, -1)[1] = byte
    with pytest.raises(ValueError, match=f"^{field} of weight: .* in expert 1$"):
        weight_only_target.prepare_weight(weight)


def check_update(target, **options):
    old, new = random_layer(**options), random_layer(**options)
    given = target.put(old.weights())
    with torch.inference_mode():
        experts = fp8moe.prepare_experts(**given, backend=target.backend, weight_only=target.weight_only)
        for tensor in experts.tensors():  # Packing must rewrite the padding too.
            tensor.copy_(dirty(tensor.shape, tensor.dtype, tensor.device) if tensor.numel() else tensor)
    addresses = [tensor.data_ptr() for tensor in experts.tensors()]
    originals = [given["w13"].data, given["w13"].scale, given["w2"].data, given["w2"].scale]
    before = contents(originals)

    experts.update(**target.put(new.weights()))
    assert contents(experts.tensors()) == contents(target.prepare(new).tensors())
    assert [tensor.data_ptr() for tensor in experts.tensors()] == addresses
    assert contents(originals) == before


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "fp8_channel", "biases": ("w13", "w2")}, {"hidden": 131, "intermediate": 77}],
    ids=["block", "channel", "fine"],
)
def test_update_equals_a_fresh_preparation(target, options):
    check_update(target, **options)


@pytest.mark.parametrize("kind", DECODERS)
def test_update_in_every_format(weight_only_target, kind):
    check_update(weight_only_target, kind=kind, hidden=138, intermediate=74, biases=("w13", "w2"))


def layer_with_a_bad_last_scale():
    layer = random_layer()
    layer.w2.scale[-1] = torch.nan
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: random_layer(experts=5), r"update: expected .*\[4, 256, 256\].* got .*\[5, 256, 256\]"),
        (lambda: random_layer(hidden=250), r"update: .* got .*\[4, 256, 250\]"),
        (lambda: random_layer(kind="fp8_channel"), "update: .* got .*fp8_channel"),
        (lambda: random_layer(w2_kind="block64"), "update: .* got .*64x64"),
        (lambda: random_layer(kind="mxfp8"), "update: .* got .*mxfp8"),
        (lambda: random_layer(biases=("w2",)), "update: .* got .*with a bias"),
        (layer_with_a_bad_last_scale, "scale of w2: .* expert 3"),
    ],
    ids=["experts", "hidden", "channel", "fine", "mxfp8", "bias", "values"],
)
def test_a_refused_update_writes_nothing(target, make, message):
    experts = target.prepare(random_layer())
    before = contents(experts.tensors())
    with pytest.raises(ValueError, match=message):
        experts.update(**target.put(make().weights()))
    assert contents(experts.tensors()) == before


def check_moving_experts(target, kind):
    layer = random_layer(4, 200, 136, kind, biases=("w13", "w2"))
    experts = target.prepare(layer)
    x, weights, ids = random_batch(layer, 9)
    expected = run_fused(target, experts, x, weights, ids)
    for tensor in experts.tensors():
        assert tensor.is_contiguous() and len(tensor) == 4
        if tensor.numel():
            rows = tensor.view(4, -1).view(torch.uint8)
            rows.copy_(rows.flip(0))
    assert_same_bits(run_fused(target, experts, x, weights, 3 - ids), expected)


def test_experts_can_be_moved_as_rows_of_the_packed_tensors(target):
    check_moving_experts(target, "fp8_block")


@pytest.mark.parametrize("kind", DECODERS)
def test_experts_can_be_moved_in_every_format(weight_only_target, kind):
    check_moving_experts(weight_only_target, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_views_pack_like_contiguous_weights(weight_only_target, kind):
    weight = weight_only_target.put(random_weight(3, 138, 202, kind))
    stored = {name: getattr(weight, name) for name in ("data", "scale", "global_scale", "zero_point")}
    # As integers, since torch cannot copy every narrow float type with strides.
    integers = {1: torch.uint8, 4: torch.int32}

    def packed(view):
        views = {name: view(t.view(integers[t.itemsize])).view(t.dtype) for name, t in stored.items() if t is not None}
        return contents(weight_only_target.prepare_weight(dataclasses.replace(weight, **views)).tensors())

    for view in VIEWS:
        assert packed(view) == packed(torch.clone), view.__name__
    assert packed(lambda t: t[:1].expand_as(t)) == packed(lambda t: t[:1].expand_as(t).contiguous())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel", "fp8_tensor"])
def test_sixteen_bit_scales(target, kind, dtype):
    weight = random_weight(2, 136, 256, kind)
    narrow = dataclasses.replace(weight, scale=weight.scale.to(dtype))
    wide = dataclasses.replace(weight, scale=narrow.scale.float())
    assert contents(target.prepare_weight(narrow).tensors()) == contents(target.prepare_weight(wide).tensors())


def test_inputs_are_not_kept_alive():
    layer = random_layer()
    data = weakref.ref(layer.w13.data)
    experts = REFERENCE.prepare(layer)
    del layer
    gc.collect()
    assert data() is None and experts.backend == "reference"


def test_a_deep_copy_runs_alike(target):
    layer = random_layer()
    experts, batch = target.prepare(layer), random_batch(layer, 5)
    assert_same_bits(run_fused(target, copy.deepcopy(experts), *batch), run_fused(target, experts, *batch))


def test_quantizing_and_preparing_work_one_expert_at_a_time():
    values = torch.randn(8, 512, 512).bfloat16()
    with Temporaries() as temporaries:
        converted = fp8moe.quantize(fp8moe.quantize(values, "mxfp8"), "fp8_block")
        fp8moe.prepare_weight(QTensor(converted.data, converted.scale, "fp8_block"))
    assert max(temporaries.sizes) == values[0].numel()
