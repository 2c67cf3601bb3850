"""`shard_experts` and `shard_biases`, and the slicing under them."""

import dataclasses
import math
import random

import pytest
import torch

import cases
import fp8moe
import oracle
from cases import Layer, random_layer
from fp8moe import QTensor
from fp8moe.formats import slicing

BLOCK_WIDTHS = {**oracle.GROUP_WIDTHS, "fp8_block": 128, "e8m0": 128, "block64": 64, "block32": 32}
BLOCK_WIDTHS |= {kind: cases.int4_group(kind) for kind in cases.INT4_KINDS}


def shards(layer, world_size):
    found = []
    for rank in range(world_size):
        place = (layer.w13, layer.w2, rank, world_size)
        biases = fp8moe.shard_biases(*place, w13_bias=layer.w13_bias, w2_bias=layer.w2_bias)
        found.append(Layer(*fp8moe.shard_experts(*place), layer.activation, *biases))
    return found


def projections(layer):
    """Gate, up and down, each with I as its last axis."""
    w13 = torch.cat([oracle.values(piece) for piece in oracle.pieces(layer.w13)], 1)
    return [*w13.mT.chunk(2 if layer.activation.gated else 1, -1), oracle.values(layer.w2)]


def assert_tiled(ranks, layer):
    """In rank order, the slices are the layer's values exactly."""
    assert all(rank.w2.shape[-1] for rank in ranks)
    for whole, *slices in zip(projections(layer), *map(projections, ranks), strict=True):
        assert torch.equal(torch.cat(slices, -1), whole)


def assert_sums_to_the_whole(target, layer, world_size):
    batch = cases.random_batch(layer, 9)
    total = sum(cases.run_fused(target, target.prepare(rank), *batch).double() for rank in shards(layer, world_size))
    oracle.assert_close(total, oracle.fused_moe(batch[0], layer, *batch[1:]), target.layer_bound)


@pytest.mark.parametrize(("intermediate", "world_size"), [(1536, 8), (1408, 2), (1408, 4), (1408, 8), (384, 2)])
@pytest.mark.parametrize("kind", cases.KINDS)
def test_no_value_changes_and_no_rank_exceeds_its_share(kind, intermediate, world_size):
    layer = random_layer(2, 64, intermediate, kind)
    ranks, width = shards(layer, world_size), BLOCK_WIDTHS.get(kind, 1)
    assert_tiled(ranks, layer)
    for rank in ranks:
        assert rank.w2.shape[-1] <= width * math.ceil(intermediate / width / world_size)
        assert isinstance(rank.w13, QTensor)
        assert {(weight.format, weight.block) for weight in (rank.w13, rank.w2)} == {(layer.w2.format, layer.w2.block)}


@pytest.mark.parametrize("world_size", [1, 2, 5, 16])
@pytest.mark.parametrize("intermediate", [192, 160, 200, 48])
@pytest.mark.parametrize("pair", [False, True], ids=["one_grid", "pair"])
def test_blocks_with_i_off_the_grid(pair, intermediate, world_size):
    layer = random_layer(2, 160, intermediate, pair=pair)
    ranks = shards(layer, world_size)
    assert_tiled(ranks, layer)
    assert not pair or all(isinstance(rank.w13, tuple) for rank in ranks)


@pytest.mark.parametrize("kind", cases.KINDS)
def test_more_ranks_than_blocks(kind, any_device):
    layer = random_layer(2, 64, 64, kind, device=any_device)
    assert_tiled(shards(layer, 7), layer)


@pytest.mark.parametrize("kind", cases.KINDS)
def test_with_no_gate(kind, any_device):
    layer = random_layer(2, 64, 320, kind, activation="relu2", device=any_device)
    assert_tiled(shards(layer, 3), layer)


def test_a_scale_for_gate_and_one_for_up():
    layer = random_layer(3, 64, 100, "halves", w2_kind="fp8_tensor")
    ranks = shards(layer, 3)
    assert_tiled(ranks, layer)
    assert all(torch.equal(rank.w13.scale, layer.w13.scale) for rank in ranks)


@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4", "mxfp4"])
def test_swizzled_scales(kind):
    layer = random_layer(2, 160, 224, kind)
    w13, w2 = (dataclasses.replace(each, scale=fp8moe.swizzle_scales(each.scale)) for each in (layer.w13, layer.w2))
    assert_tiled(shards(Layer(w13, w2), 3), layer)


def test_random_layers():
    draw = random.Random(0)
    for _ in range(150):
        kind, w2_kind, pair = draw.choice(cases.KINDS), draw.choice(cases.KINDS), draw.random() < 0.5
        # One grid of small blocks over gate and up must meet their border: see the next test.
        step = 32 if kind in ("block64", "block32") and not pair else 2
        step = max(step, cases.int4_group(w2_kind))
        intermediate = step * draw.randint(1, 640 // step)
        activation = "silu" if pair else draw.choice(["silu", "relu2"])
        layer = random_layer(
            2, draw.choice([32, 130]), intermediate, kind, w2_kind=w2_kind, pair=pair, activation=activation
        )
        assert_tiled(shards(layer, draw.randint(1, min(12, intermediate // 2))), layer)


def test_small_blocks_that_no_format_can_hold_are_refused():
    layer = random_layer(2, 64, 100, "block32")
    with pytest.raises(ValueError, match="give gate and up a grid each"):
        fp8moe.shard_experts(layer.w13, layer.w2, 0, 2)


@pytest.mark.parametrize(
    ("intermediate", "world_size", "pair"),
    [
        *((1408, world_size, False) for world_size in (2, 4, 8)),
        (1536, 8, False),
        (384, 2, False),
        (192, 2, False),
        (200, 2, False),
        (200, 2, True),
        (128, 4, False),
    ],
)
def test_fp8_outputs_sum_to_the_whole(target, intermediate, world_size, pair):
    assert_sums_to_the_whole(target, random_layer(2, 128, intermediate, pair=pair, biases=("w13", "w2")), world_size)


@pytest.mark.parametrize(("intermediate", "world_size"), [(1408, 8), (32, 4)])
@pytest.mark.parametrize(
    ("kind", "w2_kind"),
    [
        *((kind, kind) for kind in ("mxfp8", "nvfp4", "mxfp4", "int4", "int4-g128-zp")),
        ("nvfp4", "fp8_block"),
        ("halves", "fp8_channel"),
    ],
)
def test_outputs_of_other_formats_sum_to_the_whole(weight_only_target, kind, w2_kind, intermediate, world_size):
    assert_sums_to_the_whole(weight_only_target, random_layer(2, 128, intermediate, kind, w2_kind=w2_kind), world_size)


@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_biases_follow_their_rows_and_w2s_is_counted_once(activation):
    layer = random_layer(2, 64, 384, activation=activation, biases=("w13", "w2"))
    ranks, parts = shards(layer, 2), 2 if layer.activation.gated else 1
    joined = torch.cat([rank.w13_bias.unflatten(1, (parts, rank.w2.shape[-1])) for rank in ranks], -1)
    assert torch.equal(joined.flatten(1), layer.w13_bias)
    assert [rank.w2_bias is layer.w2_bias for rank in ranks] == [True, False]
    assert ranks[1].w2_bias is None


@pytest.mark.parametrize(
    ("rank", "world_size", "error", "message"),
    [
        (2, 2, ValueError, "rank"),
        (-1, 2, ValueError, "rank"),
        (0, 0, ValueError, "size"),
        (0, 2.0, TypeError, "size"),
        (0, 17, ValueError, "at most 16 for I = 32"),
    ],
)
def test_wrong_ranks(rank, world_size, error, message):
    layer = random_layer(2, 32, 32, "nvfp4")
    with pytest.raises(error, match=message):
        fp8moe.shard_experts(layer.w13, layer.w2, rank, world_size)


def test_weights_that_make_no_layer():
    layer = random_layer(2, 64, 128)
    with pytest.raises(ValueError, match="w13: expected shape"):
        fp8moe.shard_experts(layer.w13, cases.random_weight(2, 64, 96), 0, 2)
    with pytest.raises(TypeError, match="w2: expected a QTensor"):
        fp8moe.shard_experts(layer.w13, layer.w2.dequantize(), 0, 2)


@pytest.mark.parametrize("other", ["e8m0", "block64", "fp8_channel"])
def test_stacking_never_casts_or_broadcasts_scales(other):
    matrices = [cases.random_weight(1, 128, 128, kind).map(lambda part: part[0]) for kind in (other, "fp8_block")]
    with pytest.raises(ValueError, match=r"matrices\[1\]: expected .* like the first"):
        slicing.stack(matrices, 2, torch.device("cpu"))
