"""`fp8moe inspect`."""

import pytest
import torch

import checkpoints
import fp8moe
from checkpoints import BFLOAT16, EXPERTS, WRITERS, per_expert_layer, random_matrix, save
from fp8moe.checkpoint.files import Files
from int4_checkpoints import INT4_WRITERS, gptq, pack_quantized

Q_PROJ, ROUTER = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.gate"


def written(folder, writer, attention=None, router=BFLOAT16, without=(), shards=1, **layer):
    tensors = per_expert_layer(writer, **layer).tensors
    tensors |= (attention or writer).module(Q_PROJ, random_matrix(128, 256))[0]
    tensors |= router.module(ROUTER, random_matrix(3, 256))[0]
    return str(save(folder, {name: tensors[name] for name in tensors if name not in without}, writer.config(), shards))


def test_formats_and_sizes_by_module_from_the_headers_alone(tmp_path, run, monkeypatch):
    monkeypatch.delattr(Files, "view")
    status, text, rows = run("inspect", written(tmp_path, WRITERS["block"]), "--gpu", "H100")
    assert status == 0 and "Problems: none" in text and "Notes: none" in text
    assert [f"`{EXPERTS}.{{0-2}}.up_proj`", "3", "fp8_block 128x128", "[128, 256]", "98.3 kB", ""] in rows
    assert [f"`{Q_PROJ}`", "1", "fp8_block 128x128", "[128, 256]", "32.8 kB", "sm90, FP8 activations"] in rows
    assert [f"`{ROUTER}`", "1", "bfloat16", "[3, 256]", "1.5 kB", ""] in rows
    assert rows[-1] == [f"`{EXPERTS}`", "3", "256", "128", "silu", "128 on 1", "295.0 kB", "sm90, FP8 activations"]


@pytest.mark.parametrize(
    ("writer", "options", "backend"),
    [
        ("block", ["--gpu", "a100"], "sm80, weight-only"),
        ("block", ["--gpu", "sm_90a", "--weight-only"], "sm90, weight-only"),
        ("block", ["--gpu", "8.9"], "triton, FP8 activations"),
        ("modelopt_mxfp8", ["--gpu", "B200"], "triton, FP8 activations"),
        ("modelopt_nvfp4", ["--gpu", "H200"], "sm90, weight-only"),
        ("modelopt_nvfp4", ["--gpu", "RTX 5090"], "sm80, weight-only"),
    ],
)
def test_the_back_end_of_a_named_gpu(tmp_path, run, writer, options, backend):
    status, _, rows = run("inspect", written(tmp_path, WRITERS[writer]), *options)
    assert status == 0 and rows[-1][-1] == backend


def test_a_gpu_that_is_too_old_is_a_problem(tmp_path, run):
    status, text, rows = run("inspect", written(tmp_path, WRITERS["block"]), "--gpu", "T4")
    assert status == 1 and rows[-1][-1] == "none" and "this is T4 (capability 7.5)" in text.partition("Problems:")[2]
    assert "meta" not in text.partition("Problems:")[2]


def test_the_ranks_shares(tmp_path, run):
    folder = written(tmp_path, WRITERS["block"], intermediate=1408)
    assert run("inspect", folder, "--tp", "4")[2][-1][5] == "384 on 3, 256 on 1"


def test_what_the_config_does_not_say_is_noted(tmp_path, run):
    folder = written(tmp_path, WRITERS["modelopt_nvfp4"], attention=BFLOAT16, router=WRITERS["modelopt_fp8"])
    status, text, _ = run("inspect", folder)
    assert status == 0 and f"{Q_PROJ}: the config says nvfp4, but it is bfloat16" in text
    assert f"{ROUTER}: a quantized router" in text and "static scales are ignored" in text


def test_every_problem_is_listed(tmp_path, run):
    missing = [f"{name}.weight_scale_inv" for name in (Q_PROJ, f"{EXPERTS}.0.up_proj", f"{EXPERTS}.1.up_proj")]
    folder = written(tmp_path, WRITERS["block"], without=missing, shards=lambda name: "down_proj" in name)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    status, text, _ = run("inspect", folder)
    problems = text.partition("Problems:")[2].strip().splitlines()
    assert status == 1 and len(problems) == 3
    assert "model-00002-of-00002.safetensors" in problems[0] and "the file is missing" in problems[0]
    assert "up_proj.weight" in problems[1] and "(and 1 like it)" in problems[1]
    assert f"{Q_PROJ}.weight" in problems[2] and "scale is missing" in problems[2]


@pytest.mark.parametrize(
    ("writer", "format"),
    [
        ("ct", "int4 g32"),
        ("ct_channel_asymmetric", "int4 per-row asymmetric"),
        ("awq", "int4 g128 asymmetric"),
        ("gptq", "int4 g128"),
        ("w4afp8", "int4 g128"),
    ],
)
def test_int4_from_the_headers_alone(tmp_path, run, monkeypatch, writer, format):
    monkeypatch.delattr(Files, "view")
    folder = written(tmp_path, INT4_WRITERS[writer], WRITERS["block"] if writer == "w4afp8" else None)
    status, text, rows = run("inspect", folder, "--tp", "3")
    assert status == 0 and "Problems: none" in text and "Notes: none" in text
    assert [f"`{EXPERTS}.{{0-2}}.up_proj`", "3", format, "[128, 256]"] in [row[:4] for row in rows]


@pytest.mark.parametrize(
    ("writer", "cause"),
    [(gptq(bits=8), "8-bit"), (gptq(16), "group size of 16"), (pack_quantized(actorder="group"), "act-order")],
)
def test_integers_that_are_not_supported_are_a_problem(tmp_path, run, writer, cause):
    status, text, _ = run("inspect", written(tmp_path, writer))
    assert status == 1 and cause in text.partition("Problems:")[2]


def test_fp8_under_an_unknown_name_is_a_problem(tmp_path, run):
    tensors = {"ffn.experts.mlp.v1": torch.ones(4, 4).to(checkpoints.E4M3), "ffn.experts.mlp.v1_scale": torch.ones(1)}
    status, text, _ = run("inspect", str(save(tmp_path, tensors, {})))
    assert status == 1 and "ffn.experts.mlp.v1: it is torch.float8_e4m3fn" in text


def test_names_stay_text(tmp_path, run):
    tensors = {"a|b`\x1b[2J.weight": torch.ones(2, 2)}
    _, text, _ = run("inspect", str(save(tmp_path, tensors, {"model_type": "<b>\n# x"})))
    assert "\x1b" not in text and "\n# x" not in text and "a|b" not in text


@pytest.mark.parametrize(
    ("config", "extra", "cause"),
    [
        ({"expert_clamp": 3}, {}, "expert_clamp may change"),
        ({"model_type": "muse_spark"}, {}, "normalized before the sum"),
        ({}, {f"{EXPERTS}.0.up_proj.bias": torch.ones(128)}, "its bias is missing"),
        ({}, {f"{EXPERTS}.gain": torch.ones(3)}, "would be left out"),
    ],
)
def test_what_stops_load_experts_is_a_problem(tmp_path, run, config, extra, cause):
    save(tmp_path, per_expert_layer(WRITERS["block"]).tensors | extra, WRITERS["block"].config(**config))
    status, text, _ = run("inspect", str(tmp_path))
    assert status == 1 and cause in text.partition("Problems:")[2]
    with pytest.raises(fp8moe.CheckpointError, match=cause):
        fp8moe.load_experts(tmp_path, 0, device="cpu")


def test_experts_under_unknown_names_are_a_problem(tmp_path, run):
    save(tmp_path, {"model.layers.0.ffn.stack": torch.ones(4, 8, 8)}, {"num_experts": 4})
    status, text, _ = run("inspect", str(tmp_path))
    assert status == 1 and "num_experts counts experts" in text


@pytest.mark.parametrize(
    ("changes", "config", "cause"),
    [
        ({"model.norm.weight": None}, {}, "model.norm.weight: the model needs this"),
        ({"model.norm.weight": torch.ones(3)}, {}, "the config makes it [256]"),
        ({}, {"moe_intermediate_size": 256}, "the config makes E, H and I"),
        ({"lm_head.weight": None}, {"architectures": None}, "lm_head.weight: the model needs this"),
        ({}, {"num_attention_heads": "two"}, "transformers refuses it"),
        ({}, {"rope_parameters": {"rope_type": "new"}}, "transformers refuses it"),
        ({}, {"num_hidden_layers": 2}, "no file holds model.layers.1"),
    ],
)
def test_what_stops_load_model_is_a_problem(tmp_path, run, monkeypatch, changes, config, cause):
    saved = pytest.importorskip("models").save_model(tmp_path, "qwen3_moe", WRITERS["block"], num_hidden_layers=1)
    monkeypatch.delattr(Files, "view")
    assert run("inspect", str(saved.folder))[0] == 0
    saved.edit(changes, **config)
    status, text, _ = run("inspect", str(saved.folder))
    assert status == 1 and cause in text.partition("Problems:")[2]
