"""vLLM's series in `fp8moe bench`."""

import json
from unittest import mock

import pytest
import torch

import stand_in_gpu
import vllm_layers
from fp8moe.benchmark import vllm_contender
from fp8moe.benchmark.shapes import Shape
from fp8moe.benchmark.workload import random_weights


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


def load_int4(monkeypatch, weights):
    """vLLM's own method loads it, and stops short of the kernels."""
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_wna16 as wna16,
    )

    monkeypatch.setattr(wna16, "select_wna16_moe_backend", lambda **_: (wna16.WNA16MoEBackend.MARLIN, None))
    monkeypatch.setattr(
        wna16.CompressedTensorsWNA16MoEMethod,
        "process_weights_after_loading",
        lambda method, _: vars(method).update(moe_kernel=mock.Mock(), moe_quant_config=mock.Mock()),
    )
    with vllm_contender.engine(weights.w2.device, 16):
        return vllm_contender.Vllm(weights, backend="marlin", quantized=True)._layer


@pytest.mark.parametrize("variant", ["int4", "int4-zp", "int4-g64", "int4-g128-zp", "int4-row", "int4-row-zp"])
@pytest.mark.parametrize("shape", [Shape(2, 2, 256, 128), Shape(2, 2, 128, 256, remote_experts=2)], ids=str)
def test_vllms_layer_holds_the_same_int4_values(monkeypatch, shape, variant):
    from compressed_tensors.compressors import unpack_from_int32

    weights = random_weights(shape, variant, torch.device(vllm_layers.DEVICE))
    held = dict(load_int4(monkeypatch, weights).named_parameters())
    for expert in range(shape.experts):
        for name, expected in zip(("w13", "w2"), weights.expert(expert), strict=True):
            scale = held[f"{name}_weight_scale"][expert]
            steps = unpack_from_int32(held[f"{name}_weight_packed"][expert], 4, expected.shape).float()
            steps = steps.view(*scale.shape, -1)
            if variant.endswith("-zp"):
                zero_point = unpack_from_int32(held[f"{name}_weight_zero_point"][expert], 4, scale.shape, packed_dim=0)
                steps -= zero_point[..., None]
            assert torch.equal((steps * scale[..., None]).flatten(1), expected)


def test_int4_whose_projections_have_different_groups_is_refused(monkeypatch):
    weights = random_weights(Shape(2, 1, 128, 48), "int4", torch.device(vllm_layers.DEVICE))
    with pytest.raises(ValueError, match="groups that divide both"):
        load_int4(monkeypatch, weights)


def test_humming_keeps_its_own_kernel_for_each_batch_size_and_no_other():
    ranges = [[0, 8, "a"], [8, 64, "b"], [64, 256, "c"], [256, 1024, "d"], [1024, 2**30, "e"]]
    assert vllm_contender.ranges_in_use(ranges, [64, 9, 257]) == [[0, 64, "b"], [64, 1024, "d"]]


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(
    "words",
    [
        "8,2,1024,512",
        "8,2,1024,512 --ep 2 --format fp8_channel",
        "8,2,1024,512 --format int4",
        "nemotron-3-nano --ep 16 --format nvfp4",
    ],
)
def test_vllms_own_kernels_are_timed(run, tmp_path, words):
    text, errors = errors_by_series(run, tmp_path / "bench.json", *words.split(), "--tokens", "1", "64")
    assert "has no time" not in text, text
    assert errors["vLLM auto"] < 0.06 and errors["vLLM marlin"] < 0.01 and errors["vLLM bf16"] < 0.01
