"""`ParallelMoE` over gloo on loopback, against the unsharded layer. On a GPU, the ranks share it."""

import datetime
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import cases
import fp8moe
import oracle
from checkpoints import WRITERS, per_expert_layer, save
from fp8moe.distributed import ParallelMoE, prepare_share

ROOT = Path(__file__).parents[2]
PARALLELISMS = ("tensor", "expert")


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


def on_rank(rank, size, folder, target):
    dist.init_process_group("gloo", f"file://{folder}/ranks", datetime.timedelta(seconds=60), size, rank)
    torch.set_num_threads(1)
    for format, parallelism in itertools.product(("fp8_block", "mxfp8", "nvfp4"), PARALLELISMS):
        check_layer(target, format, parallelism, None)
    check_checkpoint(target, folder / "model")
    pairs, _ = dist.new_subgroups(2)
    check_layer(target, "fp8_channel", "expert", pairs)
    dist.destroy_process_group()


def check_layer(target, format, parallelism, group):
    torch.manual_seed(0)
    layer, rank = cases.random_layer(5, 256, 384, format, biases=("w13", "w2")), dist.get_rank(group)
    share = prepare_share(
        parallelism=parallelism, group=group, device=target.device, **layer.weights(), **target.options
    )

    def check(module, x, weights, ids):
        y = module(*target.put((x, weights, ids))).cpu()
        assert y.shape == x.shape
        if len(y):
            oracle.assert_close(y, oracle.fused_moe(x, layer, weights, ids, output_scale=0.5), target.layer_bound)

    check(ParallelMoE(share, group, output_scale=0.5), *cases.random_batch(layer, 7, 2))
    torch.manual_seed(1 + rank)
    for capacity, tokens in ((None, 3 * rank), (None, 0), (12, 12 - rank)):
        module = ParallelMoE(share, group, own_tokens=True, capacity=capacity, output_scale=0.5)
        x, weights, ids = cases.random_batch(layer, tokens, 2)
        check(module, x, weights, ids)
    check(module, fp8moe.quantize(x, "fp8_group"), weights, ids.long())


def write_checkpoint():
    torch.manual_seed(0)
    return per_expert_layer(WRITERS["block"], experts=4, intermediate=384, biases=True)


def check_checkpoint(target, folder):
    written, place = write_checkpoint(), (dist.get_rank(), dist.get_world_size())
    batch = cases.random_batch(written, 6, 2)
    for axis in ("tp", "ep"):
        module = ParallelMoE(fp8moe.load_experts(folder, 0, device=target.device, **{axis: place}, **target.options))
        y = module(*(part.unflatten(0, (2, 3)) for part in target.put(batch))).cpu()
        oracle.assert_close(y.flatten(0, 1), written.output(*batch, fp8moe.Activation("silu")), target.layer_bound)


@pytest.mark.large
@pytest.mark.parametrize(
    ("size", "target"),
    [
        pytest.param(2, cases.WEIGHT_ONLY_REFERENCE, id="2"),
        pytest.param(4, cases.WEIGHT_ONLY_REFERENCE, id="4"),
        pytest.param(2, cases.SM90, marks=pytest.mark.sm90, id="2-sm90"),
        pytest.param(2, cases.SM80, marks=pytest.mark.sm80, id="2-sm80"),
    ],
)
def test_ranks_give_the_unsharded_result(tmp_path, size, target):
    save(tmp_path / "model", write_checkpoint().tensors, WRITERS["block"].config())
    torch.multiprocessing.spawn(on_rank, (size, tmp_path, target), size)


@pytest.fixture
def alone(tmp_path):
    """A function that starts a group of one rank, and returns its share of a layer."""

    def start(transport="gloo", device="cpu"):
        dist.init_process_group(transport, f"file://{tmp_path}/ranks", world_size=1, rank=0)
        layer = cases.random_layer(3)
        return layer, prepare_share(parallelism="expert", device=device, **layer.weights())

    yield start
    dist.destroy_process_group()


def test_refusals(alone, monkeypatch):
    layer, share = alone()
    with pytest.raises(ValueError, match="x: expected at most 2 tokens, the capacity, got 3"):
        ParallelMoE(share, own_tokens=True, capacity=2)(*cases.random_batch(layer, 3, 2))
    with pytest.raises(ValueError, match="capacity: expected None"):
        ParallelMoE(share, capacity=2)
    with pytest.raises(ValueError, match="parallelism: expected"):
        prepare_share(parallelism="data", **layer.weights())
    monkeypatch.setattr(dist, "get_world_size", lambda group: 4)
    with pytest.raises(ValueError, match="expected at most 3, the number of experts, got 4"):
        prepare_share(parallelism="expert", **layer.weights())


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("options", [{}, {"own_tokens": True, "capacity": 8}])
def test_nccl_in_a_cuda_graph(alone, options):
    layer, share = alone("nccl", "cuda")
    module, batch = ParallelMoE(share, **options), cases.random_batch(layer, 5, 2)
    inputs = [torch.zeros_like(part, device="cuda") for part in batch]
    module(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(*inputs)
    for held, new in zip(inputs, batch, strict=True):
        held.copy_(new)
    graph.replay()
    oracle.assert_close(y.cpu(), oracle.fused_moe(batch[0], layer, *batch[1:]), oracle.FP8_LAYER)


@pytest.mark.large
@pytest.mark.parametrize("parallelism", PARALLELISMS)
def test_the_example_under_torchrun(parallelism, any_device):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if any_device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launch, ROOT / "examples" / "parallel.py", parallelism]
    text = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=180).stdout
    ranks = re.findall(r"rank \d: \d+ tokens on (\w+), (\S+) from", text)
    assert len(ranks) == 2
    for backend, difference in ranks:
        assert (backend == "reference") == (any_device == "cpu")
        assert float(difference) < 0.01
