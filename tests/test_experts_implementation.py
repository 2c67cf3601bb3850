"""`experts_implementation="fp8moe"`, in models that transformers built itself."""

import pytest
import torch

import checkpoints
import models
import oracle
from checkpoints import EXPERTS, WRITERS
from fp8moe import Activation
from models import transformers

pytest.importorskip("fp8moe.integrations.transformers")


def fp8_model(writer, device="cpu", settings=None, **overrides):
    """As transformers' FP8 quantizer leaves it on Hopper. Elsewhere loading would expand the weights."""
    config = models.tiny_config("qwen3_moe", num_hidden_layers=1, **overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="fp8moe")
    quantization = transformers.FineGrainedFP8Config(**(settings or {}))
    transformers.integrations.finegrained_fp8.replace_with_fp8_linear(model, ["lm_head", ".*self_attn"], quantization)
    layer = checkpoints.fused_layer(writer, models.EXPERTS, config.hidden_size, config.moe_intermediate_size)
    experts = model.get_submodule(EXPERTS)
    for name, tensor in layer.tensors.items():
        name = name.rpartition(".")[2].removesuffix("_inv").replace("_scale", "_scale_inv")
        assert tensor.shape == experts.get_parameter(name).shape
        setattr(experts, name, torch.nn.Parameter(tensor.to(device), requires_grad=False))
    return experts, layer


def check(experts, layer, limit=None):
    x, (weights, ids) = torch.randn(9, layer.hidden).bfloat16(), torch.rand(9, layer.experts).bfloat16().topk(2)
    y = experts(*(each.to(experts.down_proj.device) for each in (x, ids, weights))).cpu()
    bound = oracle.FP8_LAYER if experts.down_proj.is_cuda else oracle.WEIGHT_ONLY_LAYER
    oracle.assert_close(y, layer.output(x, weights.double(), ids, Activation("silu", limit=limit)), bound)


@pytest.mark.parametrize(
    ("writer", "settings", "config"),
    [
        ("block", {}, {}),
        ("v4_block", {"scale_fmt": "ue8m0"}, {"swiglu_limit": 1.0}),
        ("v4_fp4", {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}, {"expert_dtype": "fp4"}),  # it moved after 5.17
        ("minimax", {"scale_fmt": "ue8m0", "weight_block_size": (1, 32)}, {}),
    ],
)
def test_fp8_experts_run_on_fp8moe(writer, settings, config, any_device):
    check(*fp8_model(WRITERS[writer], any_device, settings, **config), config.get("swiglu_limit"))


def test_changed_weights_are_packed_again():
    experts, layer = fp8_model(WRITERS["block"])
    check(experts, layer)
    experts.down_proj_scale_inv.mul_(2)
    layer.w2 *= 2
    check(experts, layer)


def test_an_expert_of_another_rank_adds_nothing():
    experts, layer = fp8_model(WRITERS["block"])
    x, weights = torch.randn(1, layer.hidden).bfloat16(), torch.ones(1, 2)
    assert torch.equal(
        experts(x, torch.tensor([[1, layer.experts]]), weights), experts(x, torch.tensor([[1]]), weights[:, :1])
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"hidden_act": "mish"}, "no kernel for the activation"), ({"moe_intermediate_size": 192}, "I = 192")],
)
def test_experts_that_would_come_out_wrong_are_refused(config, cause):
    with pytest.raises(ValueError, match=cause):
        check(*fp8_model(WRITERS["block"], **config))


def test_16_bit_experts_are_left_to_transformers_with_a_warning(tmp_path):
    saved = models.save_model(tmp_path, "mixtral", num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(saved.folder, experts_implementation="fp8moe")
    with pytest.warns(UserWarning, match="fp8moe leaves MixtralExperts to transformers"):
        assert saved.error_of(model) < 0.025
