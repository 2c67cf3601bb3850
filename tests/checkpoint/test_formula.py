"""What a config says that the experts compute: it is followed, or refused."""

import math

import pytest
import torch

import cases
import fp8moe
import oracle
from checkpoints import PROJECTIONS, WRITERS, fused_layer, per_expert_layer, save
from fp8moe import Activation, CheckpointError

BLOCK, SILU, STEP = WRITERS["block"], Activation("silu"), Activation("swiglustep", limit=0.5)


def saved(folder, config, gated=True, name="model.layers.1.mlp.experts"):
    layer = per_expert_layer(BLOCK, name=name, roles=PROJECTIONS[not gated :])
    save(folder, layer.tensors, config)
    return layer


def load(folder, layer=1, target=cases.WEIGHT_ONLY_REFERENCE, **options):
    return fp8moe.load_experts(folder, layer, device=target.device, **target.options, **options)


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({}, SILU),
        ({"hidden_act": "gelu"}, Activation("gelu")),
        ({"hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh"}, Activation("gelu_tanh")),
        ({"hidden_act": "gelu", "text_config": {"hidden_act": "silu"}}, SILU),
        ({"model_type": "gemma4", "text_config": {}}, Activation("gelu_tanh")),
        ({"architectures": ["Grok1ForCausalLM"], "model_type": "git"}, Activation("gelu")),
        ({"model_type": "deepseek_v4", "swiglu_limit": 1.5}, Activation("silu", limit=1.5)),
        ({"architectures": ["DeepseekV4ForCausalLM"]}, Activation("silu", limit=10)),
        ({"architectures": ["MiniMaxM3SparseForCausalLM"]}, Activation("swiglu_oai")),
        ({"hidden_act": "gelu", "mlp_type": "geglu", "moe_config": {"hidden_act": "gelu"}}, Activation("gelu")),
        ({"model_type": "deepseek_v4"}, Activation("silu", limit=10)),
        ({"swiglu_limit": 0, "swiglu_limits": [7, 0]}, SILU),
        ({"hidden_act": "swigluoai"}, Activation("swiglu_oai")),
        ({"model_type": "openai_privacy_filter", "hidden_act": "silu"}, Activation("swiglu_oai")),
        ({"model_type": "minimax_m3_vl", "text_config": {"hidden_act": "silu"}}, Activation("swiglu_oai")),
        ({"swiglu_alpha": 1.25, "swiglu_limit": 2, "swiglu_beta": 1}, Activation("swiglu_oai", limit=2, alpha=1.25)),
        ({"model_type": "exaone_moe", "swiglu_limits": [0, 0.5]}, Activation("silu", limit=0.5)),
        ({"model_type": "step3p5", "swiglu_limits": [0, 0.5], "swiglu_limits_shared": [3, 3]}, STEP),
        ({"model_type": "step3p7", "text_config": {"hidden_act": "swigluoai", "swiglu_limits": [7, None]}}, SILU),
        ({"model_type": "step5", "swiglu_limits": [7]}, SILU),
        ({"expert_swiglu_limit_list": [4, 0.5], "share_expert_swiglu_limit_list": [7, 7]}, STEP),
        ({"text_config": {"model_type": "bailing_hybrid", "swiglu_limits": [0, 0.5]}}, STEP),
        (
            {"hidden_act": "situ", "activation_situ_beta": 1, "activation_situ_linear_beta": 2},
            Activation("situ", gate_softcap=1, up_softcap=2),
        ),
        ({"hidden_act": "situ", "activation_situ_beta": 1}, Activation("situ", gate_softcap=1, up_softcap=math.inf)),
        (
            {"model_type": "inkling2", "mlp_gate_softcap": 1, "mlp_up_softcap": 2},
            Activation("situ", gate_softcap=1, up_softcap=2),
        ),
        ({"mlp_hidden_act": "relu2", "activation_clamp_value": 1.5}, Activation("relu2", up_softcap=1.5)),
        ({"model_type": "nemotron4", "activation_clamp_value": None}, Activation("relu2")),
        ({"model_type": "nemotron_h"}, Activation("relu2")),
        ({"model_type": "nemotron_h", "mlp_hidden_act": "gelu"}, Activation("gelu_no_mul")),
    ],
    ids=str,
)
def test_the_activation_comes_from_the_config(tmp_path, config, activation):
    layer = saved(tmp_path, config, activation.gated)
    x, weights, ids = cases.random_batch(layer, 8)
    experts = load(tmp_path)
    assert experts.descriptor() == load(tmp_path, activation=activation).descriptor()
    expected = layer.output(4 * x, weights, ids, activation)
    oracle.assert_close(fp8moe.fused_moe(4 * x, experts, weights, ids), expected, oracle.WEIGHT_ONLY_LAYER)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "the file is missing"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"hidden_act": "situ"}, "activation_situ_beta"),
        ({"swiglu_limits": [0, 7.0]}, "swiglu_limits"),  # before the silu in some families, and after it in others
        ({"swiglu_alpha": 1.7, "swiglu_beta": 0}, "swiglu_beta"),
        ({"swiglu_alpha": 1.0}, "without swiglu_limit"),
        ({"hidden_act": "silu", "activation_function": "gelu"}, "name different activations"),
        ({"moe_config": {"swiglu_limit": 2}}, "swiglu_limit may change"),
        ({"per_layer_config": {"1": {"hidden_act": "gelu"}}}, "hidden_act may change"),
        ({"block_configs": [{"ffn": {"hidden_act": "gelu"}}]}, "hidden_act may change"),
        ({"swiglu_limit": -1}, "swiglu_limit"),
        ({"swiglu_limit": 7, "limit_after_act": True}, "limit_after_act"),
        ({"swiglu_limit": 7, "expert_swiglu_limit_list": [4, 4]}, "disagrees"),
        ({"hidden_act": "gelu", "swiglu_limit": 7}, "gelu has no limit"),
        ({"activation_clamp_value": 3}, "activation_clamp_value"),
        ({"model_type": "inkling2"}, "mlp_gate_softcap is missing"),
        ({"model_type": "ergo"}, "normalized before the sum"),
        ({"zero_expert_num": 2, "zero_expert_type": "copy"}, "zero_expert_type"),
        ({"ffn_config": {"ffn_act_fn": {"name": "gelu"}}}, "ffn_act_fn"),
        ({"text_config": {"mlp_up_softcap": 30}}, "mlp_up_softcap"),
        *(
            ({key: value}, f"{key} may change")
            for key, value in {
                "moe_activation": "relu",
                "hidden_clamp": 1,
                "expert_clip_values": [0, 5],
                "expert_output_scale": 0.5,
                "mlp_multipliers": [2, 1],
                "use_post_expert_norm": True,
                "activation_sparsity_pattern": [0.9, 0.9],
                "geglu_limit": 20,
                "apply_router_weight_on_input": True,
                "routed_and_shared_swiglu_limit": 3,
                "expert_output_soft_cap": 3,
                "mlp_gate_activation": "gelu",
                "mlp_type": "geglu",
                "feed_forward_proj": "gated-relu",
            }.items()
        ),
    ],
    ids=str,
)
def test_a_formula_that_is_not_understood_is_refused(tmp_path, config, cause):
    saved(tmp_path, config)
    with pytest.raises(CheckpointError, match=f"config.json: .*{cause}"):
        load(tmp_path)


def test_keys_of_other_parts_and_keys_that_are_off(tmp_path):
    elsewhere = """aux_loss_alpha routed_scaling_factor moe_router_activation_func attn_logit_softcapping clip_qkv
        final_logit_softcapping mamba_hidden_act time_step_limit projector_hidden_act norm_topk_prob moe_capacity
        residual_multiplier layernorm_mlp_alpha mlp_beta_factor expert_layer_offset norm_expert_weight topk_method
        moe_gate_act gate_activation linear_sigmoid_gate_scale ffn_out_scale"""
    off = {"expert_clamp": None, "use_glu_bias": False, "moe_act": "swish", "mlp_scale": 1.0, "act_limits": [0, 0]}
    saved(tmp_path, dict.fromkeys(elsewhere.split(), 3) | off | {"vision_config": {"hidden_clamp": 3}})
    assert load(tmp_path).descriptor() == load(tmp_path, activation="silu").descriptor()


def test_a_draft_layer_does_not_take_the_limit_of_the_models_layer_with_its_number(tmp_path):
    saved(tmp_path, {"expert_swiglu_limit_list": [4, 0]}, name="mtp.layers.0.mlp.experts")
    with pytest.raises(CheckpointError, match="varies by layer"):
        load(tmp_path, "mtp")


@pytest.mark.parametrize("writer", ["gpt_oss", "modelopt_fp8"])
@pytest.mark.parametrize("config", [{}, {"architectures": ["GptOssForCausalLM"]}, {"model_type": "new"}], ids=str)
def test_gpt_oss_layout_with_no_model_type(tmp_path, writer, config):
    layer = fused_layer(WRITERS[writer], transposed=True, interleaved=True, biases=True)
    with pytest.raises(CheckpointError, match="gpt-oss's layout"):
        load(save(tmp_path, layer.tensors, WRITERS[writer].config(**config)), 0)


@pytest.mark.parametrize("make", [fused_layer, per_expert_layer])
@pytest.mark.parametrize(
    ("router", "config"), [({"model.layers.0.mlp.router.bias": torch.zeros(4)}, {}), ({}, {"swiglu_limit": 7})]
)
def test_gpt_oss_from_other_writers_with_no_name_at_all(tmp_path, make, router, config):
    with pytest.raises(CheckpointError, match="gpt-oss's layout"):
        load(save(tmp_path, make(BLOCK, biases=True).tensors | router, BLOCK.config(hidden_act="silu", **config)), 0)


@pytest.mark.parametrize(
    "config",
    [{"model_type": "llama4"}, {"architectures": ["Llama4ForCausalLM"]}, {"moe_apply_router_weight_on_input": True}],
    ids=str,
)
def test_experts_carry_that_the_routers_weight_goes_on_their_input(tmp_path, config, target):
    layer = saved(tmp_path, config)
    x, weights, ids = cases.random_batch(layer, 8, 1)
    experts, batch = load(tmp_path, target=target), target.put((x, weights, ids))
    y = fp8moe.fused_moe(batch[0], experts, *batch[1:])
    oracle.assert_close(y, layer.output(x * weights, torch.ones_like(weights), ids, SILU), target.layer_bound)
    oracle.assert_same_bits(fp8moe.nn.MoE(experts)(*batch), y)
    on_output = fp8moe.fused_moe(batch[0], experts, *batch[1:], weight_on_input=False)
    oracle.assert_close(on_output, layer.output(x, weights, ids, SILU), target.layer_bound)


def test_identity_experts_count_once(tmp_path, target):
    layer = saved(tmp_path, {"n_routed_experts": 3, "zero_expert_num": 2, "zero_expert_type": "identity"})
    x, weights, _ = cases.random_batch(layer, 8, 3)
    ids = torch.rand(8, 6).argsort(1)[:, :3]
    passed_on = (weights * ((ids == 3) | (ids == 4))).sum(1, keepdim=True) * x
    expected = 1.5 * (layer.output(x, weights * (ids < 3), ids.clamp(max=2), SILU) + passed_on)
    total = 0
    for place in ({"tp": (t, 2), "ep": (e, 2)} for t in range(2) for e in range(2)):
        tokens, *routing = target.put((x.clone(), weights, ids))
        total += fp8moe.fused_moe(
            tokens, load(tmp_path, 1, target, **place), *routing, output_scale=1.5, out=tokens
        ).double()
    oracle.assert_close(total, expected, target.layer_bound)
