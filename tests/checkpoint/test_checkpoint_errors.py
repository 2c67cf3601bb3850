"""A checkpoint that cannot be loaded gets an error that names the file, the tensor and the cause."""

import contextlib
import json
import pickle

import pytest
import torch

import fp8moe
from checkpoints import BFLOAT16, EXPERTS, INDEX, WRITERS, fused_layer, per_expert_layer, random_matrix, save

BLOCK = WRITERS["block"]
FILE, SECOND_SHARD = "model.safetensors", "model-00002-of-00002.safetensors"
UP = f"{EXPERTS}.1.up_proj"


@contextlib.contextmanager
def refused(*words):
    with pytest.raises(fp8moe.CheckpointError) as caught:
        yield
    assert all(word in str(caught.value) for word in words), caught.value


def load(folder, layer=0, **options):
    return fp8moe.load_experts(folder, layer, device="cpu", **options)


def assert_both_refuse(folder, *words):
    with refused(*words):
        fp8moe.load_weight(folder, UP)
    with refused(*words):
        load(folder, quantize="fp8_block")


def save_changed(folder, writer, changes, make=per_expert_layer, **config):
    """`changes` maps a tensor's name to a new tensor, to a function of the old one, or to None to remove it."""
    tensors = make(writer, 3, 256, 128).tensors
    for name, change in changes.items():
        if change is None:
            del tensors[name]
        else:
            tensors[name] = change(tensors[name]) if callable(change) else change
    return save(folder, tensors, writer.config(**config))


def save_two_shards(folder, index=True):
    return save(folder, per_expert_layer(BLOCK).tensors, BLOCK.config(), lambda name: int(UP in name), index=index)


@pytest.mark.parametrize(
    ("writer", "suffix", "named"),
    [
        ("autofp8", "weight_scale", "weight_scale"),
        ("block", "weight_scale_inv", "weight_scale_inv"),
        ("v4_fp4", "scale", "scale"),
        ("modelopt_nvfp4", "weight_scale", "weight_scale"),
        ("modelopt_nvfp4", "weight_scale_2", "weight_scale_2"),
        ("ct_nvfp4", "weight_global_scale", "weight_global_scale"),
    ],
)
def test_a_missing_scale(tmp_path, writer, suffix, named):
    assert_both_refuse(save_changed(tmp_path, WRITERS[writer], {f"{UP}.{suffix}": None}), FILE, UP, named, "missing")


@pytest.mark.parametrize(
    ("writer", "suffix", "change", "cause"),
    [
        ("block", "weight", None, "no weight"),
        ("block", "weight_scale_inv", torch.t, "[2, 1]"),
        ("block", "weight_scale_inv", lambda scale: scale[:, :1], "too small"),
        ("block", "weight_scale_inv", torch.Tensor.int, "int32"),
        ("block", "weight_scale", torch.ones(1), "unclear"),
        ("block", "weight_scale_2", torch.ones(1), "global scale"),
        ("block", "weight", lambda data: data.view(torch.float8_e5m2), "e5m2"),
        ("block", "weight", lambda data: data.view(torch.float8_e4m3fnuz), "e4m3fnuz"),
        ("block", "weight", lambda data: data.view(torch.int8), "INT8"),
        ("block", "weight", torch.flatten, "[N, K]"),
        ("block", "weight", torch.Tensor.bfloat16, "unclear if that was applied"),
        ("v4_block", "weight", torch.Tensor.bfloat16, "unclear if that was applied"),
        ("modelopt_channel", "weight_zero_point", torch.ones(128), "asymmetric"),
        ("modelopt_mxfp8", "weight_scale", lambda scale: scale[:, 1:], "[128, 7]"),
        ("modelopt_nvfp4", "weight_scale", lambda scale: scale[:, ::2], "[128, 8]"),
        ("modelopt_nvfp4", "weight_scale", torch.flatten, "a row of scales"),
        ("modelopt_nvfp4", "weight_scale_2", torch.ones(2), "one global scale"),
        ("modelopt_nvfp4", "pre_quant_scale", torch.ones(256), "pre_quant_scale"),
        ("bfloat16", "pre_quant_scale", torch.ones(256), "pre_quant_scale"),
        ("bfloat16", "input_quantizer._pre_quant_scale", torch.ones(256), "pre_quant_scale"),
        ("bfloat16", "input_rotation", torch.ones(32, 32), "input_rotation"),
        ("modelopt_fp8", "weight_quantizer.scale", torch.ones(()), "unclear which is meant"),
    ],
)
def test_tensors_that_make_no_format(tmp_path, writer, suffix, change, cause):
    save_changed(tmp_path, WRITERS.get(writer, BFLOAT16), {f"{UP}.{suffix}": change})
    assert_both_refuse(tmp_path, FILE, UP, cause)


def test_the_block_size_is_never_guessed_from_the_grid(tmp_path):
    tensors, _ = BLOCK.module(UP, random_matrix(192, 192))
    with refused(FILE, UP, "96x96", "not supported"):
        fp8moe.load_weight(save(tmp_path, tensors, {"quantization_config": {"weight_block_size": [96, 96]}}), UP)
    with refused(FILE, UP, "[3, 3] for 64x64"):
        fp8moe.load_weight(save(tmp_path, tensors, WRITERS["block64"].config()), UP)


@pytest.mark.parametrize(
    ("settings", "data", "scale"),
    [
        ({"quant_method": "quark"}, ("weight", torch.int32), "weight_scale"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, ("weight", torch.uint8), "weight_scale"),
    ],
)
def test_int4_from_other_writers(tmp_path, settings, data, scale):
    parts = {data[0]: torch.zeros(32, 128, dtype=data[1]), scale: torch.ones(2, 128).half()}
    modules = [f"{EXPERTS}.{expert}.{role}_proj" for expert in range(2) for role in ("gate", "up", "down")]
    tensors = {f"{module}.{suffix}": tensor for module in modules for suffix, tensor in parts.items()}
    save(tmp_path, tensors, {"quantization_config": settings})
    assert_both_refuse(tmp_path, FILE, data[0], "INT4", settings["quant_method"])


def test_a_missing_shard(tmp_path):
    (save_two_shards(tmp_path) / SECOND_SHARD).unlink()
    assert_both_refuse(tmp_path, SECOND_SHARD, UP, "missing")
    (tmp_path / INDEX).unlink()
    assert_both_refuse(tmp_path, SECOND_SHARD, "missing")


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-1], ["truncated", f"{UP}.weight"]),
        (lambda content: content[:40], ["truncated", "header"]),
        (lambda content: b"", ["truncated"]),
        (lambda content: content[:12] + bytes(20) + content[32:], ["header is damaged"]),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
        (lambda content: b"<html>not found</html>", ["not in the safetensors format"]),
    ],
)
def test_a_damaged_shard(tmp_path, damage, words, index):
    file = save_two_shards(tmp_path, index) / SECOND_SHARD
    file.write_bytes(damage(file.read_bytes()))
    assert_both_refuse(tmp_path, SECOND_SHARD, *words)


def test_an_index_that_points_to_the_wrong_shard(tmp_path):
    index = save_two_shards(tmp_path) / INDEX
    index.write_text(index.read_text().replace("00002-of", "00001-of"))
    assert_both_refuse(tmp_path, "model-00001", UP, "does not hold it")


def test_biases_that_the_index_leaves_out(tmp_path):
    index = save(tmp_path, fused_layer(BLOCK, biases=True).tensors, BLOCK.config(), 2) / INDEX
    listed = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": {name: listed[name] for name in listed if "bias" not in name}}))
    with refused(".safetensors", "_proj_bias", "does not list it"):
        load(tmp_path)


def test_a_tensor_in_two_files(tmp_path):
    file = save_changed(tmp_path, BLOCK, {}) / FILE
    (tmp_path / "a.safetensors").write_bytes(file.read_bytes())
    file.rename(tmp_path / "b.safetensors")
    assert_both_refuse(tmp_path, "a.safetensors", "b.safetensors", EXPERTS, "holds it too")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", '{"hidden_act": ', "not valid JSON"),
        ("config.json", "[]", "JSON object"),
        ("config.json", '{"quantization_config": "fp8"}', "malformed"),
        ("config.json", '{"quantization_config": {"weight_block_size": [128]}}', "malformed"),
        ("hf_quant_config.json", "", "not valid JSON"),
        (INDEX, "{}", "weight_map"),
    ],
)
def test_a_damaged_json_file(tmp_path, file, content, cause):
    (save_two_shards(tmp_path) / file).write_text(content)
    assert_both_refuse(tmp_path, file, cause)


def test_rotated_activations(tmp_path):
    settings = {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}
    assert_both_refuse(save_changed(tmp_path, BLOCK, {}, quantization_config=settings), "config.json", "rotates")


def test_nothing_is_unpickled(tmp_path):
    class LeavesAMark:
        def __reduce__(self):
            return open, (str(tmp_path / "mark"), "w")

    file = tmp_path / "pytorch_model.bin"
    file.write_bytes(pickle.dumps(LeavesAMark()))
    assert_both_refuse(tmp_path, str(tmp_path), "never read")
    assert_both_refuse(file, file.name, "not in the safetensors format")
    assert not (tmp_path / "mark").exists()


def test_a_path_that_does_not_exist(tmp_path):
    for path in (tmp_path / "absent", str(tmp_path / "absent")):
        assert_both_refuse(path, "absent", "no such folder")


def test_an_unknown_module_gets_a_suggestion(tmp_path):
    with refused(str(tmp_path), "no such module", f"did you mean {UP}?"):
        fp8moe.load_weight(save_changed(tmp_path, BLOCK, {}), UP.replace("layers", "layer"))


def test_unknown_and_ambiguous_layers(tmp_path):
    tensors, _ = BLOCK.module("model.layers.0.mlp.up_proj", random_matrix(32, 32))
    with refused(str(tmp_path), "no routed experts"):
        load(save(tmp_path, tensors, {}))
    for part in ("thinker", "talker"):
        tensors |= fused_layer(BLOCK, name=f"{part}.layers.1.mlp.experts").tensors
    with refused("layer 0 has no routed experts; expected 1"):
        load(save(tmp_path, tensors, {}))
    with refused("talker.layers.1", "thinker.layers.1", "pass one of these names"):
        load(tmp_path, 1)


@pytest.mark.parametrize(
    ("removed", "config", "words"),
    [
        (f"{UP}.", {}, [f"{UP}.weight", "missing"]),
        (f"{EXPERTS}.0.", {}, [f"{EXPERTS}.0.gate_proj.weight", "missing"]),
        *((f"{EXPERTS}.2.", {key: 3}, [f"{EXPERTS}.2.", "missing"]) for key in ("num_experts", "n_routed_experts")),
        ("down_proj", {}, [EXPERTS, "only found gate, up"]),
        ("gate_proj", {}, [EXPERTS, "no gate projection"]),
        ("nothing", {"num_local_experts": 2}, [EXPERTS, "3 experts", "num_local_experts is 2"]),
        ("nothing", {"hidden_act": "relu2"}, [EXPERTS, "has a gate projection"]),
        (f"{UP}.bias", {}, [UP, "bias is missing"]),
        ("up_proj.bias", {}, [EXPERTS, "only one of gate and up has a bias"]),
    ],
)
def test_parts_missing_from_a_layer(tmp_path, removed, config, words):
    tensors = per_expert_layer(BLOCK, biases=True).tensors
    save(tmp_path, {name: tensor for name, tensor in tensors.items() if removed not in name}, BLOCK.config(**config))
    with refused(FILE, *words):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{UP}.weight": lambda data: data[:64]}, [UP, "expected [128, 256]"]),
        ({f"{UP}.weight_scale_inv": torch.tensor(0.5)}, [UP, "must share a format"]),
        ({f"{UP}.weight_scale_inv": lambda scale: scale * torch.nan}, [EXPERTS, "NaN", "expert 1"]),
        ({f"{UP}.weight": torch.Tensor.bfloat16, f"{UP}.weight_scale_inv": None}, [UP, "bfloat16", "quantize="]),
        ({f"{EXPERTS}.{e}.up_proj.bias": torch.ones(5) for e in range(3)}, ["up_proj.bias", "[128]"]),
        ({f"{EXPERTS}.{e}.up_proj.bias": torch.ones(128).int() for e in range(3)}, ["up_proj.bias", "int32"]),
        ({f"{EXPERTS}.1.w3.weight": torch.ones(128, 256)}, [UP, "w3", "unclear"]),
        ({f"{EXPERTS}.up_proj": torch.ones(3, 128, 256)}, [f"{EXPERTS}.up_proj", "unclear"]),
        ({f"{UP}.lora_A.weight": torch.ones(4, 256)}, [f"{UP}.lora_A.weight", "left out"]),
        ({f"{EXPERTS}.output_gain": torch.ones(3)}, ["output_gain", "left out"]),
        ({f"{EXPERTS}.post_expert_norm.weight": torch.ones(256)}, ["post_expert_norm.weight", "left out"]),
        (
            {f"{EXPERTS}.0.down_proj.weight": torch.ones(4), f"{EXPERTS}.0.down_proj.weight_scale_inv": None},
            ["0.down_proj.weight", "expected a matrix"],
        ),
    ],
)
def test_experts_that_make_no_layer(tmp_path, changes, words):
    with refused(FILE, *words):
        load(save_changed(tmp_path, BLOCK, changes))


@pytest.mark.parametrize(
    ("writer", "changes", "cause"),
    [
        (BFLOAT16, {f"{EXPERTS}.down_proj": lambda data: data[:2]}, "gate_up_proj: it has 3 matrices"),
        (BFLOAT16, {f"{EXPERTS}.down_proj": lambda data: data[0, 0, 0]}, "one matrix for each expert"),
        (WRITERS["autofp8"], {f"{EXPERTS}.down_proj_weight_scale": torch.ones(3, 2)}, "two scales"),
    ],
)
def test_fused_tensors_that_make_no_layer(tmp_path, writer, changes, cause):
    with refused(FILE, f"{EXPERTS}.down_proj", cause):
        load(save_changed(tmp_path, writer, changes, fused_layer), quantize="mxfp8")


def test_two_ragged_grids_joined_are_not_read_as_one(tmp_path):
    tensors = fused_layer(BLOCK, 3, 256, 192).tensors | {f"{EXPERTS}.gate_up_proj_scale_inv": torch.ones(3, 4, 2)}
    with refused(FILE, "gate_up_proj_scale_inv", "[3, 3, 2]"):
        load(save(tmp_path, tensors, BLOCK.config()))


def test_no_qtensor_holds_two_global_scales(tmp_path):
    changes = {f"{EXPERTS}.gate_up_proj_weight_scale_2": torch.ones(3, 2)}
    with refused(FILE, "gate_up_proj", "a global scale each"):
        folder = save_changed(tmp_path, WRITERS["modelopt_nvfp4"], changes, fused_layer)
        fp8moe.load_weight(folder, f"{EXPERTS}.gate_up_proj")


def test_a_projection_that_the_format_cannot_hold(tmp_path):
    with refused(FILE, "down_proj", "cannot be quantized to nvfp4"):
        load(save(tmp_path, per_expert_layer(BFLOAT16, 2, 32, 33).tensors, {}), quantize="nvfp4")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layer": 0.0}, TypeError, "layer"),
        ({"tp": 2}, TypeError, "tp: expected the pair"),
        ({"tp": (2, 2)}, ValueError, "rank of tp"),
        ({"ep": (-1, 2)}, ValueError, "rank of ep"),
        ({"ep": (0, 0)}, ValueError, "size of ep"),
        ({"ep": (0, 4)}, ValueError, "3 experts"),
        ({"tp": (0, 129)}, ValueError, "at most 128"),
        ({"quantize": "int8"}, ValueError, "quantize"),
        ({"backend": "sm70"}, ValueError, "backend"),
        ({"weights_only": True}, TypeError, "weights_only"),
    ],
)
def test_wrong_arguments(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        load(save_changed(tmp_path, BLOCK, {}), **options)
