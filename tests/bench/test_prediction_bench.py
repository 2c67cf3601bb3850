"""bench/prediction.py, which times the layers that the prediction is fitted on and held against."""

import json
import math
import sys

import torch

import prediction
import prediction_errors
import stand_in_gpu
from fp8moe.benchmark.results import Crossovers
from fp8moe.benchmark.shapes import Shape
from shapes import LAYERS, Layer


def test_every_layer_is_timed_with_both_kinds_of_activations(script_gpu, monkeypatch, tmp_path):
    script_gpu["gpu"] = "NVIDIA H200"
    monkeypatch.setattr(prediction, "LAYERS", {name: Layer(name, Shape(2, 1, 128, 128)) for name in LAYERS})
    monkeypatch.setattr(prediction, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(prediction, "TOKENS", [1, 300])
    monkeypatch.setattr(prediction, "copy_rate", lambda _: 1e3)
    monkeypatch.setattr(prediction.gc, "freeze", lambda: None)
    monkeypatch.setattr(sys, "argv", ["prediction.py", "--json", str(tmp_path / "times.json")])
    prediction.main()
    series = json.loads((tmp_path / "times.json").read_text())["series"]
    layers = (*prediction_errors.FITTED_LAYERS, *prediction_errors.UNFITTED_LAYERS)
    blocks = [(each["layer"], each["weight_only"]) for each in series if each["format"] == "fp8_block"]
    assert blocks == [(layer, weight_only) for layer in layers for weight_only in (False, True)]
    assert all(each["us"] == [stand_in_gpu.LAYER_US] * 2 for each in series)


def test_a_crossover_is_off_by_a_factor_in_either_direction():
    pairs = [(100, 200), (300, 200), (None, None), (100, None)]
    crossovers = {str(pair): [Crossovers(1, tokens, 1) for tokens in pair] for pair in pairs}
    assert prediction_errors.Summary(0, 0, crossovers).factors("fp8_wins_from") == [2, 1.5, 1, math.inf]
