"""INT4's groups on every path through the weight-only kernels. Other tests' ragged K gives them one scale a row."""

import dataclasses

import pytest
import torch

import fp8moe
import oracle
from calls import EACH_KERNEL, check_fused, check_gemm
from cases import (
    HALF_DTYPES,
    INT4_KINDS,
    SM80,
    SM90_A16,
    int4_group,
    random_batch,
    random_int4,
    random_layer,
    random_tokens,
    random_weight,
    run_fused,
)
from forcing import BIASES, PLAIN, check_one_call, check_small_batch, gpu_layer
from oracle import assert_close

each_kind = pytest.mark.parametrize("kind", INT4_KINDS)
each_grouped_kind = pytest.mark.parametrize("kind", [kind for kind in INT4_KINDS if "row" not in kind])
FEW_ROWS = [[0, 3, 0, 1], [7, 0, 1, 0], [1, 15, 0, 0], [33, 0, 20, 9]]


@pytest.fixture
def target(weight_only_target):
    return weight_only_target


def odd_groups(kind, least):
    """A K that is an odd number of groups, and so off every coarser grid."""
    group = int4_group(kind)
    return (least // group | 1) * group


@each_grouped_kind
def test_every_tile(target, kind):
    """The last panel of each GEMM is short."""
    layer = random_layer(4, odd_groups(kind, 840), odd_groups(kind, 150), kind, pair=True, biases=BIASES)
    check_fused(target, layer, EACH_KERNEL)


@each_grouped_kind
@pytest.mark.parametrize("rows", [24, 170, 296])
def test_splitting_k(target, kind, rows):
    """Splits and parts begin inside groups."""
    check_gemm(target, random_weight(4, rows, odd_groups(kind, 2700), kind), FEW_ROWS)


@each_grouped_kind
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_linear(target, kind, dtype):
    weight = random_weight(1, 330, odd_groups(kind, 2700), kind)
    packed, x = target.prepare_weight(weight), random_tokens(150, weight.shape[2], dtype=dtype)
    expected = oracle.linear(x, weight)
    for tokens in (1, 16, 40, 150):
        assert_close(fp8moe.linear(target.put(x[:tokens]), packed), expected[:tokens], target.gemm_bound)


@pytest.mark.sm80
@each_kind
def test_rounds_run_on_into_the_next_slabs_records(kind):
    check_fused(SM80, gpu_layer(136, odd_groups(kind, 2400), odd_groups(kind, 64), kind), [[1, 9, 3, 20] * 34])


@pytest.mark.sm90
@each_grouped_kind
@pytest.mark.parametrize("ctas_per_sm", [1, 2])
def test_two_chunks_a_stage(kind, ctas_per_sm):
    layer = gpu_layer(4, odd_groups(kind, 1700), odd_groups(kind, 300), kind)
    check_one_call(SM90_A16, layer, PLAIN._replace(ctas_per_sm=ctas_per_sm), [8, 16, 32, 70])


@pytest.mark.sm90
@each_grouped_kind
@pytest.mark.parametrize(("hidden", "intermediate"), [(64, 64), (4100, 200), (328, 2440)])
def test_the_small_batch_kernel(kind, hidden, intermediate):
    check_small_batch(
        SM90_A16, gpu_layer(5, odd_groups(kind, hidden), odd_groups(kind, intermediate), kind, biases=BIASES)
    )


@pytest.mark.parametrize(("gate", "up"), [("int4-g128", "int4-zp"), ("int4-row-zp", "int4-g64")])
def test_gate_and_up_with_different_groups(target, gate, up):
    w13 = random_weight(4, 128, 384, gate), random_weight(4, 128, 384, up)
    check_fused(target, dataclasses.replace(random_layer(4, 384, 128, up), w13=w13), EACH_KERNEL)


@each_kind
@pytest.mark.parametrize("scale_dtype", [*HALF_DTYPES, torch.float32], ids=str)
def test_rounding_the_weights_keeps_a_layer_within_its_bound(target, kind, scale_dtype):
    def weight(rows, columns):
        return random_int4(4, rows, columns, kind, scale_bits=24, scale_dtype=scale_dtype)

    layer = dataclasses.replace(random_layer(4, 1024, 512, kind), w13=weight(1024, 1024), w2=weight(1024, 512))
    batch = random_batch(layer, 64)
    y = run_fused(target, target.prepare(layer), *batch)
    assert_close(y, oracle.fused_moe(batch[0], layer, *batch[1:]), target.layer_bound)


@pytest.mark.racecheck
@pytest.mark.parametrize("kind", ["int4", "int4-g128-zp"])
def test_a_short_call_with_groups(target, kind):
    layer = random_layer(3, odd_groups(kind, 600), odd_groups(kind, 64), kind)
    check_fused(target, layer, [[2, 1, 0], [9, 0, 2], [70, 0, 9]])
