"""Short calls of the layers' kernels that no back end's own short tests launch. scripts/sanitize names any left."""

import pytest
import torch

import fp8moe
import oracle
from calls import check_fused, check_masked
from cases import DECODERS, SM90, SM90_A16, random_batch, random_layer, random_tokens, random_weight, run_fused
from oracle import assert_close

pytestmark = pytest.mark.racecheck


@pytest.mark.any_kind
@pytest.mark.parametrize(
    ("tokens", "top_k", "id_dtype"),
    [(6, 2, torch.int32), (12, 4, torch.int32), (12, 5, torch.int64), (700, 3, torch.int32)],
    ids=["one warp", "int32", "int64", "many CTAs"],
)
def test_each_planner_and_combine(target, tokens, top_k, id_dtype):
    layer = random_layer(3)
    experts = target.prepare(layer, batch_invariant=True)  # which rules out the small-batch kernel
    x, weights, ids = random_batch(layer, tokens, top_k)
    ids[8:-8] = -1  # which keeps the GEMMs short
    for rows in (x, fp8moe.quantize(x, "fp8_group")):
        y = run_fused(target, experts, rows, weights, ids.to(id_dtype))
        assert_close(y, oracle.fused_moe(rows, layer, weights, ids), target.layer_bound)


@pytest.mark.any_kind
def test_a_small_batch_with_several_groups_for_each_expert(target):
    layer = random_layer(3, 2048)
    batch = random_batch(layer, 11, 3)
    assert_close(
        run_fused(target, target.prepare(layer), *batch),
        oracle.fused_moe(batch[0], layer, *batch[1:]),
        target.layer_bound,
    )


@pytest.mark.any_kind
def test_the_planner_for_counts(target):
    check_masked(target, random_layer(3), [[9, 0, 2]])


@pytest.mark.sm90
def test_the_fp8_layer_kernel_for_fine_scales():
    check_fused(SM90, random_layer(3, 384, 192, "block64"), [[70, 20, 3]])


@pytest.mark.sm90
@pytest.mark.parametrize("kind", DECODERS)
def test_each_weight_only_small_batch_and_layer_kernel(kind):
    """Gate and up have their own scales, or a block grid's edges could fall inside slabs and change the decoder."""
    check_fused(SM90_A16, random_layer(3, 328, 136, kind, pair=True), [[2, 1, 0], [70, 0, 9]])


@pytest.mark.sm90
def test_the_weight_only_kernels_for_indexed_codes():
    check_fused(SM90, random_layer(3, 328, 136, "mxfp4"), [[2, 1, 0]])
    weight, x = random_weight(1, 136, 328, "mxfp4"), random_tokens(40, 328)
    assert_close(fp8moe.linear(x.cuda(), SM90.prepare_weight(weight)), oracle.linear(x, weight), oracle.TIGHT)
