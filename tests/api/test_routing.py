"""Ids, expert maps, router weights and counts."""

import pytest
import torch

import fp8moe
import oracle
from cases import dirty, int32, random_batch, random_layer, random_tokens, run_fused
from oracle import assert_close, assert_same_bits

pytestmark = pytest.mark.any_kind

# Small batches, one sorting CTA and many may each be planned by different code.
BATCH_SIZES = [6, 100, 700]


def check(target, layer, x, weights, ids, **options):
    y = run_fused(target, target.prepare(layer), x, weights, ids, **options)
    assert_close(y, oracle.fused_moe(x, layer, weights, ids, **options), target.layer_bound)
    return y


@pytest.mark.parametrize("tokens", BATCH_SIZES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_ids_out_of_range_add_nothing(target, tokens, dtype):
    layer = random_layer(biases=("w2",))
    x, weights, ids = random_batch(layer, tokens, 4)
    ids, limits = ids.to(dtype), torch.iinfo(dtype)
    ids[::2, 1] = -1
    ids[1] = torch.tensor([-1, 4, limits.max, limits.min])
    if dtype == torch.int64:
        ids[2, 0] = 2**32 + 1  # valid if cut to 32 bits
    weights[(ids < 0) | (ids >= 4)] = torch.nan
    assert not check(target, layer, x, weights, ids)[1].any()


@pytest.mark.parametrize("tokens", BATCH_SIZES)
def test_no_token_has_an_expert(target, tokens):
    layer = random_layer()
    x, weights, ids = random_batch(layer, tokens)
    out = dirty(x.shape, x.dtype, target.device)
    run_fused(target, target.prepare(layer), x, weights, torch.full_like(ids, -1), out=out)
    assert not out.any()


@pytest.mark.parametrize("tokens", BATCH_SIZES)
@pytest.mark.parametrize(("id_dtype", "map_dtype"), [(torch.int32, torch.int64), (torch.int64, torch.int32)], ids=str)
def test_expert_map(target, tokens, id_dtype, map_dtype):
    layer = random_layer()
    x, weights, _ = random_batch(layer, tokens, 3)
    expert_map = torch.tensor([-1, 3, 0, -1, 4, 2, -7, 0, 1], dtype=map_dtype)
    ids = torch.randint(-2, 12, (tokens, 3), dtype=id_dtype)
    ids[0], ids[1] = torch.tensor([-1, 9, 4]), torch.tensor([8, 1, 7])
    weights[0] = torch.nan
    assert not check(target, layer, x, weights, ids, expert_map=expert_map)[0].any()


def test_an_empty_expert_map_holds_no_expert(target):
    layer = random_layer()
    assert not check(target, layer, *random_batch(layer, 5), expert_map=int32([])).any()


@pytest.mark.parametrize("tokens", [1, *BATCH_SIZES])
def test_every_slot_names_the_same_expert(target, tokens):
    layer = random_layer(16)
    x, weights, ids = random_batch(layer, tokens, 5)
    check(target, layer, x, weights, torch.full_like(ids, 11))


def test_no_tokens(target):
    layer = random_layer()
    experts = target.prepare(layer)
    y = run_fused(target, experts, *random_batch(layer, 0))
    assert (y.shape, y.dtype) == ((0, 256), torch.bfloat16)
    masked = fp8moe.masked_moe(target.put(random_tokens(4, 0, 256)), experts, target.put(int32([0, 1, 0, 0])))
    assert masked.shape == (4, 0, 256)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_router_weights(target, dtype):
    layer = random_layer()
    x, weights, ids = random_batch(layer, 40)
    weights[::3] *= -1
    check(target, layer, x, weights.to(dtype), ids.long())


@pytest.mark.parametrize("tokens", [4, 300])
@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_output_scale_is_applied_once(target, tokens, top_k):
    layer = random_layer(biases=("w2",))
    check(target, layer, *random_batch(layer, tokens, top_k), output_scale=1.5)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(("tokens", "top_k"), [(5, 1), (5, 3), (400, 1), (400, 3)])
def test_weight_on_input(target, tokens, top_k, quantized):
    layer = random_layer(biases=("w13", "w2"))
    x, weights, ids = random_batch(layer, tokens, top_k)
    weights[::2] *= -2
    x = fp8moe.quantize(x, "fp8_group") if quantized else x
    check(target, layer, x, weights, ids, weight_on_input=True, output_scale=0.5)


@pytest.mark.parametrize(
    ("capacity", "counts"), [(8, [1, 8]), (130, [0, 63, 64, 65, 129]), (9, [-3, 2**31 - 1, 10, 2]), (16, [0, 0])]
)
def test_masked_rows_past_a_count_are_neither_read_nor_written(target, capacity, counts):
    layer = random_layer(len(counts), biases=("w2",))
    x, counts = random_tokens(len(counts), capacity, 256), int32(counts)
    live = torch.arange(capacity) < counts[:, None]
    experts = target.prepare(layer)
    clean = fp8moe.masked_moe(target.put(x), experts, target.put(counts)).cpu()
    assert_close(clean, oracle.masked_moe(x, layer, counts), target.layer_bound)

    for poison in (torch.nan, torch.inf):
        x[~live] = poison
        out = dirty(x.shape, x.dtype, target.device)
        assert fp8moe.masked_moe(target.put(x), experts, target.put(counts), out=out) is out
        assert_same_bits(out.cpu(), torch.where(live[..., None], clean.view(torch.int16), -1).view(x.dtype))
