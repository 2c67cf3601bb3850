"""The dense kernels under every forced tile and way of sharing K. tests/native checks the schedules themselves."""

import functools

import pytest
import torch

import fp8moe
import oracle
from cases import (
    DECODERS,
    HALF_DTYPES,
    ON_SM80,
    ON_SM90,
    ON_SM90_A16,
    SM80,
    SM90,
    SM90_A16,
    dirty,
    random_tokens,
    random_weight,
)
from fp8moe import QTensor
from fp8moe.spec.descriptor import FIELDS, Flags, ForcedDense
from oracle import TIGHT, assert_close, assert_same_bits

# The last panel is short, and K ends in half a block.
ROWS, COLUMNS = 328, 2208
FP8_KINDS = ["fp8_block", "fp8_channel", "block32"]


Forced = functools.partial(ForcedDense, is_dense=1)
PERSISTENT = [Forced(tile_columns=columns) for columns in (96, 128, 160, 192, 256)]


def run(packed, forced, x, bias):
    """Scratch and the result start as NaN."""
    data, scale = (x.data, x.scale) if isinstance(x, QTensor) else (x, None)
    out = dirty((len(data), len(bias)), torch.bfloat16 if scale is not None else data.dtype, "cuda")
    descriptor = [*packed.descriptor(), *forced]
    descriptor[FIELDS.index("flags")] |= int(Flags.FORCED_DENSE)
    scratch = dirty(packed.workspace_bytes(len(data)), torch.uint8, "cuda")
    torch.ops.fp8moe.linear(data, scale, packed.tensors(), descriptor, bias, out, scratch)
    return out


def check(target, kind, token_counts, choices, *, dtype=torch.bfloat16, quantizes=False, rows=ROWS, columns=COLUMNS):
    weight = random_weight(1, rows, columns, kind, device="cuda")
    packed, bias = target.prepare_weight(weight), torch.randn(rows, device="cuda")
    for tokens in token_counts:
        x = random_tokens(tokens, columns, dtype=dtype, device="cuda")
        x = fp8moe.quantize(x, "fp8_group") if quantizes else x
        expected = oracle.linear(x, weight, bias)
        for forced in choices:
            bound = TIGHT if quantizes else target.gemm_bound
            assert_close(run(packed, forced, x, bias), expected, bound, f"{tokens} tokens, {forced}")


def clusters(*sizes):
    return [Forced(splits=splits, stages=stages) for splits in sizes for stages in (0, -1)]


@pytest.mark.sm90
@pytest.mark.parametrize("kind", FP8_KINDS)
def test_fp8_tiles_in_clusters_of_every_size(kind):
    check(SM90, kind, [1, 16, 17, 63, 128, 200], clusters(*range(1, 17)), quantizes=True)


@pytest.mark.sm90
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("kind", FP8_KINDS)
def test_tokens_are_quantized_alike_inside_the_kernel_and_before_it(kind, dtype):
    weight = random_weight(1, ROWS, COLUMNS, kind, device="cuda")
    packed, bias = SM90.prepare_weight(weight), torch.randn(ROWS, device="cuda")
    x = random_tokens(16, COLUMNS, dtype=dtype, device="cuda")
    for forced in clusters(1, 2, 5, 16):
        before = run(packed, forced, x, bias)
        assert_close(before, oracle.linear(x, weight, bias), SM90.gemm_bound)
        assert_same_bits(run(packed, forced._replace(most_tile_rows=8), x, bias), before)
        for tokens in range(1, 9):
            assert_same_bits(run(packed, forced, x[:tokens], bias), before[:tokens])


@pytest.mark.sm90
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize(("rows", "columns"), [(40, 64), (ROWS, COLUMNS), (4100, 128), (2120, 320), (1536, 1024)])
def test_the_persistent_kernel_gives_the_layer_kernels_bits(rows, columns, kind, dtype):
    """With odd and even numbers of tiles each way, several rounds of them, and K of less than a pipeline."""
    weight = random_weight(1, rows, columns, kind, device="cuda")
    packed, bias = SM90.prepare_weight(weight), torch.randn(rows, device="cuda")
    for tokens in (65, 128, 131, 200, 300, 641, 4000):
        x = random_tokens(tokens, columns, dtype=dtype, device="cuda")
        expected = run(packed, Forced(is_dense=0), x, bias)
        assert_close(expected, oracle.linear(x, weight, bias), SM90.gemm_bound)
        for forced in PERSISTENT:
            assert_same_bits(run(packed, forced, x, bias), expected, f"{tokens} tokens, {forced}")


@pytest.mark.sm90
def test_the_persistent_kernel_over_several_raster_groups():
    check(SM90, "fp8_block", [2309, 2500], PERSISTENT, quantizes=True, rows=520, columns=16448)


@pytest.mark.sm90
@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
def test_a_large_call_may_overwrite_x_and_writes_nothing_around_it(kind):
    weight = random_weight(1, 1288, 1288, kind, device="cuda")
    whole = random_tokens(3010, 1400, device="cuda")
    x, before = whole[5:-5, 16:1304], whole.clone()
    expected = oracle.linear(x, weight)
    assert_close(fp8moe.linear(x, SM90.prepare_weight(weight), out=x), expected, SM90.gemm_bound)
    before[5:-5, 16:1304] = x
    assert_same_bits(whole, before)


@pytest.mark.sm90
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("kind", [*DECODERS, "block32"])
def test_weight_only_tiles_in_clusters(kind, dtype):
    check(SM90_A16, kind, [3, 16, 17, 64, 65, 128, 150], clusters(1, 2, 3, 7, 16), dtype=dtype)


@pytest.mark.sm80
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("kind", [*DECODERS, "block32"])
def test_sm80_shares_k_among_warps_and_ctas(kind, dtype):
    choices = [Forced(splits=splits, log2_parts=parts) for splits in (1, 2, 5, 32) for parts in range(4)]
    check(SM80, kind, [1, 4, 7, 16, 17, 32], choices, dtype=dtype)
    check(SM80, kind, [33, 40, 48, 64, 150], choices[::4], dtype=dtype)


@pytest.mark.sm90
@pytest.mark.racecheck
@pytest.mark.parametrize("kind", ["fp8_block", "block32"])
def test_each_fp8_kernel_once(kind):
    check(SM90, kind, [7, 15, 31, 63, 127], [Forced(most_tile_rows=128, splits=2)])


@pytest.mark.sm90
@pytest.mark.racecheck
def test_each_persistent_kernel_once():
    check(SM90, "fp8_channel", [100, 200], PERSISTENT, columns=1088)


@pytest.mark.sm90
@pytest.mark.racecheck
def test_a_second_round_of_persistent_tiles():
    check(SM90, "fp8_channel", [128 * 2 * 67], PERSISTENT[:1], rows=96, columns=128)


@pytest.mark.racecheck
@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("target", [ON_SM80, ON_SM90_A16])
def test_each_weight_only_kernel_once(target, kind):
    check(target, kind, [3, 50], [Forced(most_tile_rows=64, splits=2)])


@pytest.mark.parametrize("target", [ON_SM80, ON_SM90, ON_SM90_A16])
class TestEveryFamily:
    def test_the_layer_kernel_takes_few_tokens_too(self, target):
        check(target, "fp8_block", [1, 17, 64, 150], [Forced(is_dense=0)], quantizes=True)

    def test_either_kernel_takes_many_tokens(self, target):
        check(target, "fp8_block", [4000], [Forced(is_dense=0), Forced(is_dense=1)], quantizes=True, rows=2120)

    def test_more_ctas_than_the_gpu_holds(self, target):
        choices = [Forced(most_tile_rows=rows, splits=3) for rows in (8, 64, 128)]
        check(target, "fp8_channel", [300], choices, rows=4100)

    @pytest.mark.racecheck
    def test_each_path_once(self, target):
        check(target, "fp8_block", [3, 20, 100], [Forced(splits=1, stages=0), Forced(splits=3)])
