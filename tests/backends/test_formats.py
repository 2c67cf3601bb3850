"""Every weight format with 16-bit activations, in bf16 and fp16, under each of sm80's kernels."""

import pytest
import torch

import fp8moe
import oracle
from calls import EACH_KERNEL, check_fused, check_gemm, check_masked
from cases import (
    DECODERS,
    HALF_DTYPES,
    KINDS,
    ON_SM80,
    ON_SM90_A16,
    SM80,
    Layer,
    dirty,
    int32,
    random_batch,
    random_layer,
    random_tokens,
    random_weight,
    run_fused,
)
from fp8moe import Activation
from oracle import assert_close, assert_same_bits

BOTH = ("w13", "w2")
ACTIVATIONS = {
    "silu-limit": Activation("silu", limit=1.5),
    "swiglustep-limit": Activation("swiglustep", limit=0.75),
    "situ-caps": Activation("situ", gate_softcap=1, up_softcap=1.5),
    "relu2-cap": Activation("relu2", up_softcap=1.5),
    **{kind: Activation(kind) for kind in fp8moe.spec.activation.KINDS if kind != "silu"},
}
MASKED = [[1, 0, 5, 3], [70, 17, 0, 33]]


@pytest.fixture
def target(weight_only_target):
    return weight_only_target


@pytest.mark.parametrize("pair", [False, True], ids=["stacked", "pair"])
@pytest.mark.parametrize("kind", KINDS)
def test_layer(target, kind, pair):
    layer = random_layer(4, 320, 144, kind, pair=pair)
    check_fused(target, layer, EACH_KERNEL)
    check_masked(target, layer, MASKED)


@pytest.mark.parametrize("kind", [*KINDS, "halves"])
def test_gemm(target, kind):
    check_gemm(target, random_weight(4, 290, 320, kind), EACH_KERNEL)


@pytest.mark.parametrize("kind", ["fp8_block", "block64", "block32"])
def test_one_grid_over_gate_and_up_with_edges_inside_slabs(target, kind):
    check_fused(target, random_layer(4, 320, 88, kind), EACH_KERNEL)


@pytest.mark.parametrize(
    ("kind", "w2_kind"),
    [
        ("halves", "nvfp4"),
        ("fp8_block", "mxfp4"),
        ("fp8_group", "mxfp8"),
        ("mxfp8", "fp8_channel"),
        ("nvfp4", "fp8_block"),
        ("mxfp4", "fp8_group"),
        ("block32", "fp8_block"),
    ],
)
def test_w13_and_w2_in_different_formats(target, kind, w2_kind):
    check_fused(target, random_layer(4, 200, 144, kind, w2_kind=w2_kind), EACH_KERNEL)


@pytest.mark.parametrize(
    "kinds",
    [
        ("fp8_tensor", "fp8_channel"),
        ("fp8_channel", "fp8_block"),
        ("fp8_block", "fp8_tensor"),
        ("fp8_block", "block32"),
        ("block64", "e8m0"),
        ("fp8_group", "block64"),
        ("fp8_channel", "fp8_group"),
    ],
    ids="-".join,
)
def test_gate_and_up_in_different_formats(target, kinds):
    w13 = tuple(random_weight(4, 138, 266, kind) for kind in kinds)
    check_fused(target, Layer(w13, random_weight(4, 266, 138)), EACH_KERNEL)


@pytest.mark.parametrize("kind", [*DECODERS, "fp8_tensor"])
def test_joined_weights_with_odd_row_counts(target, kind):
    check_gemm(target, [random_weight(4, rows, 138, kind) for rows in (45, 1, 131, 98)], EACH_KERNEL)


@pytest.mark.sm80
@pytest.mark.parametrize(
    "kinds",
    [("nvfp4", "mxfp4"), ("mxfp4", "mxfp8"), ("fp8_block", "mxfp8"), ("nvfp4", "fp8_tensor")],
    ids="-".join,
)
def test_one_matrix_cannot_mix_families(kinds):
    pieces = tuple(random_weight(2, 64, 128, kind) for kind in kinds)
    with pytest.raises(RuntimeError, match=f"sm80: .*weight.*{kinds[0]}.*{kinds[1]}"):
        SM80.prepare_weight(pieces)
    with pytest.raises(RuntimeError, match=f"sm80: .*w13.*{kinds[0]}.*{kinds[1]}"):
        SM80.prepare(Layer(pieces, random_weight(2, 128, 64)))


@pytest.mark.parametrize("kind", ["fp8_group", "mxfp8"])
def test_odd_sizes(target, kind):
    """Only 8-bit formats can have an odd K. test_shapes.py has the others."""
    check_fused(target, random_layer(4, 131, 77, kind, biases=BOTH), EACH_KERNEL)
    check_gemm(target, random_weight(4, 77, 131, kind), EACH_KERNEL)


@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(192, 192), (2048, 88)])
def test_sizes_that_break_other_kernels(target, hidden, intermediate, kind):
    check_fused(target, random_layer(2, hidden, intermediate, kind), [[3, 1], [40, 9], [131, 140]])


@pytest.mark.large
@pytest.mark.parametrize("gpu", [ON_SM80, ON_SM90_A16])
@pytest.mark.parametrize("kind", ["fp8_group", "mxfp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(2880, 2880), (2688, 1856), (4096, 14336)])
def test_model_sizes(hidden, intermediate, kind, gpu):
    check_fused(gpu, random_layer(4, hidden, intermediate, kind, device=gpu.device), [[0, 1, 0, 0], *EACH_KERNEL])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", DECODERS)
def test_activations_and_biases(target, kind, activation):
    layer = random_layer(4, 136, 138, kind, activation=ACTIVATIONS[activation], biases=BOTH, gains=(2.0, 1.0))
    check_fused(target, layer, EACH_KERNEL)


@pytest.mark.parametrize("kind", DECODERS)
def test_weight_on_input(target, kind):
    layer = random_layer(4, 136, 96, kind, biases=BOTH)
    check_fused(target, layer, EACH_KERNEL, weight_on_input=True, output_scale=1.5)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("gains", [(2.0**14, 2.0**-28), (2.0**-20, 2.0**40)], ids=["large", "small"])
def test_intermediate_values_outside_the_range_of_fp16(target, gains, kind):
    check_fused(target, random_layer(4, 136, 96, kind, gains=gains), EACH_KERNEL)


@pytest.mark.parametrize("kind", DECODERS)
def test_expert_outputs_outside_the_range_of_fp16(target, kind):
    layer = random_layer(4, 136, 96, kind, gains=(1.0, 2.0**20))
    check_fused(target, layer, EACH_KERNEL, output_scale=2.0**-20)


@pytest.mark.parametrize("kind", DECODERS)
def test_quantized_tokens_with_an_fp16_result(target, kind):
    layer = random_layer(3, 200, 96, kind)
    x, weights, ids = random_batch(layer, 40)
    x = fp8moe.quantize(x, "fp8_group")
    y = run_fused(target, target.prepare(layer), x, weights, ids, out=torch.zeros(x.shape, dtype=torch.float16))
    assert_close(y, oracle.fused_moe(x, layer, weights, ids), target.layer_bound)


@pytest.mark.parametrize("kind", DECODERS)
def test_out_may_be_x(target, kind):
    """Three CTAs share a row, so one may write it before another has read it."""
    layer = random_layer(4, 576, 64, kind)
    experts, packed = target.prepare(layer), target.prepare_weight(random_weight(4, 576, 576, kind))
    for counts, dtype in zip(EACH_KERNEL, [*HALF_DTYPES, torch.float16], strict=True):
        x, stacked = target.put([random_tokens(*rows, 576, dtype=dtype) for rows in ([sum(counts)], [4, max(counts)])])
        counts = target.put(int32(counts))
        expected = fp8moe.grouped_gemm(x, packed, counts)
        assert_same_bits(fp8moe.grouped_gemm(x, packed, counts, out=x), expected)
        expected = fp8moe.masked_moe(stacked, experts, counts, out=stacked.clone())
        assert_same_bits(fp8moe.masked_moe(stacked, experts, counts, out=stacked), expected)


@pytest.mark.parametrize("kind", DECODERS)
def test_dirty_buffers_and_padding(target, kind):
    """K ends inside a chunk, where a NaN that is read would survive the zero weight that it meets."""
    layer = random_layer(3, 200, 74, kind)
    experts = target.prepare(layer)
    for tokens in (5, 45, 250):
        x, weights, ids = target.put(random_batch(layer, tokens))
        clean = fp8moe.fused_moe(x, experts, weights, ids)
        padded, out = (dirty((tokens + 1, 256), x.dtype, target.device) for _ in range(2))
        expected = out.clone()
        padded[:-1, :200], expected[:-1, :200] = x, clean
        workspace = dirty((experts.workspace_bytes(tokens, 2) + 1,), torch.uint8, target.device)
        fp8moe.fused_moe(padded[:-1, :200], experts, weights, ids, out=out[:-1, :200], workspace=workspace[:-1])
        assert_same_bits(out, expected)
        assert clean.isfinite().all() and workspace[-1] == 0xFF
