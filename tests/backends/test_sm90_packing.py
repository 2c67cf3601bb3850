"""The Python half of sm90's FP8 packing, on the CPU. The tables are read back the way a kernel reads them."""

import math

import pytest
import torch

import oracle
from cases import E4M3, dirty, random_layer, random_weight
from fp8moe import Activation
from fp8moe.backends.sm90.backend import Sm90
from fp8moe.spec.descriptor import Descriptor, Flags, KernelFamily
from fp8moe.spec.problem import Options, experts_problem, weight_problem


def round_up(value, multiple):
    return math.ceil(value / multiple) * multiple


def pack_row_major(source, packed):
    """Stands in for the CUDA kernel, with its contract but a plain byte order."""
    experts, rows, columns = source.shape
    assert source.dtype == packed.dtype == torch.uint8 and packed.stride(1) == 1
    assert packed.shape == (experts, round_up(rows, 8) * round_up(columns, 64))
    packed.copy_(torch.nn.functional.pad(source, (0, -columns % 64, 0, -rows % 8)).flatten(1))


@pytest.fixture(scope="module", autouse=True)
def cpu_pack_kernel():
    with torch.library._scoped_library("fp8moe", "IMPL") as library:
        library.impl("_w8a8_pack", pack_row_major, "CPU")
        yield


def check_matrix(tensors, weight, bias, parts, fine):
    data, block_scale, scale_row, row_scale, packed_bias = tensors
    expected = torch.cat([oracle.values(piece) for piece in oracle.pieces(weight)], 1)
    experts, rows, columns = expected.shape
    n, k_blocks = rows // parts, math.ceil(columns / 128)
    tiles = math.ceil(n / 128) if parts == 2 else math.ceil(n / 256)
    row, column = torch.arange(rows), torch.arange(columns)
    place = row % n // 128 * 256 + row // n * 128 + row % n % 128 if parts == 2 else row
    padding = torch.ones(tiles * 256, dtype=torch.bool).index_fill(0, place, False)
    for table, present in ((scale_row, fine), (row_scale, row_scale.numel()), (packed_bias, bias is not None)):
        assert table.shape == (experts, tiles * 256 if present else 0)
        assert not present or not table[:, padding].any()

    if fine:
        assert block_scale.shape[::2] == (experts, 4 * k_blocks)
        assert not block_scale[..., math.ceil(columns / 32) :].any()
        scale = block_scale[torch.arange(experts)[:, None], scale_row[:, place].long()][..., column // 32]
    else:
        assert block_scale.shape == (experts, tiles, k_blocks, 4)
        assert block_scale.isfinite().all() and not block_scale[..., 2:].any()
        scale = block_scale[:, place[:, None] // 256, column // 128, place[:, None] // 128 % 2]
    if row_scale.numel():
        scale = scale * row_scale[:, place, None]
    codes = data.view(experts, parts, round_up(n, 8), -1)[:, :, :n, :columns].flatten(1, 2)
    assert torch.equal(codes.view(E4M3).float().double() * scale, expected)
    assert bias is None or torch.equal(packed_bias[:, place], bias.float())


def pack(problem):
    packing = Sm90().plan(problem)
    layout = packing.layout
    packed = [dirty(shape, dtype, "cpu") if all(shape) else torch.empty(shape) for shape, dtype in layout.tensors]
    packing.write(packed)
    return packed, Flags.FINE_SCALES in layout.descriptor.flags


@pytest.mark.parametrize(
    ("intermediate", "options", "fine"),
    [
        (256, {}, False),
        (64, {}, False),  # gate and up share their one block
        (192, {}, True),
        (77, {"kind": "e8m0"}, True),
        (192, {"pair": True}, False),
        (328, {"activation": "relu2"}, False),
        (328, {"activation": "relu2", "kind": "block32"}, True),
        (256, {"kind": "block64"}, True),
        (77, {"kind": "block32", "pair": True}, True),
        (200, {"kind": "fp8_channel"}, False),
        (200, {"kind": "fp8_tensor"}, False),
        (200, {"kind": "halves", "w2_kind": "fp8_tensor"}, False),
        (200, {"kind": "halves", "w2_kind": "block64"}, True),
        (200, {"kind": "block32", "w2_kind": "fp8_channel"}, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("hidden", [256, 301])
@pytest.mark.parametrize("biases", [(), ("w13", "w2")], ids=["plain", "bias"])
def test_experts(hidden, intermediate, options, biases, fine):
    layer = random_layer(3, hidden, intermediate, biases=biases, **options)
    packed, is_fine = pack(experts_problem(**layer.weights(), options=Options(layer.activation)))
    assert (len(packed), is_fine) == (10, fine)
    assert bool(packed[3].numel()) == (options.get("kind") == "fp8_channel")
    check_matrix(packed[:5], layer.w13, layer.w13_bias, 2 if layer.activation.gated else 1, fine)
    check_matrix(packed[5:], layer.w2, layer.w2_bias, 1, fine)


@pytest.mark.parametrize(
    ("pieces", "fine", "row_scales"),
    [
        ([(256, "fp8_block"), (128, "e8m0"), (72, "fp8_block")], False, False),
        ([(192, "fp8_block"), (100, "fp8_block")], True, False),
        ([(128, "fp8_tensor"), (300, "fp8_tensor")], False, False),
        ([(100, "fp8_tensor"), (28, "fp8_tensor"), (131, "fp8_tensor")], False, True),
        ([(200, "halves")], False, True),
        ([(128, "fp8_channel"), (128, "fp8_block"), (50, "fp8_tensor")], False, True),
        ([(45, "fp8_channel"), (83, "fp8_block"), (50, "fp8_tensor")], True, True),
    ],
    ids=str,
)
def test_joined_weights(pieces, fine, row_scales):
    weights = [random_weight(2, rows, 200, kind) for rows, kind in pieces]
    packed, is_fine = pack(weight_problem(weights, Options()))
    assert (is_fine, bool(packed[3].numel())) == (fine, row_scales)
    check_matrix(packed, weights, None, 1, fine)


def test_the_descriptor_of_each_family():
    layer, activation = random_layer(3, 256, 192), Activation("swiglu_oai", alpha=2)
    options = Options(activation, batch_invariant=True)
    flags = Flags.BATCH_INVARIANT | Flags.ROUNDS_ACTIVATIONS | Flags.FINE_SCALES
    descriptor = Sm90().layout(experts_problem(**layer.weights(), options=options)).descriptor
    assert descriptor == Descriptor(KernelFamily.SM90_W8A8, 3, 256, 256, 192, activation, flags)
    descriptor = Sm90().layout(weight_problem(layer.w2, Options())).descriptor
    assert descriptor == Descriptor(
        KernelFamily.SM90_W8A8, 3, 256, 192, 0, Activation("silu"), Flags.ROUNDS_ACTIVATIONS
    )
    layer = random_layer(3, 256, 192, "fp8_group", w2_kind="nvfp4")
    descriptor = Sm90().layout(experts_problem(**layer.weights(), options=options)).descriptor
    family, decoders_and_periods = KernelFamily.SM90_WEIGHT_ONLY, (2, 4, 4, 1)
    assert descriptor == Descriptor(family, 3, 256, 256, 192, activation, Flags.BATCH_INVARIANT, decoders_and_periods)
    assert Descriptor.decode(descriptor.encode()) == descriptor
