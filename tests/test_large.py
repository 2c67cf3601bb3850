"""Tensors of more than 2^31 elements, and the memory that preparing and calling take."""

import gc

import pytest
import torch

import fp8moe
import oracle
from cases import SM90, int32, random_batch, random_layer, random_tokens, random_weight
from oracle import FP8_GEMM, FP8_LAYER, assert_close, assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.large]


def ends(tensor):
    return torch.cat([tensor[:8], tensor[-8:]])


@pytest.mark.parametrize(
    ("experts", "hidden", "intermediate", "tokens", "top_k"),
    [(260, 4096, 2048, 64, 2), (4, 4096, 128, 530_000, 1), (4, 4096, 128, 70_000, 8), (4, 128, 4096, 70_000, 8)],
    ids=["weights", "x", "unsummed outputs", "intermediate"],
)
def test_fused_moe_past_2_to_the_31(experts, hidden, intermediate, tokens, top_k):
    layer = random_layer(experts, hidden, intermediate, device="cuda")
    prepared = SM90.prepare(layer, batch_invariant=True)
    x, weights, ids = random_batch(layer, tokens, top_k, device="cuda")
    ids[0], ids[-1] = 0, experts - 1
    y = ends(fp8moe.fused_moe(x, prepared, weights, ids))
    assert_close(y, oracle.fused_moe(ends(x), layer, ends(weights), ends(ids)), FP8_LAYER)
    assert_same_bits(y, fp8moe.fused_moe(ends(x), prepared, ends(weights), ends(ids)))


def test_masked_moe_past_2_to_the_31():
    layer, capacity = random_layer(2, 4096, 128, device="cuda"), 270_000
    x = random_tokens(2, capacity, 4096, device="cuda")
    y = fp8moe.masked_moe(x, SM90.prepare(layer), SM90.put(int32([capacity, capacity])))
    for expert in range(2):
        assert_close(ends(y[expert]), oracle.expert_output(layer, expert, ends(x[expert]).double()), FP8_LAYER)


def test_grouped_gemm_past_2_to_the_31():
    weight, x = random_weight(2, 4096, 4096, device="cuda"), random_tokens(530_000, 4096, device="cuda")
    y = fp8moe.grouped_gemm(x, SM90.prepare_weight(weight), SM90.put(int32([265_000, 265_000])))
    assert_close(ends(y), oracle.grouped_gemm(ends(x), weight, int32([8, 8])), FP8_GEMM)


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
def test_memory(kind):
    count, hidden, intermediate = 64, 2048, 768
    layer = random_layer(count, hidden, intermediate, kind, device="cuda")
    checkpoint = sum(weight.data.nbytes + weight.scale.nbytes for weight in (layer.w13, layer.w2))
    gc.collect()  # Anything freed while preparing would count as scratch.
    torch.cuda.reset_peak_memory_stats()
    experts = SM90.prepare(layer)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= checkpoint / count
    assert sum(tensor.nbytes for tensor in experts.tensors()) <= 1.02 * checkpoint

    batch_sizes, top_k = [0, 1, 8, 64, 65, 512, 8192, 100_000], 8
    sizes = [experts.workspace_bytes(tokens, top_k) for tokens in batch_sizes]
    assert sizes == sorted(sizes)
    for tokens, size in zip(batch_sizes, sizes, strict=True):
        assert size <= tokens * top_k * 2 * (hidden + intermediate) + 2 * tokens * hidden + 32 * 2**20
