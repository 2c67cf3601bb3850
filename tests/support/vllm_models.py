"""Tiny checkpoints of families whose attention needs kernels of its own, loaded by vLLM's own model classes.

Each holds one MoE block, with the names and formats that the family's publisher uses. The attention is left out.
"""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable
from unittest import mock

import torch

import checkpoints
import oracle
from checkpoints import BFLOAT16, WRITERS, per_expert_layer, random_matrix
from fp8moe import Activation
from vllm_layers import DEVICE, configs, engine

HIDDEN, WIDTH, EXPERTS, TOP_K, ROUTED_SCALE = 512, 256, 8, 6, 1.5
_SIZES = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "vocab_size": 128, "moe_intermediate_size": WIDTH}


@dataclasses.dataclass
class Family:
    module: str  # of vLLM's that has the model
    stubs: dict  # its names that need more than vLLM, and what stands in for each
    config: dict
    tensors: dict
    experts: checkpoints.WrittenLayer
    activation: Activation
    block: str  # the class of the MoE block
    output: Callable | None = None  # of the whole block, in float64


class NoAttention(torch.nn.Module):
    def __init__(self, *arguments, **options):
        super().__init__()


def _float32_router(hidden, experts, out_dtype, bias=False, **options):
    """vLLM's needs the CuTe DSL on Hopper."""
    from vllm.model_executor.layers.linear import ReplicatedLinear

    router = ReplicatedLinear(hidden, experts, bias, **options)
    router.register_forward_pre_hook(lambda _, inputs: inputs[0].to(out_dtype))
    return router


@contextlib.contextmanager
def loaded(folder, family, **options):
    """Yields the model's MoE block and its routed experts."""
    from vllm import ModelRegistry, forward_context
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.model_loader import get_model

    checkpoints.save(folder, family.tensors, family.config | {"dtype": "bfloat16"})
    module, [architecture] = importlib.import_module(f"vllm.{family.module}"), family.config["architectures"]
    ModelRegistry.register_model(architecture, getattr(module, architecture))  # or a new process would inspect it
    arguments = {"skip_tokenizer_init": True, "max_model_len": 64, "enforce_eager": True, "language_model_only": True}
    arguments |= {"additional_config": {"fp8moe": options}, "kernel_config": {"enable_jit_warmup": False}}
    config = EngineArgs(
        str(folder), quantization="fp8moe", enable_prefix_caching=False, **arguments
    ).create_engine_config()
    with contextlib.ExitStack() as stack:
        stack.enter_context(engine())
        stack.enter_context(configs.set_current_vllm_config(config))
        stack.enter_context(mock.patch.multiple(module, **family.stubs))
        if DEVICE == "cpu":
            stack.enter_context(mock.patch.multiple(torch.cuda, Stream=mock.Mock, Event=mock.Mock))
            stack.enter_context(mock.patch.object(torch.accelerator, "empty_cache"))
        model = get_model(vllm_config=config)
        stack.enter_context(forward_context.set_forward_context(None, config))
        [block] = (each for each in model.modules() if type(each).__name__ == family.block)
        [experts] = (each for each in block.modules() if isinstance(each, RoutedExperts))
        yield block, experts


def _dense(tensors, name, rows, columns, writer=BFLOAT16):
    parts, values = writer.module(name, random_matrix(rows, columns))
    tensors |= parts
    return values


def _shared_expert(tensors, name, roles, activation, writer=BFLOAT16):
    shapes = ((WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH))
    gate, up, down = (
        _dense(tensors, f"{name}.{role}", *shape, writer) for role, shape in zip(roles, shapes, strict=True)
    )
    return lambda x: oracle.activate(x @ torch.cat([gate, up]).T, activation) @ down.T


def _router(tensors, weight_name, bias_name, score):
    """The bias only selects. It leaves out two experts by a wide margin, so that rounding changes no choice."""
    weight, bias = _dense(tensors, weight_name, EXPERTS, HIDDEN), 10.0 * (torch.randperm(EXPERTS) < TOP_K)
    tensors[bias_name] = bias

    def route(x):
        scores = score(x @ weight.T)
        ids = (scores + bias).topk(TOP_K).indices
        chosen = scores.gather(1, ids)
        return ROUTED_SCALE * chosen / chosen.sum(1, keepdim=True), ids

    return route


def deepseek_v4(experts_writer="v4_fp4", **stated):
    name, roles, activation = "layers.0.ffn", ("w1", "w3", "w2"), Activation("silu", limit=1.0)
    experts = per_expert_layer(WRITERS[experts_writer], EXPERTS, HIDDEN, WIDTH, name=f"{name}.experts", roles=roles)
    tensors, config = dict(experts.tensors), WRITERS["v4_block"].config(model_type="deepseek_v4", **_SIZES)
    route = _router(tensors, f"{name}.gate", f"{name}.gate.bias", lambda z: torch.nn.functional.softplus(z).sqrt())
    is_base = experts_writer == "v4_base"
    dense = BFLOAT16 if DEVICE == "cpu" else WRITERS["v4_base" if is_base else "v4_block"]  # vLLM's kernels run it
    shared = _shared_expert(tensors, f"{name}.shared_experts", roles, activation, dense)
    plain = [f"model.{name}.shared_experts.{role}" for role in ("w1", "w3", "down_proj", "gate_up_proj")]
    config["quantization_config"] |= stated | {"ignored_layers": plain if dense is BFLOAT16 else []}
    config |= {
        **{
            "architectures": ["DeepseekV4ForCausalLM"],
            "expert_dtype": "fp8" if is_base else "fp4",
            "swiglu_limit": 1.0,
        },
        **{"n_routed_experts": EXPERTS, "num_experts_per_tok": TOP_K, "routed_scaling_factor": ROUTED_SCALE},
        **{"mlp_layer_types": ["moe"], "layer_types": ["sliding_attention"], "topk_method": "noaux_tc"},
    }
    stubs = {"_select_dsv4_attn_cls": lambda config: NoAttention}
    family = Family("models.deepseek_v4.nvidia.model", stubs, config, tensors, experts, activation, "DeepseekV4MoE")
    family.output = lambda x: experts.output(x, *route(x), activation) + shared(x)
    return family


def kimi_k3():
    """Its experts work in a latent space, and only they are quantized."""
    name, latent = "language_model.model.layers.0.block_sparse_moe", HIDDEN // 2
    activation = Activation("situ", gate_softcap=0.75, up_softcap=1.5)
    writer = checkpoints.with_inputs(WRITERS["ct_mxfp4"], None)
    experts = per_expert_layer(writer, EXPERTS, latent, WIDTH, name=f"{name}.experts", roles=("w1", "w3", "w2"))
    tensors = dict(experts.tensors)
    route = _router(tensors, f"{name}.gate", f"{name}.gate.e_score_correction_bias", torch.sigmoid)
    shared = _shared_expert(tensors, f"{name}.shared_experts", checkpoints.PROJECTIONS, activation)
    down = _dense(tensors, f"{name}.routed_expert_down_proj", latent, HIDDEN)
    up = _dense(tensors, f"{name}.routed_expert_up_proj", HIDDEN, latent)
    text = writer.config(model_type="kimi_linear", **_SIZES) | {
        **{"hidden_act": "situ", "activation_situ_beta": 0.75, "activation_situ_linear_beta": 1.5},
        **{"num_experts": EXPERTS, "num_experts_per_token": TOP_K, "routed_scaling_factor": ROUTED_SCALE},
        **{"num_shared_experts": 1, "routed_expert_hidden_size": latent, "mla_use_nope": True},
        **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"), 64),
    }
    config = {"model_type": "kimi_k3", "architectures": ["KimiK3ForConditionalGeneration"], "text_config": text}
    stubs = {"MultiHeadLatentAttention": NoAttention, "maybe_init_gemm_rs_ar": lambda *_: False}
    family = Family("models.kimi_k3.nvidia.model", stubs, config, tensors, experts, activation, "KimiMoE")
    family.output = lambda x: experts.output(x @ down.T, *route(x), activation) @ up.T + shared(x)
    return family


def step(writer="block"):
    """Each projection is one tensor for all experts. vLLM takes only the limit 7, so the gate must be large."""
    name, activation = "model.layers.0.moe", Activation("swiglustep")
    large = dataclasses.replace(WRITERS[writer], write=lambda matrix: WRITERS[writer].write(4 * matrix))
    experts = per_expert_layer(large, EXPERTS, HIDDEN, WIDTH, name=name)
    leaves = {key.removeprefix(f"{name}.0.") for key in experts.tensors if key.startswith(f"{name}.0.")}
    tensors = {
        f"{name}.{leaf}": torch.stack([experts.tensors[f"{name}.{e}.{leaf}"] for e in range(EXPERTS)])
        for leaf in leaves
    }
    route = _router(tensors, f"{name}.gate", f"{name}.router_bias", torch.sigmoid)
    shared = _shared_expert(tensors, "model.layers.0.share_expert", checkpoints.PROJECTIONS, Activation("silu"))
    config = WRITERS[writer].config(model_type="step3p5", **_SIZES) | {
        **{"architectures": ["Step3p5ForCausalLM"], "swiglu_limits": [7.0], "share_expert_dim": WIDTH},
        **{"n_routed_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_router_scaling_factor": ROUTED_SCALE},
        **dict.fromkeys(("use_moe_router_bias", "need_fp32_gate", "norm_expert_weight"), True),
        "mlp_layer_types": ["sparse"],
    }
    plain = ["lm_head", *(f"model.layers.0.share_expert.{role}" for role in checkpoints.PROJECTIONS)]
    config["quantization_config"] |= {"modules_to_not_convert": plain, "ignore": plain}
    stubs = {"Step3p5Attention": NoAttention, "GateLinear": _float32_router}
    family = Family("model_executor.models.step3p5", stubs, config, tensors, experts, activation, "FusedMoEBlock")
    family.output = lambda x: experts.output(x, *route(x), activation) + shared(x)
    return family


def ling():
    """MXFP4 experts in a block-FP8 model. Its config class is remote code, so Qwen's carries its keys."""
    name, activation = "model.layers.0.mlp", Activation("swiglustep", limit=0.5)
    experts = per_expert_layer(WRITERS["v4_fp4"], EXPERTS, HIDDEN, WIDTH, name=f"{name}.experts")
    tensors = {key.replace(".scale", ".weight_scale_inv"): tensor for key, tensor in experts.tensors.items()}
    config = WRITERS["block"].config(model_type="qwen3_moe", **_SIZES) | {
        **{"architectures": ["BailingMoeV3ForCausalLM"], "expert_swiglu_limit_list": [0.5], "use_bias": False},
        **{"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_shared_expert_intermediate_size": WIDTH},
        **{"first_k_dense_replace": 0, "num_shared_experts": 1, "layer_group_size": 1, "n_group": 1, "topk_group": 1},
    }
    plain = [f"shared_experts.{role}" for role in checkpoints.PROJECTIONS]
    config["quantization_config"] |= {"routed_experts_quant_method": "mxfp4", "modules_to_not_convert": plain}
    stubs = {"BailingMoeV3MLAAttention": NoAttention, "GateLinear": _float32_router}
    return Family(
        "model_executor.models.bailing_moe_v3", stubs, config, tensors, experts, activation, "BailingMoeV3MoE"
    )


def gpt_oss(width=160):
    name, options = "model.layers.0.mlp.experts", {"interleaved": True, "biases": True}
    experts = checkpoints.fused_layer(WRITERS["gpt_oss"], EXPERTS, HIDDEN, width, name=name, **options)
    config = WRITERS["gpt_oss"].config(model_type="gpt_oss", architectures=["GptOssForCausalLM"], **_SIZES)
    config |= {"intermediate_size": width, "num_local_experts": EXPERTS}
    stubs, activation = {"OAIAttention": NoAttention}, Activation("swiglu_oai")
    return Family("model_executor.models.gpt_oss", stubs, config, experts.tensors, experts, activation, "MLPBlock")
