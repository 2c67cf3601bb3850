"""`load_weight`: every writer's tensors, in every arrangement of files."""

import json

import pytest
import safetensors.torch
import torch

import fp8moe
import oracle
from checkpoints import BFLOAT16, EXPERTS, WRITERS, fused_layer, random_matrix, save

MODULE = "model.layers.0.self_attn.o_proj"


def assert_values(weight, values):
    """Exact, but for compressed-tensors' global scale, whose reciprocal is rounded to float32."""
    got = weight.double() if isinstance(weight, torch.Tensor) else oracle.values(weight.to("cpu"))
    is_nvfp4 = getattr(weight, "format", None) == "nvfp4"
    torch.testing.assert_close(got.cpu(), values, rtol=3e-7 if is_nvfp4 else 0, atol=0)


def written(writer, shape=(256, 384), name=MODULE):
    return WRITERS.get(writer, BFLOAT16).module(name, random_matrix(*shape))


@pytest.mark.parametrize("shape", [(256, 384), (576, 192), (8, 32)], ids=["whole", "ragged", "one_block"])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer(tmp_path, writer, shape):
    tensors, values = written(writer, shape)
    weight = fp8moe.load_weight(save(tmp_path, tensors, WRITERS[writer].config()), MODULE)
    assert (weight.format, weight.shape) == (WRITERS[writer].format, shape)
    assert_values(weight, values)


@pytest.mark.parametrize("writer", ["autofp8", "block", "v4_block", "v4_fp4", "minimax", "modelopt_nvfp4"])
def test_the_tensors_decide_without_a_config(tmp_path, writer, any_device):
    tensors, values = written(writer)
    weight = fp8moe.load_weight(save(tmp_path, tensors, None), MODULE, device=any_device)
    assert (weight.format, weight.device.type) == (WRITERS[writer].format, any_device)
    assert_values(weight, values)


@pytest.mark.parametrize("index", [True, False])
def test_a_module_may_span_shards(tmp_path, index):
    tensors, values = written("modelopt_nvfp4")
    assert_values(fp8moe.load_weight(save(tmp_path, tensors, {}, 3, index=index), MODULE), values)


@pytest.mark.parametrize(
    "files",
    [
        ["model-00000-of-00001.safetensors", "model-00001-of-00001.safetensors"],
        ["model-1-of-2.safetensors", "model-2-of-2.safetensors"],
        ["weights.safetensors", "scales.safetensors"],
    ],
)
def test_other_names_of_shards(tmp_path, files):
    tensors, values = written("block")
    for file, (name, tensor) in zip(files, tensors.items(), strict=True):
        safetensors.torch.save_file({name: tensor}, tmp_path / file)
    assert_values(fp8moe.load_weight(tmp_path, MODULE), values)


def test_ways_to_name_the_checkpoint_and_the_module(tmp_path):
    tensors, values = written("block64")
    save(tmp_path, tensors, WRITERS["block64"].config())
    for path in (tmp_path, str(tmp_path), tmp_path / "model.safetensors"):
        for module in (MODULE, f"{MODULE}.weight"):
            assert_values(fp8moe.load_weight(path, module), values)


def test_one_file_saved_over_shards_wins(tmp_path):
    save(tmp_path, written("block")[0], {}, 2)
    tensors, values = written("block")
    assert_values(fp8moe.load_weight(save(tmp_path, tensors, {}), MODULE), values)


def test_files_beside_the_checkpoint_are_not_shards(tmp_path):
    tensors, values = written("block")
    save(tmp_path, tensors, {}, 2, index=False)
    safetensors.torch.save_file(written("block")[0], tmp_path / "consolidated.safetensors")
    assert_values(fp8moe.load_weight(tmp_path, MODULE), values)


@pytest.mark.parametrize(
    "place",
    [
        lambda settings: {"compression_config": settings},
        lambda settings: {"text_config": {"quantization_config": settings}},
        lambda settings: {"quantization_config": None, "text_config": {"quantization_config": settings}},
        lambda settings: {"quantization_config": settings, "text_config": {"quantization_config": None}},
        lambda settings: {"thinker_config": {"text_config": {"quantization_config": settings}}},
    ],
)
def test_the_block_size_is_found_wherever_the_config_has_it(tmp_path, place):
    tensors, values = written("block64")
    weight = fp8moe.load_weight(save(tmp_path, tensors, place(WRITERS["block64"].settings)), MODULE)
    assert weight.block == (64, 64)
    assert_values(weight, values)


def test_a_config_may_start_with_a_byte_order_mark(tmp_path):
    tensors, values = written("block64")
    (tmp_path / "config.json").write_text(json.dumps(WRITERS["block64"].config()), encoding="utf-8-sig")
    assert_values(fp8moe.load_weight(save(tmp_path, tensors, None), MODULE), values)


MIXED = {"a": "modelopt_nvfp4", "b": "modelopt_fp8", "c": "modelopt_mxfp8", "d": "modelopt_block", "e": "bfloat16"}
BY_MODULE = {name: {"quant_algo": WRITERS[MIXED[name]].settings["quant_algo"]} for name in "abcd"}
GROUPS_OF_32 = {"group_0": {"weights": {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32}}}


@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize(
    "settings",
    [
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": BY_MODULE, "config_groups": GROUPS_OF_32},
        {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["a*"]},
    ],
    ids=["right", "wrong"],
)
def test_each_module_has_its_own_format_whatever_the_config_says(tmp_path, file, settings):
    modules = {name: written(writer, name=name) for name, writer in MIXED.items()}
    save(tmp_path, {name: tensor for tensors, _ in modules.values() for name, tensor in tensors.items()}, {})
    older = {"producer": {"name": "modelopt"}, "quantization": settings}
    newer = {"quantization_config": {"quant_method": "modelopt", **settings}}
    (tmp_path / file).write_text(json.dumps(newer if file == "config.json" else older))
    for name, (_, values) in modules.items():
        assert_values(fp8moe.load_weight(tmp_path, name), values)
    assert fp8moe.load_weight(tmp_path, "e").dtype == torch.bfloat16


@pytest.mark.parametrize(
    "suffix", ["bias", "k_scale", "v_scale", "act_scale", "input_zero_point", "e_score_correction_bias", "tid2eid"]
)
def test_tensors_that_do_not_change_the_weight(tmp_path, suffix):
    tensors, values = written("autofp8")
    tensors[f"{MODULE}.{suffix}"] = torch.ones(256)
    assert_values(fp8moe.load_weight(save(tmp_path, tensors, {}), MODULE), values)


def test_a_zero_point_of_zero(tmp_path):
    tensors, values = written("modelopt_channel")
    tensors[f"{MODULE}.weight_zero_point"] = torch.zeros(256, 1).to(torch.float8_e4m3fn)
    assert_values(fp8moe.load_weight(save(tmp_path, tensors, {}), MODULE), values)


@pytest.mark.parametrize(
    ("writer", "suffix", "dtype"),
    [
        ("v4_fp4", "weight", torch.float4_e2m1fn_x2),
        ("v4_fp4", "scale", torch.uint8),
        ("v4_block", "scale", torch.uint8),
        ("modelopt_mxfp8", "weight_scale", torch.float8_e8m0fnu),
        ("modelopt_nvfp4", "weight_scale", torch.uint8),
    ],
)
def test_the_same_bytes_under_another_dtype(tmp_path, writer, suffix, dtype):
    tensors, values = written(writer)
    tensors[f"{MODULE}.{suffix}"] = tensors[f"{MODULE}.{suffix}"].view(dtype)
    assert_values(fp8moe.load_weight(save(tmp_path, tensors, WRITERS[writer].config()), MODULE), values)


@pytest.mark.parametrize(("suffix", "settings"), [("scale", {}), ("weight_scale", {"format": "dense"})])
def test_a_plain_weight_beside_a_scale_that_is_not_its_own(tmp_path, suffix, settings):
    tensors, values = written("bfloat16")
    tensors[f"{MODULE}.{suffix}"] = torch.full((1,), 3.0)
    assert_values(fp8moe.load_weight(save(tmp_path, tensors, {"quantization_config": settings}), MODULE), values)


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (256, 256), (384, 128)], ids=["H=2I", "H=I", "H=3I"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("writer", ["bfloat16", "block", "modelopt_channel", "modelopt_nvfp4"])
def test_fused_experts_come_output_major(tmp_path, writer, transposed, hidden, intermediate):
    layer = fused_layer(WRITERS.get(writer, BFLOAT16), 2, hidden, intermediate, transposed=transposed)
    save(tmp_path, layer.tensors, {})
    assert_values(fp8moe.load_weight(tmp_path, f"{EXPERTS}.gate_up_proj"), layer.w13)
    assert_values(fp8moe.load_weight(tmp_path, f"{EXPERTS}.down_proj"), layer.w2)


@pytest.mark.parametrize(
    ("writer", "arrange"),
    [
        ("modelopt_block", lambda scale: scale.transpose(1, 3)),
        ("modelopt_channel", lambda scale: scale[:, None, :]),
        ("modelopt_channel", lambda scale: scale[:, :, None]),
        ("modelopt_mxfp8", lambda scale: scale.mT),
    ],
)
def test_other_arrangements_of_a_transposed_weights_scales(tmp_path, writer, arrange):
    layer = fused_layer(WRITERS[writer], 2, 256, 256, transposed=True)
    tensors = {name: arrange(part) if name.endswith("scale") else part for name, part in layer.tensors.items()}
    assert_values(fp8moe.load_weight(save(tmp_path, tensors, {}), f"{EXPERTS}.down_proj"), layer.w2)


def test_block_scales_that_were_not_transposed_with_their_weight(tmp_path):
    layer = fused_layer(WRITERS["block"], 2, 384, 256, transposed=True)
    tensors = {name: part.mT if "scale" in name else part for name, part in layer.tensors.items()}
    assert_values(fp8moe.load_weight(save(tmp_path, tensors, {}), f"{EXPERTS}.down_proj"), layer.w2)


def test_a_config_may_name_a_preset_of_compressed_tensors(tmp_path):
    layer = fused_layer(WRITERS["block"])
    settings = {"quant_method": "compressed-tensors", "config_groups": {"FP8_BLOCK": ["Linear"]}}
    save(tmp_path, layer.tensors, {"quantization_config": settings})
    assert_values(fp8moe.load_weight(tmp_path, f"{EXPERTS}.down_proj"), layer.w2)


def test_a_square_plain_projection_beside_gpt_oss_blocks_is_transposed(tmp_path):
    packed, plain = fused_layer(WRITERS["gpt_oss"], 2, 64, 64), fused_layer(BFLOAT16, 2, 64, 64, transposed=True)
    tensors = {name: tensor for name, tensor in packed.tensors.items() if "gate_up" in name}
    save(tmp_path, tensors | {f"{EXPERTS}.down_proj": plain.tensors[f"{EXPERTS}.down_proj"]}, {})
    assert_values(fp8moe.load_weight(tmp_path, f"{EXPERTS}.gate_up_proj"), packed.w13)
    assert_values(fp8moe.load_weight(tmp_path, f"{EXPERTS}.down_proj"), plain.w2)


@pytest.mark.parametrize("writer", ["bfloat16", "modelopt_nvfp4"])
def test_the_result_is_not_tied_to_the_file(tmp_path, writer):
    tensors, values = written(writer)
    file = save(tmp_path, tensors, {}) / "model.safetensors"
    weight = fp8moe.load_weight(tmp_path, MODULE)
    with file.open("r+b") as opened:  # in place, where a mapping would see it
        opened.write(bytes(file.stat().st_size))
    assert_values(weight, values)
