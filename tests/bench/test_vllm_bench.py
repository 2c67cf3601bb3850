"""vLLM's series in `fp8moe bench`."""

import json

import pytest

import stand_in_gpu
import vllm_layers
from fp8moe.benchmark import vllm_contender


def errors_by_series(run, path, *words):
    _, text, _ = run("bench", *words, "--json", str(path))
    series = json.loads(path.read_text())["series"]
    return text, {each["name"]: max(point["error"] for point in each["points"]) for each in series}


@pytest.mark.skipif(vllm_layers.DEVICE != "cpu", reason="vLLM's own kernels are tested where there is a GPU")
@pytest.mark.parametrize("format", ["fp8_block", "fp8_channel", "fp8_tensor", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("layer", ["4,2,128,128", "4,2,128,128 --ep 3", "4,2,128,384 --tp 2"])
def test_vllms_layer_is_given_the_same_weights_and_routing(run, monkeypatch, tmp_path, format, layer):
    """vLLM's kernels need a GPU, so its layer and its loader run on the plugin."""
    stand_in_gpu.install(monkeypatch)
    monkeypatch.setattr(vllm_contender, "get_quantization_config", lambda _: vllm_layers.CONFIG_CLASS)
    words = [*layer.split(), "--format", format, "--tokens", "2048", "--vllm", "auto"]
    text, errors = errors_by_series(run, tmp_path / "bench.json", *words)
    assert errors.get("vLLM auto", 1) < 0.005, text


def test_humming_keeps_its_own_kernel_for_each_batch_size_and_no_other():
    ranges = [[0, 8, "a"], [8, 64, "b"], [64, 256, "c"], [256, 1024, "d"], [1024, 2**30, "e"]]
    assert vllm_contender.ranges_in_use(ranges, [64, 9, 257]) == [[0, 64, "b"], [64, 1024, "d"]]


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(
    "words",
    ["8,2,1024,512", "8,2,1024,512 --ep 2 --format fp8_channel", "nemotron-3-nano --ep 16 --format nvfp4"],
)
def test_vllms_own_kernels_are_timed(run, tmp_path, words):
    text, errors = errors_by_series(run, tmp_path / "bench.json", *words.split(), "--tokens", "1", "64")
    assert "has no time" not in text, text
    assert errors["vLLM auto"] < 0.06 and errors["vLLM marlin"] < 0.01 and errors["vLLM bf16"] < 0.01
