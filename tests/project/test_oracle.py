"""The checks that other tests rely on must be able to fail."""

import dataclasses

import pytest
import torch

import oracle
from cases import REFERENCE, random_batch, random_layer, run_fused
from fp8moe import QTensor
from oracle import FP4_LAYER, FP8_LAYER, assert_close, assert_same_bits


def with_w2_scale(layer, scale):
    return dataclasses.replace(layer, w2=QTensor(layer.w2.data, scale, "fp8_block"))


def run(layer, batch):
    return run_fused(REFERENCE, REFERENCE.prepare(layer), *batch)


def drop_one_expert(layer, batch):
    x, weights, ids = batch
    return run(layer, (x, weights, ids.masked_fill(ids == 1, -1)))


def spoil_one_row(layer, batch, factor):
    y = run(layer, batch)
    y[17] *= factor
    return y


FAULTS = {
    "zeros": lambda layer, batch: torch.zeros_like(batch[0]),
    "gain": lambda layer, batch: 1.1 * run(layer, batch),
    "swapped gate and up": lambda layer, batch: run(dataclasses.replace(layer, w13=layer.w13[::-1]), batch),
    "dropped expert": drop_one_expert,
    "one halved row": lambda layer, batch: spoil_one_row(layer, batch, 0.5),
    "one NaN row": lambda layer, batch: spoil_one_row(layer, batch, torch.nan),
    "another block's scale": lambda layer, batch: run(with_w2_scale(layer, layer.w2.scale.flip(1)), batch),
    "another expert's scale": lambda layer, batch: run(with_w2_scale(layer, layer.w2.scale.roll(1, 0)), batch),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("bound", [FP8_LAYER, FP4_LAYER], ids=["fp8", "fp4"])
def test_the_loosest_bounds_reject(fault, bound):
    layer = random_layer(pair=True)
    x, weights, ids = batch = random_batch(layer, 64)
    expected = oracle.fused_moe(x, layer, weights, ids)
    assert_close(run(layer, batch), expected, bound)
    wrong = FAULTS[fault](layer, batch)
    with pytest.raises(AssertionError):
        assert_close(wrong, expected, bound)


def test_the_fp8_bound_rejects_one_row_that_is_a_quarter_too_small():
    expected = torch.ones(64, 8).double()
    with pytest.raises(AssertionError):
        assert_close(torch.cat([expected[1:], 0.75 * expected[:1]]), expected, FP8_LAYER)


def test_a_zero_row_must_be_exactly_zero():
    with pytest.raises(AssertionError):
        assert_close(torch.tensor([[1.0], [1e-30]]), torch.tensor([[1.0], [0.0]]).double(), FP8_LAYER)


def test_bits_tell_the_two_zeros_apart():
    with pytest.raises(AssertionError):
        assert_same_bits(torch.tensor([0.0]), torch.tensor([-0.0]))
