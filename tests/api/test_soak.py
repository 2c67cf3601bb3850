"""Many replays of CUDA graphs must all give the same bits, while another stream keeps the GPU busy."""

import collections
import functools

import pytest
import torch

import oracle
from adapters import expected_with, random_adapter_ids, random_factors, run_with
from cases import ON_SM80, ON_SM90, capture, random_batch, random_layer
from forcing import SCHEDULES, forced, gpu_layer
from oracle import assert_close

# The tokens, and the strategy that sm90 is given. On the other back ends the counts reach each tile, and split K.
PATHS = {
    "small-batch": (2, ()),
    "split K": (12, ()),
    "combine beside the layer": (200, SCHEDULES["beside"]),
    "large tiles": (600, ()),
}
ROUND = 10  # replays of each graph, between two looks at the other stream


class BusyStream:
    """Products compete for the SMs, and copies for L2 and DRAM."""

    def __init__(self):
        self.stream, self.unfinished, self.backlog = torch.cuda.Stream(), collections.deque(), 16
        self.matrix = torch.randn(1024, 1024, dtype=torch.bfloat16, device="cuda")
        self.buffers = torch.zeros(2, 2**22, device="cuda")
        self.work()  # cuBLAS cannot start up during a capture
        self.graph, _ = capture(self.work)

    def work(self):
        for _ in range(25):
            torch.mm(self.matrix, self.matrix)
            self.buffers[0].copy_(self.buffers[1])

    def refill(self):
        while self.unfinished and self.unfinished[0].query():
            self.unfinished.popleft()
        with torch.cuda.stream(self.stream):
            for _ in range(self.backlog - len(self.unfinished)):
                self.graph.replay()
                self.unfinished.append(self.stream.record_event())

    def outlasts(self, work):
        """Whether this stream was busy from before `work` began until the GPU had finished it."""
        self.refill()
        work()
        torch.cuda.current_stream().synchronize()
        if not self.stream.query():
            return True
        self.backlog *= 2
        assert self.backlog <= 4096, "the other stream cannot be kept busy"
        return False


def counting_graph(call, expected, matches):
    """Adds 1 to `matches` if the call gives the bits of `expected`."""
    return capture(lambda: matches.add_((call().view(torch.int64) == expected.view(torch.int64)).all()))[0]


@pytest.mark.gpu
@pytest.mark.graph
def test_one_wrong_bit_in_one_replay_is_not_counted():
    expected, matches = torch.zeros(600, 2048, dtype=torch.bfloat16, device="cuda"), torch.zeros((), device="cuda")
    result = expected.clone()
    graph = counting_graph(lambda: result, expected, matches)
    for last in (0.0, -0.0, 0.0):
        result[-1, -1] = last
        graph.replay()
    assert matches == 2


def soak(calls, answers, bound, replays):
    """The named calls' graphs take turns. Each must repeat a first result that is close to its answer."""
    matches = torch.zeros(len(calls), dtype=torch.int64, device="cuda")
    expected = [call() for call in calls.values()]  # a graph does not keep its inputs alive
    for result, name in zip(expected, calls, strict=True):
        assert_close(result, answers[name], bound)
    graphs = [counting_graph(*each) for each in zip(calls.values(), expected, matches, strict=True)]

    def replay_a_round():
        for graph in ROUND * graphs:
            graph.replay()

    # A round that the other stream did not outlast is checked too, but does not count towards the total.
    busy, rounds, busy_rounds = BusyStream(), 0, 0
    try:
        while busy_rounds * ROUND * len(graphs) < replays:
            busy_rounds += busy.outlasts(replay_a_round)
            rounds += 1
    finally:
        torch.cuda.synchronize()
    assert dict(zip(calls, matches.tolist(), strict=True)) == dict.fromkeys(calls, rounds * ROUND)


@pytest.mark.graph
@pytest.mark.large
@pytest.mark.any_kind
def test_every_replay_gives_the_same_bits(gpu_target, pytestconfig):
    """Each graph first fills its result and its workspace with 0xFF, as `forced` does."""
    layer = gpu_layer(8, 2048, 256, gpu_target.only_kind or "fp8_block")
    experts, calls, answers = gpu_target.prepare(layer), {}, {}
    for path, (tokens, strategy) in PATHS.items():
        x, weights, ids = batch = random_batch(layer, tokens, device="cuda")
        calls[path] = functools.partial(forced(experts, strategy if gpu_target.backend == "sm90" else ()), *batch)
        answers[path] = oracle.fused_moe(x, layer, weights, ids)
    soak(calls, answers, gpu_target.layer_bound, pytestconfig.getoption("--soak-replays"))


@pytest.mark.graph
@pytest.mark.large
@pytest.mark.parametrize("target", [ON_SM80, ON_SM90])
def test_adapters_give_the_same_bits_too(target, pytestconfig):
    layer = random_layer(8, 2048, 256)
    experts, factors, calls, answers = target.prepare(layer), random_factors(layer, 3, 16), {}, {}
    for tokens in (2, 12, 600):
        adapter_ids, batch = random_adapter_ids(tokens, 3), random_batch(layer, tokens)
        calls[tokens] = functools.partial(run_with, target, experts, *target.put((factors, adapter_ids, *batch)))
        answers[tokens] = expected_with(factors, adapter_ids, batch[0], layer, *batch[1:])
    soak(calls, answers, target.layer_bound, pytestconfig.getoption("--soak-replays"))
