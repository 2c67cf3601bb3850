"""`load_model` on what families publish, where that is not what transformers saves or computes."""

import json
import re

import pytest
import safetensors.torch
import torch

import architectures
import fp8moe
import oracle
from architectures import logits_of, random_model
from checkpoints import E4M3, WRITERS, save
from fp8moe import CheckpointError, nn

pytestmark = pytest.mark.filterwarnings("error:fp8moe.*no place for")


def plain(folder, model_type):
    """The model in float32, and its tensors and config as transformers saves them."""
    exact = random_model(model_type)
    exact.save_pretrained(folder / "plain")
    config = json.loads((folder / "plain" / "config.json").read_text())
    return exact, safetensors.torch.load_file(folder / "plain" / "model.safetensors"), config


def load(folder, tensors, config, **options):
    return fp8moe.load_model(save(folder / "model", tensors, config), device="cpu", **{"quantize": "mxfp8"} | options)


def assert_same_logits(model, exact):
    assert any(isinstance(module, nn.MoE) for module in model.modules())
    expected = logits_of(exact)
    assert (logits_of(model) - expected).norm() < 0.03 * expected.norm()


def renamed(tensors, old, new):
    assert any(re.search(old, name) for name in tensors)
    return {re.sub(old, new, name): tensor for name, tensor in tensors.items()}


def one_by_one(tensors, stem, writer=WRITERS["block"]):
    """Fused experts as a quantized matrix for each role, under `stem` in place of their `experts`."""
    result = {}
    for name, tensor in tensors.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            result[name] = tensor
            continue
        roles = ("gate", "up") if "gate_up" in name else ("down",)
        for expert, matrix in enumerate(tensor):
            for role, part in zip(roles, matrix.chunk(len(roles)), strict=True):
                result |= writer.module(f"{name.rpartition('experts')[0]}{stem}.{expert}.{role}_proj", part)[0]
    return result


@pytest.mark.parametrize("prefix", ["language_model.model.layers", "language_model.layers"])
def test_kimi_k25_under_its_publishers_names(tmp_path, prefix):
    exact, tensors, config = plain(tmp_path, "kimi_k25")
    tensors = renamed(tensors, r"language_model\.model\.(blocks|layers)", prefix)
    config["text_config"] |= {"model_type": "kimi_k2", **WRITERS["block"].config()}
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    assert_same_logits(load(tmp_path, tensors, config), exact)
    del config["model_type"]
    assert_same_logits(load(tmp_path, tensors, config), exact)


def test_a_stored_head_is_never_replaced_by_the_embedding(tmp_path):
    exact, tensors, config = plain(tmp_path, "kimi_k25")
    exact.lm_head.weight = torch.nn.Parameter(torch.randn_like(exact.lm_head.weight).bfloat16().float())
    del config["tie_word_embeddings"]  # which then defaults to true
    assert_same_logits(
        load(tmp_path, tensors | {"language_model.lm_head.weight": exact.lm_head.weight.data}, config), exact
    )


def test_longcat_has_no_model_type_and_no_tensors_for_its_identity_experts(tmp_path):
    exact, tensors, config = plain(tmp_path, "longcat_flash")
    tensors = {name: tensor for name, tensor in tensors.items() if not re.search(r"experts\.[45]\.", name)}
    config = {key: value for key, value in config.items() if key not in ("model_type", "num_hidden_layers")}
    assert_same_logits(load(tmp_path, tensors, config), exact)
    expected = logits_of(exact)
    assert (logits_of(load(tmp_path, tensors, config, ignore="experts")) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("stem", [None, "moe", "moe.experts"])
def test_gemma4_under_moe(tmp_path, stem):
    exact, tensors, config = plain(tmp_path, "gemma4_text")
    tensors = one_by_one(tensors, stem) if stem else renamed(tensors, r"\.experts\.", ".moe.")
    assert_same_logits(load(tmp_path, renamed(tensors, r"router\.per_expert", "moe.per_expert"), config), exact)


def test_diffusion_gemmas_encoder_shares_the_decoders_packed_weights(tmp_path):
    exact, tensors, config = plain(tmp_path, "diffusion_gemma")
    model = load(tmp_path, one_by_one(tensors, "experts"), config)
    assert_same_logits(model, exact)
    encoder, decoder = model.model.encoder.language_model.layers[0], model.model.decoder.layers[0]
    assert encoder.experts is decoder.experts and isinstance(encoder.self_attn.q_proj, nn.Linear)


def test_qwens_sharded_ngram_table_in_fp8(tmp_path):
    exact, tensors, config = plain(tmp_path, "qwen4_exp_text")
    shards = [name for name in tensors if ".shard_" in name]
    assert len(shards) == 3
    [table] = (parameter for name, parameter in exact.named_parameters() if "ngram_embedding" in name)
    table.data = table.data.to(E4M3).float() * 8
    tensors |= {name: tensors[name].to(E4M3) for name in shards}
    tensors[shards[0].partition("shard_")[0] + "weight_scale"] = torch.tensor([8.0]).bfloat16()
    assert_same_logits(load(tmp_path, tensors, config), exact)
    del tensors[shards[1]]
    with pytest.raises(CheckpointError, match="its pieces have"):
        load(tmp_path, tensors, config)


@pytest.mark.parametrize(
    "model_type", ["minimax_m2", "lfm2_moe", "afmoe", "step3p7", "inkling_text", "zaya", "laguna", "gpt_oss"]
)
def test_a_float32_selection_bias_stays_float32(tmp_path, model_type):
    exact = random_model(model_type)
    pattern = r"(ion|ert)_bias|_biases|router\.bias"
    biases = {name: each for name, each in exact.state_dict().items() if re.search(pattern, name)}
    for bias in biases.values():
        bias.copy_(8 + torch.rand_like(bias) / 64)
    exact.save_pretrained(tmp_path)
    model = fp8moe.load_model(tmp_path, device="cpu", quantize="mxfp8")
    loaded = dict(model.named_parameters()) | dict(model.named_buffers())
    assert biases and all(torch.equal(loaded[name], bias) for name, bias in biases.items())
    assert logits_of(model).isfinite().all()


@pytest.mark.parametrize(
    ("model_type", "setting"), [("exaone_moe", {"swiglu_limits": [0.25, 0.5]}), ("cohere2_moe", {"swiglu_limit": 0.25})]
)
def test_a_limit_that_transformers_drops_holds_in_every_mlp(tmp_path, model_type, setting):
    exact, tensors, config = plain(tmp_path, model_type)
    unlimited = logits_of(exact)
    exact.set_experts_implementation("batched_mm")
    for layer, limit in zip(
        exact.model.layers, setting.get("swiglu_limits", [0.25] * architectures.LAYERS), strict=True
    ):
        formula = fp8moe.Activation("silu", limit=limit)
        layer.mlp.experts._apply_gate = lambda both, formula=formula: oracle.activate(both, formula)
        for name, module in layer.mlp.named_modules():
            if name.endswith(("gate_proj", "up_proj")):
                bounds = (-limit if name.endswith("up_proj") else None, limit)
                module.register_forward_hook(lambda _, __, y, bounds=bounds: y.clamp(*bounds))
    assert (logits_of(exact) - unlimited).norm() > 0.05 * unlimited.norm()
    assert_same_logits(load(tmp_path, tensors, config | setting), exact)
    with pytest.raises(CheckpointError, match="would drop its swiglu_limit"):
        load(tmp_path, tensors, config | setting, ignore="experts")


@pytest.mark.parametrize(
    ("model_type", "setting", "cause"),
    [
        ("nemotron_h", {"activation_clamp_value": 3.0}, "would drop its activation_clamp_value"),
        ("qwen3_moe", {"swiglu_limit": 3.0}, "would drop its swiglu_limit"),
        ("qwen3_moe", {"expert_clamp": 3.0}, "expert_clamp may change"),
    ],
)
def test_a_setting_that_transformers_would_drop_is_refused(tmp_path, model_type, setting, cause):
    _, tensors, config = plain(tmp_path, model_type)
    with pytest.raises(CheckpointError, match=cause):
        load(tmp_path, tensors, config | setting)
