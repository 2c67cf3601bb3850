"""CUDA graphs. Capture also fails on any host sync."""

import warnings

import pytest
import torch

import fp8moe
from cases import capture, int32, random_batch, random_layer, random_tokens, random_weight, run_fused
from oracle import assert_same_bits

pytestmark = [pytest.mark.graph, pytest.mark.any_kind]


@pytest.mark.parametrize(("tokens", "hidden"), [(2, 2048), (40, 256), (600, 256)])
def test_replay_with_new_tokens_and_ids(gpu_target, tokens, hidden):
    layer = random_layer(8, hidden)
    experts = gpu_target.prepare(layer)
    static = gpu_target.put(random_batch(layer, tokens))
    graph, y = capture(lambda: run_fused(gpu_target, experts, *static))
    for other_tokens in (1, 300):
        batch = random_batch(layer, tokens)
        for buffer, values in zip(static, batch, strict=True):
            buffer.copy_(values)
        run_fused(gpu_target, experts, *random_batch(layer, other_tokens))
        graph.replay()
        assert_same_bits(y, run_fused(gpu_target, experts, *batch))


@pytest.mark.parametrize("tokens", [2, 300])
def test_chained_layers_share_one_workspace(gpu_target, tokens):
    """Each launch may start before the one ahead of it ends, and must still wait for its data."""
    layer = random_layer(4, 2048, biases=("w2",), gains=(1.0, 0.25))
    experts = gpu_target.prepare(layer)
    x, weights, ids = gpu_target.put(random_batch(layer, tokens))
    workspace = torch.empty(experts.workspace_bytes(tokens, 2), dtype=torch.uint8, device="cuda")

    def chain(between):
        y = x
        for _ in range(6):
            y = fp8moe.fused_moe(y, experts, weights, ids, workspace=workspace)
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    graph, y = capture(lambda: chain(lambda: None))
    for _ in range(3):
        graph.replay()
        assert_same_bits(y, expected)


def test_replay_with_new_counts(gpu_target):
    experts, packed = gpu_target.prepare(random_layer(3)), gpu_target.prepare_weight(random_weight(3, 136, 256))
    x, counts = gpu_target.put((random_tokens(3, 140, 256), int32([1, 1, 1])))

    def call():
        return fp8moe.masked_moe(x, experts, counts), fp8moe.grouped_gemm(x.flatten(0, 1), packed, counts)

    graph, results = capture(call)
    for values in ([140, 0, 9], [0, 0, 0], [2, 129, 65]):
        counts.copy_(int32(values))
        graph.replay()
        for got, expected in zip(results, call(), strict=True):
            assert_same_bits(got, expected)


def test_capture_with_no_tokens(gpu_target):
    layer = random_layer()
    experts, batch = gpu_target.prepare(layer), gpu_target.put(random_batch(layer, 0))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph, y = capture(lambda: run_fused(gpu_target, experts, *batch))
    graph.replay()
    assert y.shape == (0, 256)


def test_replay_sees_updated_weights(gpu_target):
    old, new = (random_layer(biases=("w13", "w2")) for _ in range(2))
    experts, batch = gpu_target.prepare(old), gpu_target.put(random_batch(old, 20))
    graph, y = capture(lambda: run_fused(gpu_target, experts, *batch))
    graph.replay()
    experts.update(**gpu_target.put(new.weights()))
    graph.replay()
    assert_same_bits(y, run_fused(gpu_target, gpu_target.prepare(new), *batch))


@pytest.mark.parametrize("tokens", [1, 40, 6000])
def test_linear_replays_with_new_tokens_bias_and_weights(gpu_target, tokens):
    old, new = (random_weight(1, 328, 2112) for _ in range(2))
    packed = gpu_target.prepare_weight(old)
    x, bias = gpu_target.put((random_tokens(1, tokens, 2112), torch.randn(328).bfloat16()))
    graph, y = capture(lambda: fp8moe.linear(x, packed, bias))
    for weight, other_tokens in [(old, 3), (new, 300)]:
        x.normal_()
        bias.normal_()
        packed.update(gpu_target.put(weight))
        fp8moe.linear(random_tokens(other_tokens, 2112, device="cuda"), packed)
        graph.replay()
        assert_same_bits(y, fp8moe.linear(x, gpu_target.prepare_weight(weight), bias))


@pytest.mark.parametrize("tokens", [1, 40, 2200])
def test_chained_linears_share_one_workspace(gpu_target, tokens):
    """A launch that starts early must not touch the partial sums or the counters of the one ahead."""
    packed = gpu_target.prepare_weight(random_weight(1, 1024, 1024))
    x, bias = gpu_target.put((random_tokens(tokens, 1024), torch.randn(1024)))
    workspace = torch.empty(packed.workspace_bytes(tokens), dtype=torch.uint8, device="cuda")

    def chain(between):
        y = x
        for _ in range(8):
            y = fp8moe.linear(y, packed, bias, workspace=workspace)
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    graph, y = capture(lambda: chain(lambda: None))
    for _ in range(3):
        graph.replay()
        assert_same_bits(y, expected)
