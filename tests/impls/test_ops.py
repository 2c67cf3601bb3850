"""torch.ops.fp8moe: direct calls, opcheck and torch.compile."""

import pytest
import torch

import fp8moe
from cases import REFERENCE, int32, random_batch, random_layer, random_tokens, random_weight, run_fused
from fp8moe.spec.descriptor import KernelFamily
from oracle import assert_same_bits, pieces

OPS = torch.ops.fp8moe


@pytest.fixture(autouse=True)
def fresh_compiler(request):
    if request.node.get_closest_marker("compile"):
        torch.compiler.reset()


def plain(weights, as_bytes=False):
    """The leading arguments of a pack op. opcheck cannot compare float8 tensors, so it gets bytes."""
    return (
        [w.data.view(torch.uint8) if as_bytes else w.data for w in weights],
        [w.scale for w in weights],
        [w.global_scale for w in weights],
        ",".join(w.format for w in weights),
        [w.block[0] for w in weights],
    )


def test_a_layer_through_the_ops_alone(target):
    layer = random_layer(pair=True, w2_kind="block64", activation=fp8moe.Activation("silu", limit=1), biases=("w2",))
    x, weights, ids = target.put(random_batch(layer, 7))
    packed, descriptor = OPS.pack_experts(
        *plain(target.put([*pieces(layer.w13), layer.w2])),
        w2_bias=target.put(layer.w2_bias),
        limit=1,
        backend=target.backend,
        weight_only=target.weight_only,
    )
    experts = target.prepare(layer)
    assert descriptor.tolist() == experts.descriptor()
    out = torch.empty_like(x)
    OPS.fused_moe(x, None, packed, descriptor.tolist(), weights, ids, None, 1.0, False, out, None)
    assert_same_bits(out, fp8moe.fused_moe(x, experts, weights, ids))


def test_a_gemm_through_the_ops_alone():
    weight, x, counts = random_weight(2, 40, 64, "nvfp4"), random_tokens(5, 64), int32([2, 3])
    packed, descriptor = OPS.pack_weight(*plain([weight]))
    out = x.new_empty(5, 40)
    OPS.grouped_gemm(x, None, packed, descriptor.tolist(), counts, out, None)
    assert_same_bits(out, fp8moe.grouped_gemm(x, fp8moe.prepare_weight(weight), counts))


def test_linear_through_the_ops_alone(target):
    pieces = [random_weight(1, n, 256, "fp8_tensor") for n in (100, 36)]
    x, bias = target.put((random_tokens(5, 256), torch.randn(136)))
    packed, descriptor = OPS.pack_weight(*plain(target.put(pieces)), **target.options, batch_invariant=True)
    prepared = target.prepare_weight(pieces, batch_invariant=True)
    assert descriptor.tolist() == prepared.descriptor() != target.prepare_weight(pieces).descriptor()
    out = x.new_empty(5, 136)
    OPS.linear(x, None, packed, descriptor.tolist(), bias, out, None)
    assert_same_bits(out, fp8moe.linear(x, prepared, bias))


def test_the_linear_op_refuses_operands_that_do_not_fit(target):
    dense, stack = (target.prepare_weight(random_weight(experts, 136, 256)) for experts in (1, 2))
    experts = target.prepare(random_layer(1))
    x, bias = target.put((random_tokens(5, 256), torch.randn(136)))
    good = {"x": x, "packed": dense.tensors(), "descriptor": dense.descriptor(), "bias": bias}
    good |= {"out": x.new_empty(5, 136), "x_scale": None, "workspace": None}
    for message, changes in [
        ("x", {"x": x[None]}),
        ("x", {"x": x[:, :128]}),
        ("bias", {"bias": bias[:-1]}),
        ("bias", {"bias": bias[None]}),
        ("bias", {"bias": bias.double()}),
        ("out", {"out": x}),
        ("packed|descriptor", {"packed": stack.tensors(), "descriptor": stack.descriptor()}),
        ("descriptor|the result of pack_weight", {"packed": experts.tensors(), "descriptor": experts.descriptor()}),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            OPS.linear(**(good | changes))


def test_ops_refuse_operands_that_do_not_fit(target):
    layer = random_layer()
    experts = target.prepare(layer)
    x, weights, ids = target.put(random_batch(layer, 3))
    good = {"x": x, "packed": experts.tensors(), "descriptor": experts.descriptor(), "out": torch.empty_like(x)}
    good |= {"topk_weights": weights, "topk_ids": ids, "output_scale": 1.0, "weight_on_input": False}
    faults = {"x": x[:, :128], "packed": good["packed"][:3], "descriptor": good["descriptor"][:4], "out": x[:2]}
    for name, value in faults.items():
        with pytest.raises((ValueError, RuntimeError), match=name):
            OPS.fused_moe(**{**good, name: value}, x_scale=None, expert_map=None, workspace=None)


def test_a_gpu_descriptor_never_runs_in_python():
    packed = REFERENCE.prepare_weight(random_weight(1, 64, 64))
    x = random_tokens(2, 64)
    with pytest.raises(RuntimeError, match="the sm90 back end cannot run this call"):
        OPS.grouped_gemm(
            x, None, packed.tensors(), [KernelFamily.SM90_W8A8, *packed.descriptor()[1:]], int32([2]), x, None
        )


@pytest.mark.compile
@pytest.mark.parametrize("name", ["fused_moe", "masked_moe", "grouped_gemm", "linear", "pack_experts", "pack_weight"])
def test_opcheck(target, name):
    layer = random_layer(2, 128, 128)
    experts, weight = target.prepare(layer), target.prepare_weight(layer.w2)
    dense, bias = target.prepare_weight(random_weight(1, 128, 128)), target.put(torch.randn(128))
    x, weights, ids = target.put(random_batch(layer, 6))
    counts, out = target.put(int32([2, 3])), torch.zeros_like(x)
    layer_operand = (experts.tensors(), experts.descriptor())
    arguments = {
        "fused_moe": (x, None, *layer_operand, weights, ids, None, 1.5, False, out, None),
        "masked_moe": (x.view(2, 3, 128).clone(), None, *layer_operand, counts, out.view(2, 3, 128).clone(), None),
        "grouped_gemm": (x, None, weight.tensors(), weight.descriptor(), counts, out, None),
        "linear": (x, None, dense.tensors(), dense.descriptor(), bias, out, None),
        "pack_experts": plain(target.put([layer.w13, layer.w2]), as_bytes=True),
        "pack_weight": plain(target.put([layer.w2]), as_bytes=True),
    }
    options = {"backend": target.backend, "weight_only": target.weight_only} if name.startswith("pack") else {}
    assert set(torch.library.opcheck(getattr(OPS, name).default, arguments[name], options).values()) == {"SUCCESS"}


@pytest.mark.compile
def test_compiled_layer_with_dynamic_tokens(target):
    layer = random_layer(4, 128, 128)
    experts = target.prepare(layer)
    expert_map = target.put(int32([2, -1, 0, 1]))

    def call(x, weights, ids):
        return fp8moe.fused_moe(x, experts, weights, ids, expert_map=expert_map, output_scale=1.5)

    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for tokens in (3, 5, 129, 1, 0):
        batch = target.put(random_batch(layer, tokens))
        # torch always specialises on sizes 0 and 1.
        with torch.compiler.set_stance("fail_on_recompile" if tokens in (5, 129) else "default"):
            got, expected = compiled(*batch), call(*batch)
        assert_same_bits(got, expected)
        assert got.stride() == expected.stride()


@pytest.mark.compile
@pytest.mark.parametrize("format", ["fp8_group", "fp8_tensor"])
def test_compiled_ops_on_quantized_tokens_in_inference_mode(target, format):
    layer = random_layer(2, 256, 128)

    def call(x, stacked, weights, ids, counts):
        rebuilt = fp8moe.QTensor(x.data, x.scale, format)
        return (
            fp8moe.fused_moe(rebuilt, experts, weights, ids),
            fp8moe.masked_moe(stacked, experts, counts),
            fp8moe.grouped_gemm(x, packed, counts),
        )

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.inference_mode():
        experts, packed = target.prepare(layer), target.prepare_weight(layer.w13)
        for tokens in (5, 9):
            x, weights, ids = random_batch(layer, tokens)
            x, stacked = fp8moe.quantize(x, format), fp8moe.quantize(random_tokens(2, tokens, 256), format)
            inputs = target.put((x, stacked, weights, ids, int32([1, 3])))
            for got, expected in zip(compiled(*inputs), call(*inputs), strict=True):
                assert_same_bits(got, expected)


@pytest.mark.compile
def test_compiled_call_in_place_for_different_layers(target):
    def call(x, experts, weights, ids, workspace):
        fp8moe.fused_moe(x, experts, weights, ids, out=x, workspace=workspace)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for layer in (random_layer(2, 128, 128), random_layer(3, 256, 64, activation="swiglu_oai")):
        experts = target.prepare(layer)
        x, weights, ids = target.put(random_batch(layer, 5))
        expected = run_fused(target, experts, x, weights, ids)
        workspace = torch.empty(experts.workspace_bytes(5, 2), dtype=torch.uint8, device=target.device)
        compiled(x, experts, weights.requires_grad_(), ids, workspace)
        assert_same_bits(x, expected)


@pytest.mark.compile
def test_compiled_linear_with_dynamic_leading_dimensions(target):
    packed = target.prepare_weight(random_weight(1, 136, 256))
    bias = torch.nn.Parameter(target.put(torch.randn(136)))

    def call(x):
        return fp8moe.linear(x, packed, bias)

    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    # The first sizes match no packed tensor's, which torch would tie them to.
    for leading in [(11, 13), (5, 4), (3, 129), (1, 1), (0,)]:
        x = target.put(random_tokens(*leading, 256))
        with torch.compiler.set_stance("fail_on_recompile" if leading in [(5, 4), (3, 129)] else "default"):
            got, expected = compiled(x), call(x)
        assert_same_bits(got, expected)
        assert got.stride() == expected.stride() and not got.requires_grad


@pytest.mark.compile
def test_compiled_linear_writes_to_any_out(target):
    packed = target.prepare_weight(random_weight(1, 256, 256))
    workspace = torch.empty(packed.workspace_bytes(6), dtype=torch.uint8, device=target.device)

    def call(x, out):
        fp8moe.linear(x, packed, out=out, workspace=workspace)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    x = target.put(random_tokens(2, 3, 256))
    quantized = fp8moe.quantize(x, "fp8_group")
    for rows, out in [
        (quantized, x.new_zeros(2, 3, 300)[..., :256]),
        (x, x.new_zeros(3, 2, 256).transpose(0, 1)),
        (x, x),
    ]:
        expected = fp8moe.linear(rows, packed)
        compiled(rows, out)
        assert_same_bits(out, expected)
