"""What sets int4 apart: group sizes that the shapes give, zero points, and scales of either sign."""

import dataclasses
import itertools
import pickle

import pytest
import torch

import fp8moe
import oracle
from calls import EACH_KERNEL, check_fused, check_gemm, check_masked
from cases import FORMATS, INT4_KINDS, REFERENCE, Layer, random_batch, random_int4, random_layer, random_tokens
from fp8moe import QTensor, quantize, quantize_experts
from fp8moe.formats import slicing
from fp8moe.formats.variants import VARIANTS
from fp8moe.prepare import probes
from fp8moe.spec.problem import Options, weight_problem
from memory import contents
from oracle import assert_close, assert_same_bits
from twins import assert_equals_twin, assert_same_results

OPS = torch.ops.fp8moe
each_kind = pytest.mark.parametrize("kind", INT4_KINDS)


def quantized(values, kind, **options):
    return quantize(values, **VARIANTS[kind]._asdict(), **options)


def as_bytes(*values):
    return torch.tensor([values], dtype=torch.uint8)


def test_known_values():
    data, scale = as_bytes(0x80, 0x7F), torch.tensor([[-0.5]])
    assert QTensor(data, scale, "int4").dequantize().tolist() == [[4, 0, -3.5, 0.5]]
    assert QTensor(data, scale, "int4", zero_point=as_bytes(16)).dequantize().tolist() == [[8, 4, 0.5, 4.5]]


def test_known_codes_with_ties_to_even():
    q = quantize(torch.tensor([[7.0, -7.0, 0.5, 1.5, -2.5, 0.0]]), "int4", rounding="up")
    assert (q.data.tolist(), q.scale.tolist(), q.zero_point) == ([[0x1F, 0xA8, 0x86]], [[1.0]], None)
    q = quantize(torch.tensor([[24.0, -6.0, 0.0, 5.0]]), "int4", rounding="up", symmetric=False)
    assert (q.data.tolist(), q.scale.tolist(), q.zero_point.tolist()) == ([[0x0F, 0x53]], [[2.0]], [[3]])


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_dequantizing_rounds_once(any_device, kind, dtype):
    weight = random_int4(2, 5, 384, kind, scale_bits=24, scale_dtype=dtype)
    assert weight.scale.dtype == dtype
    assert_same_bits(weight.to(any_device).dequantize().cpu(), oracle.values(weight).float())


@each_kind
@pytest.mark.parametrize("rounding", [None, "up"])
def test_no_value_moves_by_more_than_half_a_step(kind, rounding):
    """The offsets leave some groups wholly on one side of zero, which must still be exact."""
    values = (torch.randn(2, 40, 384) + 4 * torch.randn(40, 1)) * 2 ** torch.randn(40, 1).mul(8)
    values[..., ::200] = 0
    q = quantized(values, kind, rounding=rounding)
    like = random_int4(2, 40, 384, kind)
    assert (q.group_size, q.zero_point is None) == (like.group_size, like.zero_point is None)
    errors = (oracle.values(q) - values).unflatten(-1, (q.scale.shape[-1], -1))
    assert (errors.abs() <= 0.50001 * q.scale[..., None]).all() and not oracle.values(q)[..., ::200].any()
    if rounding is None:
        codes = torch.stack([q.data & 15, q.data >> 4], -1).view(errors.shape).int()
        zero_point = 8 if q.zero_point is None else q.zero_point[..., None]
        assert ((codes - zero_point).abs().amax(-1) >= 7).all()


@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-30, 3e38])
def test_zero_points_with_extreme_ranges(size):
    values = torch.tensor([[size, -size]])
    assert ((quantize(values, "int4", symmetric=False).dequantize() - values).abs() <= max(0.07 * size, 1e-38)).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_inf_take_their_group_and_no_more(poison, symmetric):
    values = torch.randn(1, 96)
    values[0, 40] = poison
    q = quantize(values, "int4", symmetric=symmetric)
    assert q.dequantize().isfinite()[0].tolist() == [True] * 32 + [False] * 32 + [True] * 32
    assert (q.data[0, 16:32] == 0x88).all()


@pytest.mark.parametrize(
    ("columns", "asked", "groups", "name"),
    [
        (256, None, 8, "g32"),
        (200, None, 1, "per-row"),
        (256, 256, 1, "per-row"),
        (128, -1, 1, "g128"),
        (0, 64, 0, "g32"),
    ],
)
def test_group_sizes(columns, asked, groups, name):
    q = quantize(torch.ones(3, columns), "int4", group_size=asked)
    assert q.scale.shape == (3, groups) and repr(q).startswith(f"QTensor(int4 {name}, ")
    torch.testing.assert_close(q.dequantize(), torch.ones(3, columns))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scale": torch.ones(2, 24)}, ValueError, "scale of int4: .*32, 64 or 128.*got a group size of 16: "),
        ({"scale": torch.ones(2, 4)}, ValueError, "scale of int4: .*got a group size of 96: "),
        ({"scale": torch.ones(2, 0)}, ValueError, "scale of int4: .*got no groups"),
        ({"scale": torch.ones(3, 2)}, ValueError, r"scale: expected shape \[2, K / group size\].*got \[3, 2\]"),
        ({"scale": torch.ones(())}, ValueError, r"scale: .*got \[\]"),
        ({"scale": torch.ones(2, 3).byte()}, TypeError, "scale of int4: .*got torch.uint8"),
        ({"zero_point": torch.ones(2, 3).int()}, TypeError, "zero_point of int4: .*got torch.int32"),
        ({"zero_point": torch.ones(2, 1).byte()}, ValueError, r"zero_point of int4: .*\[2, 3\], got \[2, 1\]"),
        ({"zero_point": torch.ones(2, 3).byte().to("meta")}, ValueError, "zero_point of int4: .*got meta"),
        ({"global_scale": torch.ones(2, 3).byte()}, ValueError, "global_scale of int4: .*pass zero_point by name"),
    ],
)
def test_wrong_parts_are_refused(changes, error, message):
    with pytest.raises(error, match=f"^{message}"):
        dataclasses.replace(quantize(torch.ones(2, 384), "int4", group_size=128), **changes)


def test_other_formats_have_no_zero_points():
    q = quantize(torch.ones(2, 64), "mxfp4")
    with pytest.raises(ValueError, match=r"^zero_point of mxfp4: expected None"):
        dataclasses.replace(q, zero_point=q.scale)


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("int4", {"group_size": 16}, ValueError, "group_size: expected 32, 64 or 128 .*got 16"),
        ("int4", {"group_size": 128}, ValueError, "group_size: .*divides K = 192.*got 128"),
        ("int4", {"group_size": 0}, ValueError, "group_size: .*got 0"),
        ("int4", {"group_size": 32.0}, TypeError, "group_size: .*got float"),
        ("int4", {"symmetric": None}, TypeError, "symmetric: "),
        ("int4", {"swizzle": True}, ValueError, "swizzle: expected False for int4"),
        ("int4", {"scale": 1.0}, ValueError, "scale: expected None for int4"),
        ("mxfp4", {"group_size": 32}, ValueError, "group_size: expected None for mxfp4"),
        ("fp8_group", {"symmetric": False}, ValueError, "symmetric: expected True for fp8_group"),
    ],
)
def test_wrong_options_are_refused(format, options, error, message):
    with pytest.raises(error, match=f"^{message}"):
        quantize(torch.ones(2, 192), format, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_converting_from_and_to_every_format(any_device, format):
    source = random_int4(2, 130, 256, "int4-g64-zp").to(any_device)
    other = quantize(source, format)
    assert_same_results(other, quantize(source.dequantize(), format))
    assert_same_results(quantized(other, "int4-g128-zp"), quantized(other.dequantize(), "int4-g128-zp"))


@pytest.mark.gpu
@each_kind
def test_a_gpu_gives_the_bytes_of_the_cpu(kind):
    patterns = torch.randint(-(2**31), 2**31, (2**15,), dtype=torch.int32).sort().values
    sources = [patterns.view(torch.float32), torch.randn(2**15).bfloat16(), torch.randn(2**15).half()]

    def call(values, rounding):
        q = quantized(values.view(2, -1, 256), kind, rounding=rounding)
        return q, q.dequantize(), q.dequantize(torch.bfloat16)

    for values, rounding in itertools.product(sources, [None, "up", "floor"]):
        assert_equals_twin(call, values, rounding, label=f"{values.dtype} {rounding}")


@pytest.mark.gpu
@pytest.mark.graph
def test_a_graph_replays_with_new_values():
    def call(values):
        results = [quantized(values, kind) for kind in ("int4", "int4-g128-zp")]
        return [*results, *(q.dequantize() for q in results), quantize(results[1], "fp8_block")]

    values, new, graph = torch.ones(2, 6, 256, device="cuda"), torch.randn(2, 6, 256), torch.cuda.CUDAGraph()
    call(values)
    with torch.cuda.graph(graph):
        results = call(values)
    values.copy_(new)
    graph.replay()
    assert_same_results(results, call(new))


def test_experts_one_at_a_time_and_pickles_keep_their_zero_points():
    values = torch.randn(3, 5, 128)
    stacked = quantize_experts(values, "int4", device="cpu", group_size=64, symmetric=False)
    assert_same_results(pickle.loads(pickle.dumps(stacked)), quantized(values, "int4-g64-zp"))
    with pytest.raises(ValueError, match=r"matrices\[1\]: expected .* and zero points .* like the first"):
        slicing.stack([quantized(values[0], kind) for kind in ("int4-zp", "int4")], 2, torch.device("cpu"))


@pytest.mark.parametrize(
    ("kind", "start", "stop", "groups"),
    [
        ("int4-g128-zp", 128, 384, 2),
        ("int4-g128-zp", 0, 192, 3),
        ("int4-g128-zp", 96, 384, 9),
        ("int4-g128-zp", 130, 200, 1),
        ("int4-g64", 32, 96, 2),
        ("int4-row-zp", 6, 300, 1),
    ],
)
def test_a_cut_keeps_the_largest_groups_that_it_can(kind, start, stop, groups):
    weight = random_int4(2, 3, 384, kind)
    cut = slicing.take_columns(weight, range(start, stop))
    assert cut.scale.shape[-1] == groups and torch.equal(oracle.values(cut), oracle.values(weight)[..., start:stop])


@pytest.mark.parametrize(("columns", "message"), [(range(48), "multiples of 32"), (range(1, 9), "inside a byte")])
def test_a_cut_that_no_group_size_can_hold_is_refused(columns, message):
    with pytest.raises(ValueError, match=message):
        slicing.take_columns(random_int4(1, 2, 128), columns)


@each_kind
def test_layers_and_gemms(weight_only_target, kind):
    """With a K of an odd number of groups, and scales as a checkpoint has them, which the kernels round."""
    hidden, intermediate = (384, 128) if "g128" in kind else (320, 192) if "g64" in kind else (352, 160)
    sizes = [(2 * intermediate, hidden), (hidden, intermediate)]
    layer = Layer(*(random_int4(4, *size, kind, scale_bits=11, scale_dtype=torch.float16) for size in sizes))
    check_fused(weight_only_target, layer, EACH_KERNEL)
    check_masked(weight_only_target, layer, [[1, 0, 5, 3], [70, 17, 0, 33]])
    check_gemm(weight_only_target, random_int4(4, 290, hidden, kind), EACH_KERNEL)


@pytest.mark.parametrize(
    ("kind", "w2_kind"), [("int4-g128-zp", "int4"), ("int4-row", "int4-g64-zp"), ("mxfp4", "int4")]
)
def test_w13_and_w2_may_differ(weight_only_target, kind, w2_kind):
    check_fused(weight_only_target, random_layer(4, 256, 192, kind, w2_kind=w2_kind, pair=True), EACH_KERNEL)


@pytest.mark.parametrize("kind", ["int4", "int4-g128-zp", "int4-row-zp"])
def test_scales_may_be_zero(weight_only_target, kind):
    weight = random_int4(4, 64, 256, kind)
    weight.scale[:, ::3, 0], weight.scale[:, 5], weight.scale[1] = 0, 0, -0.0
    check_gemm(weight_only_target, weight, EACH_KERNEL)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("scale", torch.nan, "finite"), ("scale", -torch.inf, "finite"), ("zero_point", 17, "from 0 to 16")],
)
def test_bad_values_are_refused(weight_only_target, field, value, message):
    weight = random_int4(3, 32, 64, "int4-zp")
    getattr(weight, field)[1, -1, -1] = value
    with pytest.raises(ValueError, match=f"^{field} of weight: .*{message}.* in expert 1$"):
        weight_only_target.prepare_weight(weight)


def test_an_update_equals_a_fresh_preparation(weight_only_target):
    packed, new = (
        weight_only_target.prepare_weight(random_int4(2, 40, 256, "int4-zp")),
        random_int4(2, 40, 256, "int4-zp"),
    )
    packed.update(weight_only_target.put(new))
    assert contents(packed.tensors()) == contents(weight_only_target.prepare_weight(new).tensors())


@pytest.mark.parametrize(("kind", "name"), [("int4-g64-zp", "g64 asymmetric"), ("int4", "g32 on")])
def test_an_update_that_packs_differently_is_refused(kind, name):
    packed = REFERENCE.prepare_weight(random_int4(2, 40, 256, "int4-zp"))
    with pytest.raises(ValueError, match=f"^update: .* in int4 g32 asymmetric on cpu, got .* in int4 {name}"):
        packed.update(random_int4(2, 40, 256, kind))


@each_kind
def test_a_probe_has_the_groups_and_zero_points_of_its_weight(kind):
    weight = random_int4(1, 8, 384, kind)
    for probe in (probes.probe_like(weight_problem(weight, Options())), probes.dense_probe(kind, Options(), "cpu")):
        (piece,) = probes.random_problem(probe).matrices[0].pieces
        assert (piece.group_size, piece.zero_point is None) == (weight.group_size, weight.zero_point is None)
        assert torch.equal(piece.dequantize(torch.bfloat16).float(), piece.dequantize())


def pack_arguments(*weights):
    leading = [w.data for w in weights], [w.scale for w in weights], [None] * len(weights)
    return *leading, ",".join(w.format for w in weights), [128] * len(weights)


def test_through_the_ops_alone(weight_only_target):
    target, layer = weight_only_target, random_layer(kind="int4-g64-zp", w2_kind="int4")
    w13, w2 = target.put([layer.w13, layer.w2])
    arguments, zero_points = pack_arguments(w13, w2), [w13.zero_point, None]
    packed, descriptor = OPS.pack_experts(*arguments, **target.options, zero_points=zero_points)
    x, weights, ids = target.put(random_batch(layer, 7))
    out = torch.empty_like(x)
    OPS.fused_moe(x, None, packed, descriptor.tolist(), weights, ids, None, 1.0, False, out, None)
    assert_close(out, oracle.fused_moe(x, layer, weights, ids), target.layer_bound)
    with pytest.raises(ValueError, match=r"^zero_points: expected 2 entries like data, got 1"):
        OPS.pack_experts(*arguments, zero_points=zero_points[:1])


@pytest.mark.compile
@pytest.mark.parametrize("name", ["quantize", "convert", "dequantize", "pack_weight"])
def test_opcheck(name):
    q = random_int4(2, 6, 128, "int4-zp")
    stored = (q.data, q.scale, None, q.format, 128)
    arguments, options = {
        "quantize": ((q.dequantize(), "int4"), {"group_size": 64, "symmetric": False}),
        "convert": ((*stored, "int4"), {"group_size": -1, "zero_point": q.zero_point}),
        "dequantize": ((*stored, torch.bfloat16, q.zero_point), {}),
        "pack_weight": (pack_arguments(q), {"zero_points": [q.zero_point]}),
    }[name]
    assert set(torch.library.opcheck(getattr(OPS, name).default, arguments, options).values()) == {"SUCCESS"}


@pytest.mark.compile
def test_compiled_with_dynamic_rows():
    module = fp8moe.nn.Linear(random_int4(1, 128, 256, "int4-g64-zp"))

    def call(x):
        q = quantize(module(x), "int4", group_size=64, symmetric=False)
        return [*q.tensors(), q.dequantize(), *quantize(q, "int4").tensors()]

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 9):
        x = random_tokens(rows, 256)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            assert_same_results(compiled(x), call(x))
