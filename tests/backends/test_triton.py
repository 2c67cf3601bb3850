"""What the shared tests leave out on the Triton back end: the formats with one-byte scales, and splits along K."""

import pytest
import torch

import fp8moe
import oracle
from calls import check_fused, check_gemm, check_masked
from cases import (
    dirty,
    int32,
    random_batch,
    random_layer,
    random_tokens,
    random_weight,
    run_fused,
    triton_for,
    with_codes,
)
from fp8moe import Activation
from oracle import TIGHT, assert_close, assert_same_bits

pytestmark = pytest.mark.triton

BLOCK_SCALED = ["mxfp8", "mxfp4", "nvfp4"]
KINDS = [*BLOCK_SCALED, "fp8_group"]
EACH_TILE = [[1, 0, 12, 5], [33, 17, 0, 40], [70, 64, 3, 65], [131, 300, 3, 129]]
BOTH = ("w13", "w2")


def exact_tokens(rows, columns):
    """Rows that MXFP8 and NVFP4 both hold exactly: e2m1 values, with a 6 and a power of two for each 16."""
    values = torch.tensor(oracle.E2M1)[torch.randint(8, (rows, columns))] * (2 * torch.randint(2, (rows, columns)) - 1)
    values[:, ::16] = 6
    sizes = 2.0 ** (torch.randint(-2, 3, (rows, columns // 16 + 1)) + torch.randint(-4, 5, (rows, 1)))
    return (values * sizes.repeat_interleave(16, 1)[:, :columns]).bfloat16()


def check_exactly(kind, weight, calls):
    target = triton_for(kind)
    packed = target.prepare_weight(weight)
    for counts in calls:
        x = exact_tokens(sum(counts), oracle.pieces(weight)[0].shape[-1])
        x = x if kind in BLOCK_SCALED else fp8moe.quantize(x, "fp8_group")
        workspace = dirty(packed.workspace_bytes(sum(counts)), torch.uint8, "cuda")
        y = fp8moe.grouped_gemm(target.put(x), packed, target.put(int32(counts)), workspace=workspace)
        assert_close(y, oracle.grouped_gemm(x, weight, int32(counts)), TIGHT, f"counts {counts}")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "k"), [(512, 384), (264, 136), (77, 130), (513, 386), (40, 2), (300, 2136)])
def test_only_the_result_is_rounded(kind, n, k):
    check_exactly(kind, random_weight(4, n, k, kind), EACH_TILE)


@pytest.mark.parametrize("kind", KINDS)
def test_joined_weights(kind):
    check_exactly(kind, [random_weight(4, rows, 200, kind) for rows in (100, 28, 131)], EACH_TILE)


@pytest.mark.racecheck
@pytest.mark.parametrize("kind", ["fp8_block", *KINDS])
def test_the_last_round_of_tiles_is_split_along_k(kind):
    programs = torch.cuda.get_device_properties(0).multi_processor_count
    used = [1, programs // 3, programs // 2, programs + 5, 2 * programs + 1]
    calls = [[1 + e % 3 if e < experts else 0 for e in range(used[-1])] for experts in used]
    check_exactly(kind, random_weight(used[-1], 24, 1416, kind), calls)


@pytest.mark.parametrize("kind", BLOCK_SCALED)
def test_every_code_is_read_exactly(kind):
    target = triton_for(kind)
    weight = with_codes(random_weight(1, 256, 32, kind), torch.arange(256)[None, :, None] + torch.arange(32))
    if kind == "nvfp4":
        weight.global_scale.fill_(0.25)
    x, counts = 6 * torch.eye(32, dtype=torch.float16), int32([32])
    y = fp8moe.grouped_gemm(x.cuda(), target.prepare_weight(weight), counts.cuda())
    assert torch.equal(y.cpu().double(), oracle.grouped_gemm(x, weight, counts))


@pytest.mark.parametrize("kind", KINDS)
def test_sixteen_bit_rows(kind):
    check_gemm(triton_for(kind), random_weight(4, 200, 330, kind), EACH_TILE)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"hidden": 512, "intermediate": 256},
        {"hidden": 330, "intermediate": 202, "pair": True, "activation": "swiglu_oai", "biases": BOTH},
        {"hidden": 2136, "intermediate": 648, "activation": Activation("silu", limit=1.5)},
        {"hidden": 256, "intermediate": 328, "activation": "relu2", "biases": BOTH},
        {"hidden": 264, "intermediate": 192, "activation": "gelu", "gains": (2.0**14, 2.0**-28)},
    ],
    ids=["plain", "ragged", "long", "relu2", "huge-hidden"],
)
def test_layers(kind, options):
    target, layer = triton_for(kind), random_layer(kind=kind, **options)
    check_fused(target, layer, EACH_TILE)
    check_fused(target, layer, EACH_TILE[:1], weight_on_input=True)
    check_masked(target, layer, EACH_TILE)


@pytest.mark.parametrize("kind", BLOCK_SCALED)
@pytest.mark.parametrize(
    ("hidden", "intermediate"),
    [
        (192, 192),
        (2048, 88),
        *(pytest.param(*sizes, marks=pytest.mark.large) for sizes in [(2880, 2880), (2688, 1856), (4096, 14336)]),
    ],
)
def test_sizes_that_break_other_kernels(hidden, intermediate, kind):
    """Each token takes every expert, since one small expert's rows scatter past NVFP4's bound."""
    target, layer = triton_for(kind), random_layer(4, hidden, intermediate, kind, device="cuda")
    experts = target.prepare(layer)
    for tokens in (3, 40, 150):
        x, weights, _ = random_batch(layer, tokens, 4)
        ids = torch.rand(tokens, 4).argsort()
        y = run_fused(target, experts, x, weights, ids)
        assert_close(y, oracle.fused_moe(x, layer, weights, ids), target.layer_bound, f"{tokens} tokens")


@pytest.mark.racecheck
@pytest.mark.parametrize(
    "kinds",
    [
        ("fp8_block", "fp8_block"),
        ("fp8_channel", "fp8_channel"),
        ("fp8_channel", "block64"),
        ("mxfp4", "mxfp4"),
        ("mxfp8", "mxfp4"),
        ("mxfp4", "fp8_block"),
        ("fp8_channel", "mxfp8"),
        ("nvfp4", "fp8_group"),
        ("mxfp8", "nvfp4"),
    ],
    ids="-".join,
)
def test_each_matrix_has_its_own_format(kinds):
    target, layer = triton_for(*kinds), random_layer(4, 328, 200, kinds[0], w2_kind=kinds[1])
    check_fused(target, layer, EACH_TILE)
    check_masked(target, layer, EACH_TILE[:2])


@pytest.mark.parametrize("kind", BLOCK_SCALED)
@pytest.mark.parametrize("format", ["fp8_group", "fp8_channel", "fp8_tensor"])
def test_quantized_tokens(kind, format):
    target, layer = triton_for(kind), random_layer(3, 328, 256, kind)
    experts = target.prepare(layer)
    x, weights, ids = random_batch(layer, 90)
    x = fp8moe.quantize(x, format)
    y = run_fused(target, experts, x, weights, ids)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), target.layer_bound)
    x, counts = fp8moe.quantize(random_tokens(3, 20, 328), format), int32([20, 0, 7])
    y = fp8moe.masked_moe(target.put(x), experts, counts.cuda())
    assert_close(y, oracle.masked_moe(x, layer, counts), target.layer_bound)


@pytest.mark.parametrize(("format", "rounding"), [("fp8_channel", None), ("fp8_tensor", None), ("fp8_group", "up")])
def test_quantized_tokens_whose_scales_share_a_mantissa_are_not_rounded_again(format, rounding):
    weight, counts = random_weight(2, 136, 328, "mxfp8"), int32([5, 70])
    x = fp8moe.quantize(random_tokens(75, 328), format, rounding=rounding)
    y = fp8moe.grouped_gemm(x.to("cuda"), triton_for("mxfp8").prepare_weight(weight), counts.cuda())
    assert_close(y, oracle.grouped_gemm(x, weight, counts), TIGHT)


@pytest.mark.parametrize("kind", BLOCK_SCALED)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("tokens", [6, 300])
def test_a_bad_token_is_not_finite_and_changes_no_other(kind, poison, tokens):
    target, layer = triton_for(kind), random_layer(4, 328, 200, kind)
    experts, (x, weights, ids) = target.prepare(layer), random_batch(layer, tokens)
    x[2] = 0
    clean = run_fused(target, experts, x, weights, ids)
    x[0, 77] = poison
    workspace = dirty(experts.workspace_bytes(*ids.shape), torch.uint8, "cuda")
    y = run_fused(target, experts, x, weights, ids, workspace=workspace)
    assert not y[0].isfinite().any() and not y[2].any()
    assert_same_bits(y[1:], clean[1:])


@pytest.mark.parametrize("kind", KINDS)
def test_batch_invariance(kind):
    target, layer = triton_for(kind), random_layer(4, 1024, 256, kind)
    experts, batch = target.prepare(layer, batch_invariant=True), random_batch(layer, 400)
    whole = run_fused(target, experts, *batch)
    for part in (slice(7, 8), slice(100, 140)):
        assert_same_bits(run_fused(target, experts, *(tensor[part] for tensor in batch)), whole[part])


@pytest.mark.graph
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_sees_new_tokens_and_updated_weights(kind):
    target, (old, new) = triton_for(kind), (random_layer(4, 328, 200, kind, biases=BOTH) for _ in range(2))
    experts, batch = target.prepare(old), target.put(random_batch(old, 9))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run_fused(target, experts, *batch)
    experts.update(**target.put(new.weights()))
    for tensor, values in zip(batch, random_batch(new, 9), strict=True):
        tensor.copy_(values)
    graph.replay()
    assert_same_bits(y, run_fused(target, target.prepare(new), *batch))


@pytest.mark.parametrize("kind", ["fp8_block", "nvfp4"])
def test_calls_of_any_size_compile_nothing(kind, monkeypatch):
    target, layer = triton_for(kind), random_layer(kind=kind)
    experts = target.prepare(layer)
    monkeypatch.setattr("triton.compile", lambda *_: pytest.fail("compiled during a call"))
    for tokens in (1, 16, 17, 100, 333, 4096):
        assert run_fused(target, experts, *random_batch(layer, tokens)).isfinite().all()
