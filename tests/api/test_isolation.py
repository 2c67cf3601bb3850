"""A result's bits depend on its own inputs only: not on neighbours, layout, scratch, batch or other callers."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp8moe
from cases import VIEWS, Layer, dirty, int32, random_batch, random_layer, random_tokens, run_fused
from fp8moe import QTensor
from memory import contents
from oracle import assert_same_bits

pytestmark = pytest.mark.any_kind

# (tokens, hidden): a reduction that may be split, a small batch, and one with full tiles.
SIZES = [(4, 2136), (40, 216), (500, 256)]


@pytest.mark.parametrize(("tokens", "hidden"), SIZES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_token_changes_no_other(target, poison, tokens, hidden):
    layer = random_layer(3, hidden, 136)
    experts = target.prepare(layer)
    x, weights, ids = random_batch(layer, tokens)
    clean = run_fused(target, experts, x, weights, ids)
    x[0, 5], weights[-1, 0] = poison, poison
    assert_same_bits(run_fused(target, experts, x, weights, ids)[1:-1], clean[1:-1])


@pytest.mark.parametrize(("tokens", "hidden"), SIZES)
def test_tokens_that_pad_a_batch_may_hold_anything(target, tokens, hidden):
    layer = random_layer(3, hidden, 136)
    experts = target.prepare(layer)
    x, weights, ids = random_batch(layer, tokens)
    ids[-2:] = -1
    clean = run_fused(target, experts, x, weights, ids)
    x[-2], x[-1], weights[-2], weights[-1] = torch.nan, torch.inf, torch.inf, torch.nan
    assert_same_bits(run_fused(target, experts, x, weights, ids), clean)
    assert not clean[-2:].any()


@pytest.mark.parametrize(("tokens", "hidden"), SIZES)
@pytest.mark.parametrize("intermediate", [128, 88])
def test_dirty_buffers(target, intermediate, tokens, hidden):
    layer = random_layer(3, hidden, intermediate)
    experts = target.prepare(layer)
    x, weights, ids = random_batch(layer, tokens)
    ids[1] = -1
    size = experts.workspace_bytes(tokens, 2)
    zeros = torch.zeros(size, dtype=torch.uint8, device=target.device)
    clean = run_fused(target, experts, x, weights, ids, workspace=zeros)

    scratch, out = dirty((size + 256,), torch.uint8, target.device), dirty((tokens + 2, hidden), x.dtype, target.device)
    for _ in range(2):  # The second call finds what the first left behind.
        assert_same_bits(run_fused(target, experts, x, weights, ids, out=out[1:-1], workspace=scratch[:size]), clean)
    assert (scratch[size:] == 0xFF).all() and out[0].isnan().all() and out[-1].isnan().all()


def test_masked_moe_with_a_dirty_workspace(target):
    experts = target.prepare(random_layer(3, 216, 88))
    x, counts = target.put((random_tokens(3, 70, 216), int32([70, 0, 9])))
    workspace = dirty((experts.workspace_bytes(3 * 70, 1),), torch.uint8, target.device)
    assert_same_bits(fp8moe.masked_moe(x, experts, counts, workspace=workspace), fp8moe.masked_moe(x, experts, counts))


@pytest.mark.parametrize(("tokens", "hidden"), SIZES)
@pytest.mark.parametrize("top_k", [1, 3])
def test_out_may_be_x(target, top_k, tokens, hidden):
    layer = random_layer(3, hidden)
    experts = target.prepare(layer)
    x, weights, ids = target.put(random_batch(layer, tokens, top_k))
    expected = fp8moe.fused_moe(x, experts, weights, ids)
    assert fp8moe.fused_moe(x, experts, weights, ids, out=x) is x
    assert_same_bits(x, expected)


@pytest.mark.parametrize("tokens", [4, 300])
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_a_call_in_place_changes_no_other_input(target, weight_on_input, tokens):
    layer = random_layer(biases=("w13", "w2"))
    experts = target.prepare(layer)
    x, weights, ids = target.put(random_batch(layer, tokens))
    weights, ids[0, 0] = weights.bfloat16(), 99
    others = [weights, ids, *experts.tensors()]
    before = contents(others)
    fp8moe.fused_moe(x, experts, weights, ids, output_scale=1.5, weight_on_input=weight_on_input, out=x)
    assert contents(others) == before


@pytest.mark.parametrize("tokens", [4, 300])
@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_and_left_unchanged(target, view, tokens):
    layer = random_layer()
    experts = target.prepare(layer)
    x, weights, ids, expert_map = inputs = target.put((*random_batch(layer, tokens), int32([2, 0, 3, 1])))
    expected = fp8moe.fused_moe(x, experts, weights, ids, expert_map=expert_map)
    x, weights, ids, expert_map = views = [view(tensor) for tensor in inputs]
    out = view(torch.zeros_like(expected))
    fp8moe.fused_moe(x, experts, weights, ids, expert_map=expert_map, out=out)
    assert_same_bits(out, expected)
    for after, before in zip(views, inputs, strict=True):
        assert_same_bits(after, before)


@pytest.mark.parametrize("view", VIEWS)
def test_masked_moe_on_views_and_in_place(target, view):
    experts = target.prepare(random_layer(3))
    x, counts = target.put((random_tokens(3, 20, 256), int32([20, 20, 20])))
    expected = fp8moe.masked_moe(x, experts, counts)
    x = view(x)
    assert_same_bits(fp8moe.masked_moe(x, experts, view(counts), out=x), expected)


def test_broadcast_inputs(target):
    layer = random_layer()
    experts = target.prepare(layer)
    x, weights, ids = (tensor.expand(9, -1) for tensor in target.put(random_batch(layer, 1)))
    expected = fp8moe.fused_moe(x.contiguous(), experts, weights.contiguous(), ids.contiguous())
    assert_same_bits(fp8moe.fused_moe(x, experts, weights, ids), expected)


@pytest.mark.parametrize("view", [*VIEWS, lambda tensor: tensor[:1].expand_as(tensor)])
def test_weights_may_be_views(target, view):
    layer = random_layer(3, 200, 136)
    views = [QTensor(view(w.data), view(w.scale), w.format) for w in target.put((layer.w13, layer.w2))]
    copies = [QTensor(w.data.contiguous(), w.scale.contiguous(), w.format) for w in views]
    batch = random_batch(layer, 9)
    results = [run_fused(target, target.prepare(Layer(*w)), *batch) for w in (views, copies)]
    assert_same_bits(*results)


@pytest.mark.parametrize(("tokens", "hidden"), [(2048, 128), (3, 2048)])
def test_repeated_calls_give_the_same_bits(target, tokens, hidden):
    layer = random_layer(4, hidden)
    experts = target.prepare(layer)
    x, weights, ids = target.put(random_batch(layer, tokens, 3))
    runs = 100 if target.device == "cuda" else 3
    results = torch.stack([fp8moe.fused_moe(x, experts, weights, ids) for _ in range(runs)])
    assert_same_bits(results, results[:1].expand_as(results))


@pytest.mark.parametrize(
    "options",
    [{"hidden": 2048}, {"kind": "fp8_channel", "intermediate": 2048, "biases": ("w13", "w2")}, {"intermediate": 88}],
    ids=["block", "channel", "fine"],
)
def test_batch_invariance(target, options):
    layer = random_layer(3, **options)
    experts = target.prepare(layer, batch_invariant=True)
    batch = random_batch(layer, 257, 3)
    whole = run_fused(target, experts, *batch)
    for rows in (slice(0, 1), slice(256, 257), slice(99, 103), slice(50, 61), slice(7, 71)):
        assert_same_bits(run_fused(target, experts, *(tensor[rows] for tensor in batch)), whole[rows])


def test_inputs_that_require_grad(target):
    layer = random_layer(kind="fp8_block", biases=("w2",))
    x, weights, ids = random_batch(layer, 5)
    expected = run_fused(target, target.prepare(layer), x, weights, ids)
    for tensor in (layer.w2.scale, layer.w2_bias, x, weights):
        tensor.requires_grad_()
    y = run_fused(target, target.prepare(layer), x, weights, ids)
    assert not y.requires_grad
    assert_same_bits(y, expected)


def test_two_threads_and_streams_at_once(target):
    layer = random_layer(4, 2048 if target.device == "cuda" else 256)
    experts = target.prepare(layer)
    batches = [target.put(random_batch(layer, tokens)) for tokens in (3, 300)]
    serial = [run_fused(target, experts, *batch).cpu() for batch in batches]

    def work(batch):
        with torch.cuda.stream(torch.cuda.Stream()) if target.device == "cuda" else torch.no_grad():
            return torch.stack([run_fused(target, experts, *batch) for _ in range(10)]).cpu()

    with ThreadPoolExecutor(2) as pool:
        for results, expected in zip(pool.map(work, batches), serial, strict=True):
            assert_same_bits(results, expected.expand_as(results))


def test_tensors_on_a_gpu_that_is_not_current(gpu_target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer, other = random_layer(), dataclasses.replace(gpu_target, device="cuda:1")
    batch = random_batch(layer, 40)
    y = run_fused(other, other.prepare(layer), *batch)
    assert torch.cuda.current_device() == 0
    assert_same_bits(y.cpu(), run_fused(gpu_target, gpu_target.prepare(layer), *batch).cpu())
