"""Integer checkpoints that `int4` cannot hold get an error that names the reason."""

import json

import pytest
import torch

import fp8moe
from checkpoints import EXPERTS, WRITERS, per_expert_layer, random_matrix, save
from int4_checkpoints import INT4_WRITERS, awq, gptq, pack_quantized

UP = f"{EXPERTS}.1.up_proj"
SHUFFLED = torch.arange(256, dtype=torch.int32) % 2


def assert_refused(folder, writer, cause, changes=None, hidden=256, config=None):
    """`changes` maps a suffix of one module to a new tensor, to a function of the old one, or to None."""
    tensors = per_expert_layer(writer, 2, hidden, 128).tensors
    for suffix, change in (changes or {}).items():
        old = tensors.pop(f"{UP}.{suffix}", None)
        if change is not None:
            tensors[f"{UP}.{suffix}"] = change(old) if callable(change) else change
    save(folder, tensors, writer.config() if config is None else config)
    with pytest.raises(fp8moe.CheckpointError, match=cause):
        fp8moe.load_weight(folder, UP)
    with pytest.raises(fp8moe.CheckpointError, match=cause):
        fp8moe.load_experts(folder, 0, device="cpu", tp=(1, 2))


def doubled(axis):
    return lambda tensor: torch.cat([tensor, tensor], axis)


@pytest.mark.parametrize(
    ("writer", "changes"),
    [
        (gptq(desc_act=True), {"g_idx": SHUFFLED}),
        (gptq(), {"g_idx": SHUFFLED}),
        (gptq(desc_act=True), {"g_idx": None}),
        (pack_quantized(128), {"weight_g_idx": SHUFFLED}),
        (pack_quantized(128, actorder="group"), {}),
    ],
)
def test_grouped_act_order(tmp_path, writer, changes):
    assert_refused(tmp_path, writer, "act-order .*desc_act.*actorder: group.* not supported", changes)


@pytest.mark.parametrize(
    ("writer", "changes", "bits"),
    [
        (gptq(bits=3), {}, 3),
        (awq(bits=8), {}, 8),
        (pack_quantized(num_bits=2), {}, 2),
        (gptq(dynamic={".*up_proj": {"bits": 8}}), {"qweight": doubled(0), "qzeros": doubled(1)}, 8),
        (awq(), {"qweight": doubled(1), "qzeros": doubled(1)}, 8),
    ],
)
def test_other_bit_widths(tmp_path, writer, changes, bits):
    assert_refused(tmp_path, writer, f"{bits}-bit integers .*not supported", changes)


@pytest.mark.parametrize(("narrow", "wide"), [(32, 32), (128, 64), (-1, -1)])
def test_8_bits_beside_4_never_pass_for_twice_the_columns(tmp_path, narrow, wide):
    config = pack_quantized(narrow).config()
    groups = config["quantization_config"]["config_groups"]
    groups["group_1"] = pack_quantized(wide, num_bits=8).settings["config_groups"]["group_0"]
    tensors, _ = pack_quantized(wide).module(UP, random_matrix(8, 256))
    tensors[f"{UP}.weight_packed"] = doubled(1)(tensors[f"{UP}.weight_packed"])
    others, values = pack_quantized(narrow).module("other", random_matrix(8, 256))
    save(tmp_path, tensors | others, config)
    with pytest.raises(fp8moe.CheckpointError, match="8-bit integers"):
        fp8moe.load_weight(tmp_path, UP)
    assert torch.equal(fp8moe.load_weight(tmp_path, "other").dequantize(), values.float())


@pytest.mark.parametrize("make", [pack_quantized, awq, gptq])
@pytest.mark.parametrize(("hidden", "size"), [(256, 16), (192, 96), (512, 256)])
def test_other_group_sizes(tmp_path, make, hidden, size):
    assert_refused(tmp_path, make(size), f"group size of {size} is not supported", hidden=hidden)


@pytest.mark.parametrize(
    ("writer", "cause"),
    [
        (awq(version="GEMV"), "packed as gemv"),
        (awq(version="marlin"), "packed as marlin"),
        (awq(backend="llm-awq"), "packed as llm-awq"),
        (gptq(checkpoint_format="bitblas"), "packed as bitblas"),
        (gptq(is_marlin_format=True), "packed as marlin"),
        (gptq(format="gptq", checkpoint_format="gptq_v2"), "both gptq and gptq_v2"),
        (gptq(rotation="hadamard"), "hadamard rotation"),
        (gptq(quant_method="auto-round"), "only INT4 is supported, where .* the config says auto-round"),
        (gptq(bits="four"), "malformed"),
    ],
)
def test_other_packings(tmp_path, writer, cause):
    assert_refused(tmp_path, writer, cause)


def test_compressed_tensors_repacked_for_marlin(tmp_path):
    config = pack_quantized().config()
    config["quantization_config"]["format"] = "marlin-24"
    assert_refused(tmp_path, pack_quantized(), "packed as marlin-24", config=config)


def test_two_files_that_name_different_versions(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "checkpoint_format": "gptq_v2"}))
    assert_refused(tmp_path, gptq(checkpoint_format="gptq"), "both gptq and gptq_v2")


@pytest.mark.parametrize("name", ["awq", "gptq", "w4afp8"])
def test_the_packing_is_never_guessed(tmp_path, name):
    assert_refused(tmp_path, INT4_WRITERS[name], "only INT4 is supported, where the config says", config={})


def test_zero_points_that_autogptq_overwrote(tmp_path):
    writer, matrix = gptq(128, False, "overwritten"), random_matrix(128, 256)
    matrix[3] = matrix[3].abs()
    assert_refused(tmp_path, writer, "qzeros: .*overwrote", writer.write(matrix)[0])


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("ct", {"weight_scale": None}, "weight_scale is missing"),
        ("ct", {"weight_scale": torch.ones(1)}, "one for each row or group"),
        ("ct", {"weight_scale": torch.ones(1, 2)}, "one for each row or group"),
        ("ct", {"weight_scale": lambda scale: scale[:, 1:]}, "fits no group size"),
        ("ct", {"weight_scale": torch.Tensor.int}, "needs floats"),
        ("ct", {"weight_shape": torch.tensor([128, 128])}, r"it says \[128, 128\]"),
        ("ct", {"weight_packed": torch.flatten}, "expected a packed matrix"),
        ("ct", {"weight_global_scale": torch.ones(1)}, "no part of a supported format"),
        ("ct_asymmetric", {"weight_zero_point": None}, "weight_zero_point is missing"),
        ("ct_asymmetric", {"weight_zero_point": torch.t}, r"expected INT4 packed in torch.int32 \[16, 2\]"),
        ("awq", {"qzeros": None}, "qzeros is missing"),
        ("awq", {"qzeros": torch.Tensor.half}, r"expected INT4 packed in torch.int32 \[2, 16\]"),
        ("awq", {"g_idx": SHUFFLED}, "no part of a supported format"),
        ("awq", {"qweight": torch.t}, "one for each row or group"),
        ("awq", {"qweight": torch.Tensor.short}, "torch.int16"),
        ("gptq", {"qzeros": torch.zeros_like}, "says symmetric.* all of these are 1"),
        ("gptq", {"g_idx": lambda groups: groups[1:]}, "a group for each of 256 columns"),
        ("w4afp8", {"pre_quant_scale": torch.ones(256)}, "pre_quant_scale"),
    ],
)
def test_tensors_that_do_not_fit_together(tmp_path, name, changes, cause):
    assert_refused(tmp_path, INT4_WRITERS[name], cause, changes)


def test_fp8_takes_no_tensor_of_integers(tmp_path):
    assert_refused(tmp_path, WRITERS["block"], "no part of a supported format", {"g_idx": SHUFFLED})
