"""Forces every tile of sm80's kernels, for each decoder and both 16-bit types.

The host picks a kernel by the mean rows of an expert, and each item then takes the smallest tile that holds its rows,
in steps of 8. The means here lie well inside each range, so that tuning does not move a case to another kernel.
"""

import pytest
import torch

import fp8moe
from calls import EACH_KERNEL, check_fused, check_gemm, check_masked
from cases import DECODERS, HALF_DTYPES, SM80, int32, random_batch, random_layer, random_tokens, random_weight
from oracle import assert_same_bits

# Each side of every multiple of 8.
EDGES = [1, *(rows + extra for rows in range(8, 137, 8) for extra in (0, 1))]
# Each pair holds about 145 rows, so empty experts beside it set the mean.
PAIRS = list(zip(EDGES[:18], EDGES[:-19:-1], strict=True))
KERNELS = {
    "narrow32": [[0, few, *[0] * 29, many] for few, many in PAIRS],
    "narrow64": [[many, 0, 0, few, 0] for few, many in PAIRS],
    "wide": [[*EDGES[:20], 36 * 140 - sum(EDGES), *EDGES[20:]]],
}
# Each side of the row counts at which warps split K 8, 4 and 2 ways, with the rows on one expert and on several.
FEW_ROWS = [
    *([0, 0, rows, 0] for rows in (1, 4, 5, 8, 9, 16, 17, 32, 33)),
    *([rows - 3, 1, 0, 2] for rows in (4, 8, 16, 32)),
    *([rows, 1, rows - 1, rows] for rows in (4, 8, 16, 32)),
]
# The same under 64-row tiles. Slots for a fifth expert, which the layer lacks, raise the mean and add no rows.
FEW_ROWS_OF_MANY_SLOTS = [[rows, 1, 0, rows - 1, 120 - 2 * rows] for rows in (8, 9, 16, 17, 32, 33)]
LONG_K = 2136  # 33 chunks and a part, which no split divides evenly


@pytest.fixture
def target(weight_only_target):
    return weight_only_target


@pytest.fixture(params=[None, 99], ids=["all", "99KB"])
def shared_kb(request, limit_shared_memory):
    """With all of this GPU's shared memory, and with the least that the back end runs in."""
    if request.param:
        limit_shared_memory(request.param)


def layer_for(decoder, experts, hidden, intermediate, **options):
    """Gate and up have their own scales, or a block grid's edges could fall inside slabs and change the decoder."""
    return random_layer(experts, hidden, intermediate, decoder, pair=True, **options)


@pytest.mark.sm80
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("decoder", DECODERS)
def test_every_token_tile(shared_kb, decoder, kernel):
    calls = KERNELS[kernel]
    check_fused(SM80, layer_for(decoder, len(calls[0]), 136, 40, biases=("w13", "w2")), calls)
    check_gemm(SM80, random_weight(len(calls[0]), 72, 136, decoder), calls)


@pytest.mark.sm80
@pytest.mark.parametrize("decoder", DECODERS)
def test_every_token_tile_when_masked(shared_kb, decoder):
    calls = [EDGES[first : first + 3] for first in range(0, len(EDGES) - 2, 2)]
    check_masked(SM80, layer_for(decoder, 3, 136, 40), calls)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(("n", "k"), [(257, 64), (320, 2), (339, 128), (384, 178), (391, 250), (448, 392), (479, 650)])
def test_slabs_and_chunks_of_a_gemm(target, n, k, decoder):
    """A CTA takes 8 slabs of 32 rows, and 1 to 7 are left over. K is shorter and longer than the pipeline."""
    check_gemm(target, random_weight(4, n, k, decoder), EACH_KERNEL)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(
    ("hidden", "intermediate"),
    [(128, 130), (62, 160), (90, 40), (30, 64), (150, 202), (192, 88), (730, 106), (72, 582)],
)
def test_slabs_and_chunks_of_a_layer(target, hidden, intermediate, decoder):
    """The same for both GEMMs. A gated slab covers 16 of the intermediate size."""
    check_fused(target, layer_for(decoder, 4, hidden, intermediate), EACH_KERNEL)


@pytest.mark.parametrize("decoder", [*DECODERS, "block64", "block32"])
@pytest.mark.parametrize("k", [2048, LONG_K])
def test_splitting_k_in_a_gemm(target, k, decoder):
    check_gemm(target, random_weight(4, 150, k, decoder), FEW_ROWS)


@pytest.mark.sm80
@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(("hidden", "intermediate"), [(LONG_K, 40), (72, LONG_K)])
def test_splitting_k_in_a_layer(hidden, intermediate, decoder):
    layer = layer_for(decoder, 4, hidden, intermediate, biases=("w13", "w2"))
    check_fused(SM80, layer, FEW_ROWS + FEW_ROWS_OF_MANY_SLOTS)
    check_masked(SM80, layer, FEW_ROWS[-4:])


@pytest.mark.sm80
@pytest.mark.large
@pytest.mark.parametrize("decoder", DECODERS)
def test_many_items_for_each_cta(decoder):
    """The pipeline runs on from one item into the next, whose tile differs."""
    layer = layer_for(decoder, 112, 2600, 1400, device=SM80.device)
    check_fused(SM80, layer, [torch.randint(2 * mean + 1, (112,)).tolist() for mean in (1, 5, 30, 200)])


@pytest.mark.sm80
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("decoder", DECODERS)
def test_batch_invariance_across_tiles_and_kernels(decoder, dtype, limit_shared_memory):
    layer = layer_for(decoder, 8, 1096, 1032, biases=("w13", "w2"), device=SM80.device)
    x, weights, _ = random_batch(layer, 8 * 140, 1, dtype=dtype, device=SM80.device)
    ids = torch.full(weights.shape, 5, device=SM80.device)
    experts = SM80.prepare(layer, batch_invariant=True)
    whole = fp8moe.fused_moe(x, experts, weights, ids)
    assert whole.isfinite().all() and whole.any(1).all()

    limit_shared_memory(99)
    for name, prepared in {"all": experts, "99 KB": SM80.prepare(layer, batch_invariant=True)}.items():
        # The host counts slots that name no expert too, so they choose the kernel while `rows` chooses the tile.
        for tokens in (1, 4, 8, 16, 32, 8 * 30, 8 * 140):
            for rows in (rows for rows in EDGES if rows <= tokens):
                some = ids[:tokens].clone()
                some[:-rows] = -1
                y = fp8moe.fused_moe(x[:tokens], prepared, weights[:tokens], some)
                assert_same_bits(y[-rows:], whole[tokens - rows : tokens], f"{name}: {rows} of {tokens} tokens")


@pytest.mark.parametrize("decoder", DECODERS)
def test_batch_invariance_when_masked(target, decoder):
    experts = target.prepare(layer_for(decoder, 2, LONG_K, 40), batch_invariant=True)
    x = target.put(random_tokens(2, 70, LONG_K))
    whole = fp8moe.masked_moe(x, experts, target.put(int32([70, 70])))
    for rows in (1, 8, 16, 32):
        y = fp8moe.masked_moe(x[:, :rows], experts, target.put(int32([rows, rows])))
        assert_same_bits(y, whole[:, :rows], f"{rows} rows")


@pytest.mark.sm80
@pytest.mark.racecheck
@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(
    ("hidden", "counts"),
    [
        pytest.param(584, [0, 33, 0, 0, 2, 0, 0, 0], id="narrow32"),
        pytest.param(584, [70, 0, 9], id="narrow64"),
        pytest.param(584, [250, 20], id="wide"),
        pytest.param(LONG_K, [0, 3, 0, 1], id="split8"),
        pytest.param(LONG_K, [0, 7, 0, 1], id="split4"),
        pytest.param(LONG_K, [0, 15, 0, 1], id="split2"),
        pytest.param(LONG_K, [31, 30, 0, 32], id="split2-narrow64"),
    ],
)
def test_one_short_call(hidden, counts, decoder):
    check_fused(SM80, layer_for(decoder, len(counts), hidden, 40, biases=("w13", "w2")), [counts])


@pytest.mark.sm80
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("decoder", "counts"), [("nvfp4", [1, 9, 3, 2] * 40), ("fp8_block", [129, 131] * 20)], ids=["narrow", "wide"]
)
def test_one_call_with_several_items_for_each_cta(decoder, counts):
    check_gemm(SM80, random_weight(len(counts), 1290, 24, decoder), [counts])
