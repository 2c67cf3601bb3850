"""Tensors of more than 2^31 elements, and the memory that preparing and calling take."""

import gc

import pytest
import torch

import fp8moe
import oracle
from cases import (
    KINDS,
    ON_SM80,
    ON_SM90,
    ON_SM90_A16,
    ON_SM90_W4A8,
    ON_TRITON,
    SM80,
    SM90,
    SM90_A16,
    TRITON,
    TRITON_FP4,
    Target,
    int32,
    random_batch,
    random_layer,
    random_tokens,
    random_weight,
)
from oracle import assert_close, assert_same_bits

pytestmark = [pytest.mark.large, pytest.mark.any_kind]

WEIGHT_ONLY = {"sm80": SM80, "sm90a16": SM90_A16}
REFERENCE_ON_GPU = Target("reference", "cuda")  # the CPU would take minutes, and does not report its peak memory


def on(name, target, *values):
    mark = "gpu" if target.backend == "reference" else target.backend
    return pytest.param(target, *values, marks=getattr(pytest.mark, mark), id=name)


@pytest.fixture(params=[on("reference", REFERENCE_ON_GPU), ON_SM80, ON_SM90, ON_SM90_A16, ON_SM90_W4A8, ON_TRITON])
def gpu_target(request, monkeypatch):
    return request.param.with_its_kind(monkeypatch)


def ends(tensor):
    return torch.cat([tensor[:8], tensor[-8:]])


@pytest.mark.parametrize(
    ("experts", "hidden", "intermediate", "tokens", "top_k"),
    [(260, 4096, 2048, 64, 2), (4, 4096, 128, 530_000, 1), (4, 4096, 128, 70_000, 8), (4, 128, 4096, 70_000, 8)],
    ids=["weights", "x", "expert outputs", "intermediate"],
)
def test_fused_moe_past_2_to_the_31(gpu_target, experts, hidden, intermediate, tokens, top_k):
    layer = random_layer(experts, hidden, intermediate, device="cuda")
    is_invariant = gpu_target.backend != "reference"  # which would take its rows one at a time
    prepared = gpu_target.prepare(layer, batch_invariant=is_invariant)
    x, weights, ids = random_batch(layer, tokens, top_k, device="cuda")
    ids[0], ids[-1] = 0, experts - 1
    y = ends(fp8moe.fused_moe(x, prepared, weights, ids))
    assert_close(y, oracle.fused_moe(ends(x), layer, ends(weights), ends(ids)), gpu_target.layer_bound)
    alone = fp8moe.fused_moe(ends(x), prepared, ends(weights), ends(ids))
    if is_invariant:
        assert_same_bits(y, alone)
    else:
        assert_close(y, alone.double(), oracle.FP8_GEMM)


def test_masked_moe_past_2_to_the_31(gpu_target):
    layer, capacity = random_layer(2, 4096, 128, device="cuda"), 270_000
    x = random_tokens(2, capacity, 4096, device="cuda")
    y = fp8moe.masked_moe(x, gpu_target.prepare(layer), gpu_target.put(int32([capacity, capacity])))
    for expert in range(2):
        assert_close(
            ends(y[expert]), oracle.expert_output(layer, expert, ends(x[expert]).double()), gpu_target.layer_bound
        )


def test_grouped_gemm_past_2_to_the_31(gpu_target):
    weight, x = random_weight(2, 4096, 4096, device="cuda"), random_tokens(530_000, 4096, device="cuda")
    y = fp8moe.grouped_gemm(x, gpu_target.prepare_weight(weight), gpu_target.put(int32([265_000, 265_000])))
    assert_close(ends(y), oracle.grouped_gemm(ends(x), weight, int32([8, 8])), gpu_target.gemm_bound)


@pytest.mark.parametrize(("rows", "depth", "tokens"), [(4096, 4096, 265_000), (256, 17_408, 63_000)])
def test_linear_past_2_to_the_31(gpu_target, rows, depth, tokens):
    """The narrow weight has few enough tiles for sm80's dense kernel."""
    weight, x = random_weight(1, rows, depth, device="cuda"), random_tokens(2, tokens, depth, device="cuda")
    bias = torch.randn(rows, device="cuda")
    y = fp8moe.linear(x, gpu_target.prepare_weight(weight), bias)
    assert_close(ends(y.flatten(0, 1)), oracle.linear(ends(x.flatten(0, 1)), weight, bias), gpu_target.gemm_bound)


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        *(
            on(f"{name}-{kind}", target, kind)
            for name, target in WEIGHT_ONLY.items()
            for kind in ("nvfp4", "mxfp4", "int4-zp")
        ),
        on("sm90-mxfp4", SM90, "mxfp4"),
        on("triton-nvfp4", TRITON_FP4, "nvfp4"),
        on("triton-mxfp4", TRITON, "mxfp4"),
        on("reference-nvfp4", REFERENCE_ON_GPU, "nvfp4"),
    ],
)
def test_four_bit_weights_past_2_to_the_31_bytes(target, kind):
    weight, x = random_weight(66, 8192, 8192, kind, device="cuda"), random_tokens(16, 8192, device="cuda")
    counts = int32([8, *[0] * 64, 8])
    y = fp8moe.grouped_gemm(x, target.prepare_weight(weight), target.put(counts))
    assert_close(y, oracle.grouped_gemm(x, weight, counts), target.gemm_bound)


def stored_bytes(weight):
    return sum(tensor.nbytes for tensor in weight.tensors())


@pytest.mark.parametrize(
    ("target", "kind", "growth"),
    [
        # fp8_group is meant for activations. As a weight, it packs with a float for each 32 values of a row.
        *(
            on(f"{name}-{kind}", target, kind, 1.1 if kind == "fp8_group" else 1.05)
            for name, target in WEIGHT_ONLY.items()
            for kind in KINDS
        ),
        *(on(f"sm90-{kind}", SM90, kind, 1.02) for kind in ("fp8_block", "fp8_channel", "mxfp8", "mxfp4")),
        *(on(f"triton-{kind}", TRITON, kind, 1.02) for kind in ("fp8_block", "fp8_channel", "mxfp8", "mxfp4")),
        on("triton-nvfp4", TRITON_FP4, "nvfp4", 1.02),
        *(on(f"reference-{kind}", REFERENCE_ON_GPU, kind, 1.0) for kind in ("fp8_block", "mxfp8", "nvfp4")),
    ],
)
def test_memory(target, kind, growth):
    count, hidden, intermediate = 64, 2048, 768
    layer = random_layer(count, hidden, intermediate, kind, device="cuda")
    checkpoint = stored_bytes(layer.w13) + stored_bytes(layer.w2)
    one_expert = max(checkpoint / count, 3 * hidden * intermediate)  # a byte a value, even for 4-bit weights
    gc.collect()  # Anything freed while preparing would count as scratch.
    torch.cuda.reset_peak_memory_stats()
    experts = target.prepare(layer)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= one_expert
    assert sum(tensor.nbytes for tensor in experts.tensors()) <= growth * checkpoint

    batch_sizes, top_k = [0, 1, 8, 64, 65, 512, 8192, 100_000], 8
    sizes = [experts.workspace_bytes(tokens, top_k) for tokens in batch_sizes]
    assert sizes == sorted(sizes)
    for tokens, size in zip(batch_sizes, sizes, strict=True):
        assert size <= tokens * top_k * 2 * (hidden + intermediate) + 2 * tokens * hidden + 32 * 2**20
