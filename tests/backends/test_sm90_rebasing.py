"""MXFP8 on Hopper's W8A8 kernels. Packing is checked on the CPU too, with stand-ins for the binary's two packers."""

import dataclasses
import re

import pytest
import torch
from test_sm90_packing import pack_row_major
from torch._subclasses import FakeTensorMode

import fp8moe
import oracle
from cases import E4M3, SM90, VIEWS, Target, int32, random_batch, random_layer, random_tokens, random_weight, run_fused
from fp8moe import QTensor
from fp8moe.backends.sm90 import rebasing
from fp8moe.backends.sm90.rebasing import Rebasing
from fp8moe.spec.descriptor import Descriptor, Flags, KernelFamily
from fp8moe.spec.problem import Options, experts_problem
from memory import Temporaries, contents
from oracle import assert_close

ONE, SMALLEST = 0x38, 0x01  # e4m3 codes
# Every e4m3 magnitude, in the order of the codes.
MAGNITUDES = torch.arange(127, dtype=torch.uint8).view(E4M3).double()


def dump_codes(source, *arguments):
    """Stands in for the weight-only packer: enough to tell one weight's operand from another's."""
    data = arguments[-3]
    data.flatten(1)[:, : source[0].numel()] = source.flatten(1)


@pytest.fixture
def described_hopper(machine):
    machine()
    with torch.library._scoped_library("fp8moe", "IMPL") as library:
        library.impl("_w8a8_pack", pack_row_major, "CPU")
        library.impl("_weight_only_pack", dump_codes, "CPU")
        yield Target("sm90", "cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.sm90)])
def hopper(request):
    return SM90 if request.param == "cuda" else request.getfixturevalue("described_hopper")


def mxfp8(codes, exponents):
    """One expert, from [N, K] codes and [N, blocks] scale bytes."""
    codes, exponents = (torch.as_tensor(values).to(torch.uint8)[None] for values in (codes, exponents))
    return QTensor(codes.view(E4M3), exponents, "mxfp8")


def as_channels(weight):
    """The fp8_channel weight that re-basing should give, by a search of e4m3's values in float64."""
    if not isinstance(weight, QTensor):
        return [as_channels(piece) for piece in weight]
    if weight.format != "mxfp8":
        return weight
    values = oracle.values(weight)
    scales = 2.0 ** (weight.scale.view(torch.uint8).double() - 127).repeat_interleave(32, 2)[..., : values.shape[2]]
    row_scales = (scales * (values != 0)).amax(2, keepdim=True)
    sizes, midpoints = (values / row_scales).nan_to_num().abs(), (MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2
    below, above = (torch.bucketize(sizes, midpoints, right=right) for right in (False, True))
    codes = torch.where(below % 2 == 0, below, above) + 128 * values.signbit()
    return QTensor(codes.to(torch.uint8).view(E4M3), row_scales.float(), "fp8_channel")


def worst_error(weight):
    exact = oracle.values(weight)
    return ((oracle.values(as_channels(weight)) - exact).norm(dim=2) / exact.norm(dim=2)).nan_to_num().max().item()


def spoiled(weight, expert, row):
    """The row's largest scale goes to a block that holds almost nothing, so its other blocks lose bits."""
    data, scale = weight.data.clone(), weight.scale.clone()
    data.view(torch.uint8)[expert, row, :32] = SMALLEST
    scale[expert, row, 0] += 14
    return QTensor(data, scale, "mxfp8")


def flags(prepared):
    return Descriptor.decode(prepared.descriptor()).flags & ~Flags.ROUNDS_ACTIVATIONS


def is_w8a8(prepared):
    return Descriptor.decode(prepared.descriptor()).family is KernelFamily.SM90_W8A8


def reported_error(prepared):
    return float(re.search(r"relative error of (\S+)", prepared.explain())[1])


def assert_same_operand(got, expected):
    assert got.descriptor() == expected.descriptor()
    assert contents(got.tensors()) == contents(expected.tensors())


def check_weight(target, weight):
    """Returns the error that `explain()` reports."""
    packed = target.prepare_weight(weight)
    assert_same_operand(packed, target.prepare_weight(as_channels(weight)))
    return reported_error(packed)


def check_layer(target, layer):
    experts = target.prepare(layer)
    channels = dataclasses.replace(layer, w13=as_channels(layer.w13), w2=as_channels(layer.w2))
    assert_same_operand(experts, target.prepare(channels))
    weights = [piece for piece in (*oracle.pieces(layer.w13), layer.w2) if piece.format == "mxfp8"]
    assert reported_error(experts) == pytest.approx(max(map(worst_error, weights)), rel=0.06)
    return flags(experts)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, Flags.NONE),
        ({"pair": True, "biases": ("w13", "w2")}, Flags.NONE),
        ({"activation": "relu2"}, Flags.NONE),
        ({"w2_kind": "block64"}, Flags.FINE_SCALES),
        ({"kind": "halves", "w2_kind": "mxfp8"}, Flags.NONE),
        ({"kind": "fp8_block", "pair": True, "w2_kind": "mxfp8"}, Flags.NONE),
    ],
    ids=str,
)
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (301, 77)])
def test_a_layer_packs_like_fp8_channel(hopper, hidden, intermediate, options, expected):
    assert check_layer(hopper, random_layer(3, hidden, intermediate, **{"kind": "mxfp8", **options})) == expected


@pytest.mark.parametrize("other", ["fp8_channel", "fp8_tensor", "fp8_block", "block32"])
def test_mxfp8_beside_other_formats_in_one_matrix(hopper, other):
    gate, up = random_weight(2, 150, 200, "mxfp8"), random_weight(2, 150, 200, other)
    check_layer(hopper, dataclasses.replace(random_layer(2, 200, 150, "mxfp8"), w13=(gate, up)))
    check_weight(hopper, [up, gate, random_weight(2, 7, 200, "mxfp8"), gate])


@pytest.mark.parametrize("batch_values", [1, 1000, 30_000])
def test_batches_of_rows_and_of_experts(hopper, monkeypatch, batch_values):
    monkeypatch.setattr(rebasing, "_LEAST_BATCH_VALUES", batch_values)
    monkeypatch.setattr(rebasing, "_MOST_BATCHES", 10**9)
    check_layer(hopper, random_layer(7, 100, 70, "mxfp8"))


@pytest.mark.parametrize("view", VIEWS)
def test_views_and_e8m0_scales(hopper, view):
    weight = random_weight(3, 40, 200, "mxfp8")
    data, scale = (view(tensor.view(torch.uint8)) for tensor in hopper.put((weight.data, weight.scale)))
    views = QTensor(data.view(E4M3), scale.view(torch.float8_e8m0fnu), "mxfp8")
    assert_same_operand(hopper.prepare_weight(views), hopper.prepare_weight(weight))


def test_every_code_at_every_shift_rounds_to_nearest_even(hopper):
    """The first 256 values of a row are 448 at its largest exponent, which keeps the error small."""
    shifts = torch.tensor([*range(24), 49, 50, 51, 126, 127, 128, 200])[:, None]
    codes = torch.arange(256).masked_fill(torch.arange(256) % 128 == 127, 0)
    codes = torch.cat([torch.full((256,), 0x7E), codes]).expand(len(shifts), -1)
    weight = mxfp8(codes, 200 - shifts * (torch.arange(16) >= 8))
    assert check_weight(hopper, weight) == pytest.approx(worst_error(weight), rel=0.06)


@pytest.mark.parametrize("largest", [0, 1, 5, 127, 254])
def test_codes_that_stay_normal_are_exact_under_any_exponent(hopper, largest):
    codes = torch.randint(8 * 6, 127, (40, 200)) + 128 * torch.randint(2, (40, 200))
    weight = mxfp8(codes, (largest - torch.randint(6, (40, 7))).clamp(min=0))
    assert check_weight(hopper, weight) == 0
    assert torch.equal(oracle.values(as_channels(weight)), oracle.values(weight))


@pytest.mark.parametrize("zero", [0x00, 0x80], ids=["zeros", "negative-zeros"])
def test_zero_blocks_rows_and_experts_with_huge_scales_harm_nothing(hopper, zero):
    weight = random_weight(3, 40, 200, "mxfp8", gain=2.0**-100)
    codes = weight.data.view(torch.uint8)
    codes[0, :, 64:96], weight.scale[0, :, 2] = zero, 254
    codes[0, 3, 192:], weight.scale[0, 3, 6] = zero, 200
    codes[1, 5], weight.scale[1, 5] = zero, 254
    codes[2], weight.scale[2] = zero, 254
    assert check_weight(hopper, weight) < 1e-5


def test_one_value_anywhere_keeps_a_block_in_the_maximum(hopper):
    hot = torch.eye(72, dtype=torch.int64)
    lone = torch.arange(3) == torch.arange(72)[:, None] // 32
    weight = mxfp8(torch.where(lone.repeat_interleave(32, 1)[:, :72], hot * SMALLEST, ONE), 120 + 3 * lone)
    assert check_weight(hopper, weight) == 0


@pytest.mark.parametrize(("lost", "is_rebased"), [(1, True), (21, True), (22, False), (32, False)])
def test_the_limit(hopper, lost, is_rebased):
    """Row 2 has 32 eights, and loses `lost` values of 2^-10. That is sqrt(lost) * 2.158e-5 of it."""
    codes = torch.zeros(4, 64)
    codes[:, :32], codes[2, 32 : 32 + lost] = ONE + 3 * 8, ONE
    packed = hopper.prepare_weight(mxfp8(codes, [[127, 117]] * 4))
    assert is_w8a8(packed) == is_rebased
    assert reported_error(packed) == pytest.approx(lost**0.5 * 2.158e-5, rel=0.06)


@pytest.mark.parametrize("weight_only", [None, False])
@pytest.mark.parametrize("name", ["w13", "w2"])
def test_one_bad_row_gets_the_exact_kernels_and_is_named(hopper, name, weight_only):
    layer = random_layer(kind="mxfp8")
    layer = dataclasses.replace(layer, **{name: spoiled(getattr(layer, name), 2, 201)})
    experts = hopper.prepare(layer, weight_only=weight_only)
    assert_same_operand(experts, hopper.prepare(layer, weight_only=True))
    assert re.search(rf"weight-only .* re-basing .* row 201 of expert 2 of {name}, over the limit", experts.explain())
    assert reported_error(experts) == pytest.approx(worst_error(getattr(layer, name)), rel=0.06)


@pytest.mark.parametrize(("gap", "is_rebased"), [(126, True), (127, False), (254, False)])
@pytest.mark.parametrize("joined", [False, True], ids=["one", "joined"])
def test_rows_too_far_below_their_experts_largest_get_the_exact_kernels(hopper, joined, gap, is_rebased):
    codes, exponents = torch.full((2, 32), ONE), torch.tensor([[254], [254 - gap]])
    pieces = [mxfp8(codes[i : i + 1], exponents[i : i + 1]) for i in range(2)] if joined else mxfp8(codes, exponents)
    packed = hopper.prepare_weight(pieces)
    assert (is_w8a8(packed), reported_error(packed)) == (is_rebased, 0 if is_rebased else 1)


def test_a_bad_row_beside_another_format_is_refused(hopper):
    pieces = [random_weight(2, 128, 64, "fp8_block"), spoiled(random_weight(2, 40, 64, "mxfp8"), 1, 3)]
    with pytest.raises(ValueError, match=r"row 131 of expert 1 of weight.* joins fp8_block and mxfp8; fp8moe.quantize"):
        hopper.prepare_weight(pieces)


@pytest.mark.parametrize(("field", "message"), [("data", "NaN code"), ("scale", "NaN or infinite one")])
def test_nan_gets_the_validations_error(hopper, field, message):
    weight = random_weight(3, 40, 64, "mxfp8")
    packed = hopper.prepare_weight(weight)
    getattr(weight, field).view(torch.uint8)[1, 7, 1] = 0xFF
    for load in (hopper.prepare_weight, packed.update):
        with pytest.raises(ValueError, match=f"^{field} of weight: .*{message} in expert 1$"):
            load(hopper.put(weight))


def test_update_of_a_rebased_operand(hopper):
    old, new = (random_layer(kind="mxfp8") for _ in range(2))
    experts, fresh = hopper.prepare(old), hopper.prepare(new)
    experts.update(**hopper.put(new.weights()))
    assert_same_operand(experts, fresh)
    with pytest.raises(ValueError, match=r"^update: .* afresh, for weight-only .* row 9 of expert 3 of w2, over the"):
        experts.update(*hopper.put((old.w13, spoiled(old.w2, 3, 9))))
    assert_same_operand(experts, fresh)
    assert experts.explain() == fresh.explain()


def test_update_of_an_exact_operand_takes_good_weights_too(hopper):
    old, new = (random_weight(2, 40, 64, "mxfp8") for _ in range(2))
    packed = hopper.prepare_weight(spoiled(old, 0, 0))
    for weight in (new, spoiled(new, 1, 1)):
        packed.update(hopper.put(weight))
        assert_same_operand(packed, dataclasses.replace(hopper, weight_only=True).prepare_weight(weight))
        assert "weight-only wgmma kernels" in packed.explain()
    with pytest.raises(ValueError, match=r"^update: .* got .*\[2, 41, 64\]"):
        packed.update(hopper.put(random_weight(2, 41, 64, "mxfp8")))


def test_preparing_and_updating_each_sync_once_to_validate_and_once_to_measure(described_hopper, monkeypatch):
    syncs, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: syncs.append(tensor) or tolist(tensor))
    layer = random_layer(kind="mxfp8", pair=True)
    experts = described_hopper.prepare(layer)
    assert len(syncs) == 2
    experts.update(**layer.weights())
    assert len(syncs) == 4
    described_hopper.prepare(layer, weight_only=True)
    assert len(syncs) == 5


def test_values_are_widened_a_small_part_of_an_expert_at_a_time():
    layer = random_layer(2, 2048, 768, "mxfp8")
    problem = experts_problem(**layer.weights(), options=Options())
    with Temporaries() as temporaries:
        Rebasing(problem).write_codes(layer.w2, slice(0, 2), slice(0, 2048), layer.w2.data.view(torch.uint8))
    assert max(temporaries.sizes) <= 3 * 2048 * 768 / 10


def pack_by_op(pieces, **options):
    formats = ",".join(piece.format for piece in pieces)
    stored = [piece.data for piece in pieces], [piece.scale for piece in pieces], [None] * len(pieces)
    return torch.ops.fp8moe.pack_weight(*stored, formats, [128] * len(pieces), backend="sm90", **options)


@pytest.mark.parametrize("is_bad", [False, True])
def test_the_pack_op_decides_alike(hopper, is_bad):
    weight = random_weight(2, 40, 64, "mxfp8")
    weight = hopper.put(spoiled(weight, 1, 1) if is_bad else weight)
    (packed, descriptor), expected = pack_by_op([weight]), hopper.prepare_weight(weight)
    assert is_w8a8(expected) != is_bad
    assert (descriptor.tolist(), contents(packed)) == (expected.descriptor(), contents(expected.tensors()))


@pytest.mark.parametrize(("kinds", "weight_only"), [(["mxfp8"], True), (["mxfp8", "fp8_channel"], None)])
def test_the_fake_pack_op_answers_where_no_value_changes_the_layout(described_hopper, kinds, weight_only):
    pieces = [random_weight(2, 40, 64, kind) for kind in kinds]
    real, descriptor = pack_by_op(pieces, weight_only=weight_only)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake, fake_descriptor = pack_by_op(pieces, weight_only=weight_only)
    assert [(t.shape, t.dtype) for t in (*fake, fake_descriptor)] == [(t.shape, t.dtype) for t in (*real, descriptor)]


def test_the_fake_pack_op_says_what_to_do_where_values_decide(described_hopper):
    weight = random_weight(2, 40, 64, "mxfp8")
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match="or pass weight_only=True"):
        pack_by_op([weight])


@pytest.mark.sm90
@pytest.mark.parametrize(("hidden", "intermediate", "pair"), [(1024, 256, False), (1000, 200, True)])
@pytest.mark.parametrize("is_bad", [False, True])
def test_a_layer_against_the_oracle(is_bad, hidden, intermediate, pair):
    """On the small-batch kernel, with split tiles and with wide ones; or exactly."""
    layer = random_layer(4, hidden, intermediate, "mxfp8", pair=pair, biases=("w13", "w2"), device="cuda")
    layer = dataclasses.replace(layer, w2=spoiled(layer.w2, 1, 1)) if is_bad else layer
    experts, bound = SM90.prepare(layer), oracle.WEIGHT_ONLY_LAYER if is_bad else oracle.FP8_LAYER
    assert is_w8a8(experts) != is_bad and flags(experts) == Flags.NONE
    for tokens in (2, 40, 500):
        x, weights, ids = random_batch(layer, tokens, device="cuda")
        assert_close(run_fused(SM90, experts, x, weights, ids), oracle.fused_moe(x, layer, weights, ids), bound)


@pytest.mark.sm90
@pytest.mark.parametrize("gain", [2.0**-90, 1.0, 2.0**90], ids=str)
def test_a_gemm_on_quantized_rows_is_tight(gain):
    """The weights come from the quantizer, with blocks of very different sizes and a row of zeros."""
    values = torch.randn(2, 136, 1000) * 2.0 ** torch.randint(-8, 1, (2, 136, 25)).repeat_interleave(40, 2)
    values[1, 5] = 0
    weight, counts = fp8moe.quantize(values * gain, "mxfp8"), int32([3, 140])
    packed, x = SM90.prepare_weight(weight), fp8moe.quantize(random_tokens(143, 1000).float() / gain, "fp8_group")
    assert is_w8a8(packed)
    y = fp8moe.grouped_gemm(SM90.put(x), packed, SM90.put(counts))
    assert_close(y, oracle.grouped_gemm(x, weight, counts), oracle.TIGHT)
