"""Engines call the ops directly, so each back end's own checks must keep a mistaken call inside its tensors."""

import pytest
import torch

import fp8moe
from cases import int32, random_batch, random_layer, random_tokens, random_weight
from fp8moe.spec.activation import KINDS
from fp8moe.spec.descriptor import FIELDS, KernelFamily

OPS = torch.ops.fp8moe
EXPERTS, TOKENS, WIDTH = 4, 5, 256
RUN_OPS = ["fused_moe", "masked_moe", "grouped_gemm", "linear"]


def good_call(target, name, *, quantized=False):
    """The arguments of a call that works."""
    layer = random_layer(EXPERTS, WIDTH, WIDTH)
    x, weights, ids = random_batch(layer, TOKENS)
    own = {"counts": int32([1, 0, 2, 1])}
    if name == "fused_moe":
        own = {"topk_weights": weights, "topk_ids": ids, "expert_map": int32([0, 1, 2, 3])}
        own |= {"output_scale": 1.0, "weight_on_input": False}
    elif name == "linear":
        own = {"bias": torch.zeros(WIDTH)}
    elif name == "masked_moe":
        x = random_tokens(EXPERTS, TOKENS, WIDTH)
    if name.endswith("moe"):
        prepared = target.prepare(layer)
    else:
        prepared = target.prepare_weight(random_weight(1 if name == "linear" else EXPERTS, WIDTH, WIDTH))
    tokens = fp8moe.quantize(x, "fp8_group")
    call = {"x": tokens.data, "x_scale": tokens.scale} if quantized else {"x": x, "x_scale": None}
    call = target.put(call | own | {"out": torch.empty_like(x), "workspace": None})
    call |= {"packed": prepared.tensors(), "descriptor": prepared.descriptor()}
    getattr(OPS, name)(**call)
    return call


def assert_refused(name, call, message, **changes):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        getattr(OPS, name)(**call | changes)


def tensors_of(call):
    return {key: value for key, value in call.items() if isinstance(value, torch.Tensor)}


def scratch_bytes(call):
    return OPS.workspace_bytes(call["descriptor"], EXPERTS * TOKENS, 2)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("name", RUN_OPS)
def test_each_tensors_dtype_and_shape(target, name, quantized):
    call = good_call(target, name, quantized=quantized)
    for key, tensor in tensors_of(call).items():
        assert_refused(name, call, key, **{key: tensor.new_zeros(tensor.shape, dtype=torch.int16)})
        assert_refused(name, call, key, **{key: tensor[None]})
        if key != "expert_map":  # which may have any length
            wider = tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 1)
            assert_refused(name, call, "topk_" if key == "topk_ids" else key, **{key: wider})


@pytest.mark.parametrize("name", RUN_OPS)
def test_a_tensor_on_meta_does_not_turn_the_call_into_nothing(target, name):
    call = good_call(target, name)
    assert_refused(name, call, "meta", workspace=torch.empty(8, dtype=torch.uint8, device="meta"))
    assert_refused(name, call, "meta", packed=[tensor.to("meta") for tensor in call["packed"]])


@pytest.mark.parametrize("name", RUN_OPS)
def test_a_tensor_on_the_cpu(gpu_target, name):
    call = good_call(gpu_target, name, quantized=True)
    call["workspace"] = torch.empty(scratch_bytes(call), dtype=torch.uint8, device="cuda")
    for key, tensor in tensors_of(call).items():
        assert_refused(name, call, "another device", **{key: tensor.cpu()})
    assert_refused(name, call, "packed", packed=[tensor.cpu() for tensor in call["packed"]])


@pytest.mark.parametrize("top_k", [0, 33])
def test_top_k_past_its_limits(target, top_k):
    call = good_call(target, "fused_moe")
    routing = {key: call[key].new_zeros(TOKENS, top_k) for key in ("topk_ids", "topk_weights")}
    assert_refused("fused_moe", call, "top", **routing)


def test_another_layers_packed_tensors(target):
    call = good_call(target, "fused_moe")
    as_many_values = target.prepare(random_layer(2 * EXPERTS, WIDTH, WIDTH // 2)).tensors()
    for packed in ([tensor[:2] for tensor in call["packed"]], 2 * call["packed"], as_many_values):
        assert_refused("fused_moe", call, "packed", packed=packed)


def test_the_transposed_weights_packed_tensors(target):
    up, down = (target.prepare_weight(random_weight(1, *shape)) for shape in [(512, 256), (256, 512)])
    x = target.put(random_tokens(TOKENS, 512))
    with pytest.raises((ValueError, RuntimeError), match="packed"):
        OPS.linear(x, None, up.tensors(), down.descriptor(), None, x.new_empty(TOKENS, 256), None)


def test_a_damaged_descriptor(target):
    call = good_call(target, "fused_moe")
    fields = call["descriptor"]
    for length in range(min(len(fields), 12)):
        assert_refused("fused_moe", call, "descriptor", descriptor=fields[:length])
    for name, value in (("activation", len(KINDS)), ("family", len(KernelFamily)), ("intermediate_size", -WIDTH)):
        place = FIELDS.index(name)
        assert_refused("fused_moe", call, "descriptor", descriptor=[*fields[:place], value, *fields[place + 1 :]])


@pytest.mark.parametrize("name", RUN_OPS)
def test_a_workspace_that_cannot_serve(gpu_target, name):
    call = good_call(gpu_target, name)
    arena = torch.empty(2 * scratch_bytes(call), dtype=torch.uint8, device="cuda")
    for workspace in (arena[:16], arena[16:], arena[::2], arena.view(torch.int8)):
        assert_refused(name, call, "workspace", workspace=workspace)


@pytest.mark.parametrize("name", RUN_OPS)
def test_the_used_part_of_a_workspace_overlaps_nothing(gpu_target, name):
    call = good_call(gpu_target, name, quantized=True)
    size = scratch_bytes(call)
    arena = torch.zeros(size + call["out"].nbytes, dtype=torch.uint8, device="cuda")
    for key, tensor in tensors_of(call).items():
        inside, beyond = (arena[at : at + tensor.nbytes].view(tensor.dtype).view_as(tensor) for at in (0, size))
        assert_refused(name, call, f"workspace.*overlaps {key}", workspace=arena, **{key: inside.copy_(tensor)})
        getattr(OPS, name)(**call | {"workspace": arena, key: beyond.copy_(tensor)})
