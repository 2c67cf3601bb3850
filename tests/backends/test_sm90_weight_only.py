"""Forces every path through sm90's weight-only kernels, for each decoder, scale period and 16-bit type.

An item is up to 160 tokens times two panels of four slabs, with a compiled loop for 8 tokens and for each multiple of
16. K goes in chunks of 64 through a pipeline of 5 to 16 stages, and is split in calls of up to 64 tokens. With 4-bit
weights and few rows an SM holds two CTAs, whose items have up to 32 tokens.
"""

import dataclasses
import itertools
from typing import NamedTuple

import pytest
import torch

import fp8moe
import oracle
from calls import check_fused, check_gemm, check_masked
from cases import (
    DECODERS,
    HALF_DTYPES,
    SM90_A16,
    dirty,
    int32,
    random_batch,
    random_layer,
    random_tokens,
    random_weight,
)
from forcing import (
    BIASES,
    FEW_AND_MANY,
    PLAIN,
    SLAB_SCHEDULES,
    batch_with,
    check_one_call,
    check_small_batch,
    check_waves_in_one_workspace,
    forced,
    gpu_layer,
)
from fp8moe.backends.sm90.backend import Forced
from oracle import assert_close, assert_same_bits

pytestmark = pytest.mark.sm90


class Variant(NamedTuple):
    kind: str
    decoder: int
    period: int
    off_slabs: bool = False  # blocks start inside slabs, so every row needs its own scales


VARIANTS = {
    "fp8": Variant("fp8_channel", 0, 1),
    "blocks128": Variant("fp8_block", 1, 4),
    "blocks64": Variant("block64", 1, 2),
    "blocks32": Variant("block32", 1, 1),
    "rows128": Variant("fp8_group", 2, 4),
    "rows64": Variant("block64", 2, 2, off_slabs=True),
    "rows32": Variant("block32", 2, 1, off_slabs=True),
    "mxfp8": Variant("mxfp8", 3, 1),
    "nvfp4": Variant("nvfp4", 4, 1),
    "mxfp4": Variant("mxfp4", 5, 1),
    "int4": Variant("int4-row", 7, 24),  # test_int4_kernels.py has the groups
    "int4-zp": Variant("int4-row-zp", 8, 24),
}
LONG_K = 2136  # 33 chunks and a part, which no split divides evenly

# For two experts: the fullest and the emptiest tile of each loop, and then experts that are cut in two to five.
EACH_LOOP = [[8, 1], [16, 9], *([rows, rows - 15] for rows in range(32, 161, 16)), [161, 320], [321, 0], [177, 700]]
FEW_ROWS = [[0, 1, 0], [5, 0, 9], [16, 17, 1], [0, 0, 64], [30, 1, 33]]
# Experts with no tile, one and several.
COUNTS = [0, 1, 16, 17, 33, 64, 97, 128, 160, 161, 320, 321, 500]
TWO_CTAS = PLAIN._replace(ctas_per_sm=2)
FOUR_BITS = [kind for kind in DECODERS if "4" in kind]
SAME_BITS = {
    **SLAB_SCHEDULES,
    **{f"tiles of {rows}": PLAIN._replace(tile_rows=rows) for rows in (16, 32, 48, 128)},
    "prefetch": PLAIN._replace(prefetches=1),
    "no prefetch": PLAIN._replace(prefetches=0),
    "what only FP8 has": PLAIN._replace(cluster=2),
    "two CTAs": TWO_CTAS,
    "two CTAs, beside": TWO_CTAS._replace(leaving_ctas=40, discards_rows=1),
    "chosen": Forced(),
}


def layer_for(name, experts, hidden, intermediate):
    """One grid over gate and up starts the up rows' blocks inside slabs, where 16 does not divide I."""
    variant = VARIANTS[name]
    return gpu_layer(experts, hidden, intermediate, variant.kind, pair=not variant.off_slabs, biases=BIASES)


def weight_for(name, experts, rows, columns):
    variant = VARIANTS[name]
    heights = (5, rows - 5) if variant.off_slabs else (rows,)
    return [random_weight(experts, height, columns, variant.kind, device="cuda") for height in heights]


def check_same_bits(layer, batch):
    experts = SM90_A16.prepare(layer)
    x, weights, ids = batch
    expected = oracle.fused_moe(x, layer, weights, ids)
    for dtype in HALF_DTYPES:
        plain = forced(experts, PLAIN)(x.to(dtype), weights, ids)
        assert_close(plain, expected, SM90_A16.layer_bound, str(dtype))
        for name, strategy in SAME_BITS.items():
            assert_same_bits(forced(experts, strategy)(x.to(dtype), weights, ids), plain, f"{name}, {dtype}")


@pytest.mark.parametrize("name", VARIANTS)
def test_every_loop(name):
    """The first GEMM's K goes round the pipeline, and each GEMM has a whole item and a ragged one."""
    layer, weight, variant = layer_for(name, 2, 712, 200), weight_for(name, 2, 296, 712), VARIANTS[name]
    fields = [variant.decoder, variant.period]
    assert SM90_A16.prepare(layer).descriptor()[-4:-2] == SM90_A16.prepare_weight(weight).descriptor()[-2:] == fields
    check_fused(SM90_A16, layer, EACH_LOOP)
    check_gemm(SM90_A16, weight, EACH_LOOP)


@pytest.mark.parametrize("kind", DECODERS)
def test_every_loop_when_masked(kind):
    check_masked(SM90_A16, random_layer(2, 136, 72, kind, pair=True, biases=BIASES), EACH_LOOP)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(
    ("n", "k"),
    [(24, 2), (40, 64), (96, 98), (128, 160), (129, 250), (192, 320), (215, 330), (256, 448), (257, 512), (400, 1058)],
)
def test_panels_and_chunks_of_a_gemm(n, k, name):
    """The last item has 1 to 8 slabs. K is shorter than the pipeline, as long and longer, and ends at any point."""
    check_gemm(SM90_A16, weight_for(name, 3, n, k), FEW_AND_MANY)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(
    ("hidden", "intermediate", "activation"),
    [
        (62, 24, "silu"),
        (128, 64, "gelu"),
        (290, 66, "swiglu_oai"),
        (256, 128, "gelu_tanh"),
        (420, 130, "silu"),
        (90, 582, "silu"),
        (150, 100, "relu2"),
        (520, 394, "relu2"),
    ],
)
def test_panels_and_chunks_of_a_layer(hidden, intermediate, activation, kind):
    """A gated panel covers 64 of the intermediate size, and any other 128."""
    check_fused(SM90_A16, gpu_layer(3, hidden, intermediate, kind, activation=activation, biases=BIASES), FEW_AND_MANY)


@pytest.mark.parametrize("name", VARIANTS)
def test_splitting_k(name):
    check_gemm(SM90_A16, weight_for(name, 3, 150, LONG_K), FEW_ROWS)
    check_gemm(SM90_A16, weight_for(name, 3, 264, 7168), FEW_ROWS)
    check_fused(SM90_A16, layer_for(name, 3, LONG_K, 72), FEW_ROWS)
    check_fused(SM90_A16, layer_for(name, 3, 72, LONG_K), FEW_ROWS)


@pytest.mark.parametrize("name", VARIANTS)
def test_batch_invariance_across_loops(name):
    layer = layer_for(name, 2, LONG_K, 1032)
    experts = SM90_A16.prepare(layer, batch_invariant=True)
    x, weights, ids = batch_with([0, 330], layer)
    for tokens in (x.to(dtype) for dtype in HALF_DTYPES):
        whole = fp8moe.fused_moe(tokens, experts, weights, ids)
        assert whole.isfinite().all() and whole.any(1).all()
        for rows in (1, 4, *range(15, 162, 16), 161):
            y = fp8moe.fused_moe(tokens[-rows:], experts, weights[-rows:], ids[-rows:])
            assert_same_bits(y, whole[-rows:], f"{rows} rows of {tokens.dtype}")


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(
    ("hidden", "intermediate", "activation"), [(512, 384, "silu"), (1000, 200, "silu"), (256, 328, "relu2")]
)
def test_schedules_give_the_same_bits(hidden, intermediate, activation, kind):
    layer = gpu_layer(len(COUNTS), hidden, intermediate, kind, activation=activation, biases=BIASES)
    check_same_bits(layer, batch_with(COUNTS, layer))


@pytest.mark.parametrize(("kind", "w2_kind"), list(zip(DECODERS, [*DECODERS[1:], DECODERS[0]], strict=True)))
def test_gemms_with_different_decoders(kind, w2_kind):
    layer = gpu_layer(3, 1096, 328, kind, w2_kind=w2_kind, biases=BIASES)
    check_fused(SM90_A16, layer, FEW_ROWS)
    x, weights, ids = random_batch(layer, 300, 3, device="cuda")
    ids[::3, 0] = -1
    check_same_bits(layer, (x, weights, ids))


@pytest.mark.parametrize(("kind", "w2_kind"), [("fp8_block", "block32"), ("block32", "block64")])
def test_gemms_with_one_decoder_and_different_periods(kind, w2_kind):
    check_fused(SM90_A16, gpu_layer(3, 712, 328, kind, w2_kind=w2_kind), [*FEW_AND_MANY, [1, 2, 0]])


@pytest.mark.parametrize(("schedule", "kind"), list(zip(itertools.cycle(SLAB_SCHEDULES), DECODERS)))
def test_many_waves_back_to_back_in_one_workspace(schedule, kind):
    layer = gpu_layer(40, 1792, 384, kind)
    check_waves_in_one_workspace(SM90_A16.prepare(layer), layer, SLAB_SCHEDULES[schedule])


@pytest.mark.parametrize("kind", FOUR_BITS)
def test_many_waves_of_two_ctas_an_sm(kind):
    layer = gpu_layer(40, 1792, 384, kind)
    check_waves_in_one_workspace(SM90_A16.prepare(layer), layer, TWO_CTAS)


@pytest.mark.parametrize("kind", FOUR_BITS)
@pytest.mark.parametrize("ctas_per_sm", [1, 2])
def test_splitting_the_last_wave(kind, ctas_per_sm):
    """Each GEMM has 9 to 17 weight tiles an expert, so that these many experts leave a part of a wave over."""
    layer = gpu_layer(32, LONG_K, LONG_K, kind, biases=BIASES)
    for used in (5, 9, 16, 20, 31):
        counts = [34 if used < 20 else 1, *[1] * used, *[0] * (31 - used)]
        check_one_call(SM90_A16, layer, PLAIN._replace(ctas_per_sm=ctas_per_sm), counts)


@pytest.mark.parametrize("kind", ["fp8_block", "nvfp4"])
@pytest.mark.parametrize("counts", [[5, 0, 9], [500, 161, 33]], ids=["split", "whole"])
def test_a_gemm_in_dirty_scratch_writes_only_its_rows(counts, kind):
    weight, rows, counts = random_weight(3, 600, LONG_K, kind, device="cuda"), sum(counts), int32(counts).cuda()
    packed, x = SM90_A16.prepare_weight(weight), random_tokens(rows + 20, LONG_K, device="cuda")
    x[rows:] = torch.nan
    out = dirty((len(x), 600), x.dtype, "cuda")
    workspace = dirty(packed.workspace_bytes(len(x)), torch.uint8, "cuda")
    descriptor = packed.descriptor()
    torch.ops.fp8moe.grouped_gemm(x, None, packed.tensors(), descriptor, counts, out, workspace)
    assert_close(out[:rows], oracle.grouped_gemm(x[:rows], weight, counts), SM90_A16.gemm_bound)
    assert_same_bits(out[rows:], dirty((20, 600), x.dtype, "cuda"))


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(("hidden", "intermediate"), [(72, 40), (4100, 200), (328, 2440)])
def test_the_small_batch_kernel(hidden, intermediate, name):
    """With too little K to share out, and with a long K in each GEMM."""
    check_small_batch(SM90_A16, layer_for(name, 5, hidden, intermediate))


@pytest.mark.parametrize(
    ("kind", "w2_kind", "activation"), [("nvfp4", "fp8_block", "relu2"), ("fp8_tensor", "mxfp4", "swiglu_oai")]
)
def test_the_small_batch_kernel_with_different_decoders(kind, w2_kind, activation):
    check_small_batch(SM90_A16, gpu_layer(9, 1000, 200, kind, w2_kind=w2_kind, activation=activation))


@pytest.mark.parametrize("kind", ["fp8_block", "nvfp4"])
@pytest.mark.parametrize("tokens", [2, 12, 300], ids=["small-batch", "split", "whole"])
def test_an_expert_that_overflows_spoils_only_its_own_tokens(tokens, kind):
    layer = gpu_layer(3, 520, 200, kind, biases=BIASES)
    x, weights, _ = random_batch(layer, tokens, 1, device="cuda")
    ids = (torch.arange(tokens, device="cuda") % 2)[:, None]
    clean = fp8moe.fused_moe(x, SM90_A16.prepare(layer), weights, ids)
    huge = layer.w13_bias.index_fill(0, ids[1], 1e38)
    y = fp8moe.fused_moe(x, SM90_A16.prepare(dataclasses.replace(layer, w13_bias=huge)), weights, ids)
    assert not y[1::2].isfinite().any()
    assert_same_bits(y[::2], clean[::2])


@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("strategy", "kind", "w2_kind", "counts"),
    [
        (Forced(is_small_batch=1), "nvfp4", None, [2, 1, 0]),
        (Forced(is_small_batch=0), "fp8_block", None, [2, 1, 0]),
        (PLAIN, "mxfp8", None, [170, 40, 9]),
        (PLAIN, "fp8_group", "mxfp4", [70, 0, 9]),
        (SLAB_SCHEDULES["beside"], "fp8_channel", None, [140, 40, 20]),
        (SLAB_SCHEDULES["discard"], "nvfp4", None, [200, 12, 3]),
        *((TWO_CTAS, kind, None, [40, 12, 3]) for kind in FOUR_BITS),
    ],
    ids=[
        "small-batch",
        "split",
        "plain",
        "two-launches",
        "beside",
        "discard",
        *(f"two-ctas-{kind}" for kind in FOUR_BITS),
    ],
)
def test_a_short_call_on_each_path(strategy, kind, w2_kind, counts):
    check_one_call(SM90_A16, gpu_layer(len(counts), 1280, 200, kind, w2_kind=w2_kind), strategy, counts)


def test_a_strategy_of_the_wrong_length_is_refused():
    layer = gpu_layer(2, 128, 128, "nvfp4")
    with pytest.raises((ValueError, RuntimeError), match="descriptor"):
        forced(SM90_A16.prepare(layer), [1, 2])(*batch_with([1, 1], layer))
