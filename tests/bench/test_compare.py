"""bench/compare.py on the CPU, with peers that stand in for vLLM's."""

import dataclasses
import json
import math
import sys

import pytest
import torch

import clocks
import compare
import records
import suites
import trials
from fp8moe.benchmark.contenders import TorchBf16
from fp8moe.benchmark.workload import random_weights
from shapes import parse_layer
from workers import Worker, WorkerError, summary

LAYERS = [parse_layer("4,2,128,64"), parse_layer("3,1,64,64")]
TOKENS = [1, 2048]


@dataclasses.dataclass(frozen=True)
class StandIn:
    """`spoil` changes its output at the larger batch size."""

    name: str
    spoil: object = torch.clone
    seen: list = dataclasses.field(default_factory=list, compare=False)

    def load(self, weights, tokens):
        if self.spoil is None:
            raise ValueError("not on\n  this GPU")
        layer = TorchBf16(weights)

        def call(batch, topk_ids):
            self.seen.append([tensor.float().sum().item() for tensor in (weights.w2.data, batch.x, topk_ids)])
            return layer(batch, topk_ids) if len(batch.x) == 1 else self.spoil(layer(batch, topk_ids))

        call.kernels, call.rounds_activations = "torch", False
        return call


def crash(_):
    raise RuntimeError("an illegal address")


class LocalWorker:
    """A Worker in this process, where the stand-in GPU is."""

    def __init__(self, make, patience_s):
        self.make, self.held = make, make()

    is_alive = property(lambda self: self.held is not None)

    def call(self, method, *arguments):
        self.held = self.held or self.make()
        try:
            return getattr(self.held, method)(*arguments)
        except RuntimeError as error:
            self.close()
            raise WorkerError(summary(error)) from None

    def close(self):
        self.held = None


@pytest.fixture
def command(script_gpu, monkeypatch, tmp_path, capsys):
    """A function from who meets whom, and more words, to the status, the text and the JSON's suites."""
    monkeypatch.setattr(compare, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(compare, "Worker", LocalWorker)
    monkeypatch.setattr(compare, "ENVIRONMENT", {})
    monkeypatch.setattr(trials, "start", trials.Trials)
    monkeypatch.setattr(trials.gc, "collect", lambda: None)
    path = tmp_path / "compare.json"

    def run(against, *words, formats=("mxfp8", "nvfp4")):
        monkeypatch.setattr(compare, "SUITES", [suites.Suite(name, against, LAYERS) for name in formats])
        monkeypatch.setattr(sys, "argv", ["compare.py", "--json", str(path), "--tokens", *map(str, TOKENS), *words])
        return compare.main(), capsys.readouterr().out, json.loads(path.read_text())["suites"]

    return run


def test_every_contender_meets_the_same_weights_and_batches_and_is_checked(command):
    first, second = StandIn("first"), StandIn("second")
    status, text, found = command({suites.WEIGHT_ONLY: (first, second), suites.DEFAULT: (first,)})
    assert status == 0 and "first, second" in text
    timed_calls = len(first.seen) - 2 * len(LAYERS) * len(TOKENS)  # the rest warm up
    assert timed_calls > 0 and first.seen[-timed_calls:] == second.seen[-timed_calls:]
    assert [suite["kernels"]["fp8moe weight-only"] for suite in found] == [["reference W8A16"], ["reference W4A16"]]
    for suite in found:
        assert [(point["layer"], point["tokens"]) for point in suite["points"]] == [
            (layer.name, tokens) for layer in LAYERS for tokens in TOKENS
        ]
        for point in suite["points"]:
            assert len(point["us"]) == 4 and 0 < point["error"]["first"] < 0.02 and len(point["floor_us"]) == 2


@pytest.mark.parametrize(
    ("spoil", "tokens", "reason"),
    [
        (None, TOKENS, "ValueError: not on this GPU"),
        (crash, [2048], "RuntimeError: an illegal address"),
        (lambda y: 1.3 * y, [2048], "its result is wrong"),
        (lambda y: y.index_fill(0, torch.tensor(700), math.nan), [2048], "its result is wrong"),
    ],
)
def test_a_peer_with_no_time_is_named_with_its_reason(command, spoil, tokens, reason):
    status, text, [suite] = command({suites.DEFAULT: (StandIn("bad", spoil), StandIn("good"))}, "--suites", "mxfp8")
    assert status == 0 and "mxfp8: bad has no time on 4,2,128,64" in text and f": {reason}\n" in text
    assert suite["failures"] == [
        {"contender": "bad", "layer": layer.name, "tokens": tokens, "reason": reason} for layer in LAYERS
    ]
    assert all("good" in p["us"] and ("bad" in p["us"]) != (p["tokens"] in tokens) for p in suite["points"])


@pytest.mark.parametrize(
    "against",
    [{StandIn("ours", torch.neg): (StandIn("peer"),)}, {suites.DEFAULT: (StandIn("peer", None),)}],
    ids=["ours is wrong", "no peer runs"],
)
def test_a_point_with_no_comparison_fails_the_command(command, against):
    status, text, _ = command(against, "--suites", "mxfp8")
    assert status == 1 and "has no time" in text


def test_int4_is_timed_as_checkpoints_store_it(command):
    status, _, [suite] = command({suites.WEIGHT_ONLY: (StandIn("peer"),)}, formats=["int4"])
    assert status == 0 and suite["kernels"]["fp8moe weight-only"] == ["reference W4A16"]
    for weight in random_weights(LAYERS[0].shape, "int4", torch.device("cpu")).projections:
        assert (weight.group_size, weight.scale.dtype, weight.zero_point) == (32, torch.bfloat16, None)
        assert (weight.data & 0xF == 0).any(-1).all()


def test_suites_run_in_the_order_given_and_are_saved_in_the_tables(command):
    _, text, found = command({suites.DEFAULT: (StandIn("peer"),)}, "--suites", "nvfp4", "mxfp8", "--jobs", "1")
    assert text.index("nvfp4") < text.index("mxfp8") and [suite["format"] for suite in found] == ["mxfp8", "nvfp4"]


def test_some_suites_update_a_file_only_of_the_same_gpu(command, script_gpu):
    against = {suites.DEFAULT: (StandIn("peer"),)}
    _, _, [nvfp4] = command(against, "--suites", "nvfp4")
    script_gpu["driver"] = "501"
    _, _, [mxfp8, kept] = command(against, "--suites", "mxfp8", "--layers", "2,1,64,64")
    assert kept == nvfp4 and mxfp8["driver"] == "501" and [*mxfp8["layers"]] == ["2,1,64,64"]
    script_gpu["gpu"] = "Another"
    with pytest.raises(SystemExit, match="are from gpu Test GPU"):
        command(against, "--suites", "mxfp8")


def test_a_run_cut_short_keeps_its_layers(command, tmp_path, monkeypatch):
    def interrupt(text):
        if text == f"mxfp8 {LAYERS[1].name}":
            raise KeyboardInterrupt

    monkeypatch.setattr(compare, "log", interrupt)
    with pytest.raises(KeyboardInterrupt):
        command({suites.DEFAULT: (StandIn("peer"),)})
    [suite] = json.loads((tmp_path / "compare.json").read_text())["suites"]
    assert {point["layer"] for point in suite["points"]} == {LAYERS[0].name}


def test_another_file_is_not_overwritten(command, tmp_path):
    (tmp_path / "compare.json").write_text('{"mine": 1}')
    with pytest.raises(SystemExit, match="is not overwritten"):
        command({})


@pytest.mark.parametrize(("has_gpu", "message"), [(False, "sees no CUDA GPU"), (True, "pip install absent")])
def test_what_is_missing_is_named(monkeypatch, has_gpu, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    with pytest.raises(SystemExit, match=message):
        records.start("absent")


def test_records_are_rounded_json_with_a_point_on_each_line(tmp_path):
    points = [{"us": {"a": 1 / 3}, "bytes": 123456789}, {"us": {"a": math.inf}}]
    records.write(tmp_path / "r.json", {"shape": (1, 2), "tables": [{"points": points}]})
    text = (tmp_path / "r.json").read_text()
    expected = [{"us": {"a": 0.33333}, "bytes": 123456789}, {"us": {"a": None}}]
    assert json.loads(text) == {"shape": [1, 2], "tables": [{"points": expected}]}
    assert [json.loads(line.rstrip(",")) for line in text.splitlines() if '"us"' in line] == expected


def test_a_worker_keeps_its_object_until_a_call_fails():
    worker = Worker(list)
    worker.call("append", 5)
    assert worker.call("copy") == [5]
    with pytest.raises(WorkerError, match="IndexError: pop index out of range"):
        worker.call("pop", 3)
    assert not worker.is_alive and worker.call("copy") == []
    worker.close()


@pytest.mark.parametrize(("make", "patience_s", "message"), [(sys.exit, None, "died"), (list, 0, "no answer")])
def test_a_worker_that_dies_or_hangs_ends_the_wait(make, patience_s, message):
    with pytest.raises(WorkerError, match=message):
        Worker(make, patience_s).call("copy")


def test_busy_time_counts_overlapping_kernels_once():
    assert clocks.union_length([(20, 25), (0, 10), (2, 4), (8, 12)]) == 17
