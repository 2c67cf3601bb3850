"""`load_model` on INT4 checkpoints, against transformers' own model in float32."""

import json

import pytest
import safetensors.torch
import torch

import architectures
import fp8moe
from checkpoints import WRITERS, save
from fp8moe import CheckpointError, nn
from int4_checkpoints import INT4_WRITERS, gptq
from models import save_model, transformers

pytestmark = pytest.mark.filterwarnings("error:fp8moe")

LOGITS = 0.025
# The model type, who wrote the checkpoint, and what else its config or writer says.
MODELS = {
    "qwen3": ("qwen3_moe", "ct_asymmetric", {}),
    "qwen2-real-and-idle-biases": ("qwen2_moe", "gptq", {}),
    "mixtral": ("mixtral", "awq", {}),
    "mixtral-quantized-router": ("mixtral", "gptq", {"writer_for": {r"\.gate\.": INT4_WRITERS["gptq"]}}),
    "deepseek-v2-short-groups": ("deepseek_v2", "gptq", {"moe_intermediate_size": 192}),
    "deepseek-v3": ("deepseek_v3", "gptq_v2", {}),
    "deepseek-w4afp8": (
        "deepseek_v3",
        "w4afp8",
        {"writer_for": {r"(attn|shared_experts|mlp)\.\w+_proj": WRITERS["block"]}},
    ),
}


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def save_int4_model(folder, model_type, writer, **settings):
    """A bias that the model has replaces the writer's zeros."""
    saved = save_model(folder, model_type, writer, **settings)
    plain = safetensors.torch.load_file(folder / "plain" / "model.safetensors")
    saved.edit({name: tensor for name, tensor in plain.items() if name.endswith(".bias")})
    return saved


@pytest.mark.parametrize(("model_type", "writer", "settings"), MODELS.values(), ids=MODELS)
def test_experts_and_dense_layers_stay_quantized(tmp_path, model_type, writer, settings, weight_only_target):
    saved = save_int4_model(tmp_path, model_type, INT4_WRITERS[writer], **settings)
    model = fp8moe.load_model(saved.folder, device=weight_only_target.device, **weight_only_target.options)
    assert saved.error_of(model) < LOGITS
    assert count(model, nn.MoE) and not any("_proj.weight" in name for name, _ in model.named_parameters())


def test_ignored_modules_are_dequantized(tmp_path):
    saved = save_model(tmp_path, "qwen3_moe", INT4_WRITERS["gptq"], num_hidden_layers=1)
    model = fp8moe.load_model(saved.folder, device="cpu", ignore=["experts", "q_proj"])
    assert saved.error_of(model) < LOGITS
    assert (count(model, nn.MoE), count(model, nn.Linear)) == (0, 3)


@pytest.mark.parametrize(
    "name", ["self_attn.q_proj.bias", "mlp.experts.1.up_proj.bias", "self_attn.act.scales"], ids=lambda name: name
)
def test_a_tensor_that_would_change_the_result_needs_a_place(tmp_path, name):
    saved = save_model(tmp_path, "qwen3_moe", gptq(idle_biases=True), num_hidden_layers=1)
    saved.edit({f"model.layers.0.{name}": torch.ones(128)})
    with pytest.raises(CheckpointError, match=f"{name}: .*no place for it"):
        fp8moe.load_model(saved.folder, device="cpu")


def test_kimi_k25(tmp_path):
    """Only its routed experts are quantized, and only its text_config says so."""
    exact, writer = architectures.random_model("kimi_k25"), INT4_WRITERS["ct"]
    exact.save_pretrained(tmp_path / "plain")
    config = json.loads((tmp_path / "plain" / "config.json").read_text())
    stored, values = {}, safetensors.torch.load_file(tmp_path / "plain" / "model.safetensors")
    for name, tensor in values.items():
        published, parts = name.replace("language_model.model.blocks", "language_model.model.layers"), None
        if ".experts." in name:
            parts, quantized = writer.module(published.removesuffix(".weight"), tensor.float())
            values[name] = quantized.float()
        stored |= parts or {published: tensor}
    exact = type(exact).from_pretrained(save(tmp_path / "exact", values, config), dtype=torch.float32)
    config["text_config"] |= {"model_type": "kimi_k2", **writer.config()}
    model = fp8moe.load_model(save(tmp_path / "model", stored, config), device="cpu")
    expected = architectures.logits_of(exact)
    assert count(model, nn.MoE) and (architectures.logits_of(model) - expected).norm() < LOGITS * expected.norm()


@pytest.mark.parametrize("writer", ["ct", "awq", "gptq", "w4afp8"])
def test_from_pretrained_goes_through_load_model(tmp_path, writer):
    pytest.importorskip("fp8moe.integrations.transformers.implementation")
    saved = save_model(tmp_path, "qwen3_moe", INT4_WRITERS[writer], num_hidden_layers=1)
    with pytest.warns(UserWarning, match="loaded as by fp8moe.load_model"):
        model = transformers.AutoModelForCausalLM.from_pretrained(saved.folder, experts_implementation="fp8moe")
    assert count(model, nn.MoE) and saved.error_of(model) < LOGITS
