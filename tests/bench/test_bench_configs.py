"""`fp8moe bench` on a model's config."""

import json

import pytest
import torch

import checkpoints
from fp8moe import CheckpointError, cli
from fp8moe.benchmark.configs import format_of, read_config, shape_of
from fp8moe.benchmark.shapes import Shape

SIZES = {"num_experts": 16, "num_experts_per_tok": 2, "hidden_size": 256, "moe_intermediate_size": 64}
SHAPE = Shape(16, 2, 256, 64)


@pytest.fixture
def config_of(tmp_path):
    def write(values):
        (tmp_path / "config.json").write_text(json.dumps(values))
        return read_config(str(tmp_path))

    return write


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "glm4_moe", "ernie4_5_moe", "nemotron_h"]
)
def test_the_shape_is_that_of_the_models_own_experts(tmp_path, model_type):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    config = transformers.CONFIG_MAPPING[model_type]()
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    shape = shape_of(read_config(str(tmp_path)))
    assert sorted(experts.down_proj.shape) == sorted([shape.experts, shape.hidden, shape.intermediate])
    assert shape.gated == hasattr(experts, "gate_up_proj") and shape.top_k == config.num_experts_per_tok


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_any_name_and_encoding_needs_no_weights_beside_it(tmp_path, encoding):
    path = tmp_path / "config (1).json"
    path.write_text(json.dumps(SIZES, indent=2), encoding, newline="\r\n")
    assert shape_of(read_config(str(path))) == SHAPE


@pytest.mark.parametrize(
    "values",
    [
        SIZES | {"intermediate_size": 1024, "top_k": 50},
        {"hidden_size": 1152, "text_config": SIZES},
        SIZES | {"num_experts_per_tok": None, "moe_topk": [2, 2, 2]},
        SIZES | {"hidden_size": 4096, "moe_latent_size": 256},
    ],
    ids=["dense-layers-too", "nested", "one-a-layer", "latent"],
)
def test_other_sizes_are_not_taken_for_the_experts(config_of, values):
    assert shape_of(config_of(values)) == SHAPE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": None}, "does not give the number of experts"),
        ({"num_experts_per_tok": [2, 4]}, r"num_experts_per_tok: expected one positive integer, got \[2, 4\]"),
        ({"hidden_size": "256"}, "hidden_size: expected one positive integer"),
    ],
)
def test_missing_or_ambiguous_sizes_are_named(config_of, changes, message):
    with pytest.raises(CheckpointError, match=f"config.json.*{message}.*E,k,H,I"):
        shape_of(config_of(SIZES | changes))


@pytest.mark.parametrize("writer", checkpoints.WRITERS)
def test_the_format_is_the_writers(config_of, writer):
    values = checkpoints.WRITERS[writer].config(**({"expert_dtype": "fp4"} if writer == "v4_fp4" else {}))
    assert format_of(config_of(values)) == checkpoints.WRITERS[writer].format


def test_a_mixed_export_has_its_experts_format(config_of):
    layers = {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}, "model.layers.0.q_proj": {"quant_algo": "FP8"}}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert format_of(config_of({"quantization_config": settings})) == "nvfp4"


@pytest.mark.parametrize(
    ("settings", "variant"),
    [
        ({"quant_method": "awq", "group_size": 64, "zero_point": True}, "int4-g64-zp"),
        ({"quant_method": "gptq", "group_size": 32, "sym": True}, "int4"),
        ({"quant_method": "gptq", "group_size": -1, "sym": True}, "int4-row"),
        ({"quant_method": "w4afp8"}, "int4-g128"),
    ],
)
def test_int4_is_timed_with_the_configs_groups_and_zero_points(config_of, settings, variant):
    assert format_of(config_of({"quantization_config": settings})) == variant


def test_other_integers_need_a_format(config_of, capsys, tmp_path):
    config_of(SIZES | {"quantization_config": {"quant_method": "gptq", "bits": 8}})
    assert cli.main(["bench", str(tmp_path), "--gpu", "A100"]) == 1
    assert "the experts in INT8; choose a format to time with --format" in capsys.readouterr().err
    assert cli.main(["bench", str(tmp_path), "--gpu", "A100", "--format", "nvfp4"]) == 0


def test_the_config_is_never_overwritten(config_of, tmp_path):
    config_of(SIZES)
    assert cli.main(["bench", str(tmp_path), "--gpu", "A100", "--json", str(tmp_path / "config.json")]) == 1
    assert json.loads((tmp_path / "config.json").read_text()) == SIZES
