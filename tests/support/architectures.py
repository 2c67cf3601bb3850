"""Every mixture-of-experts architecture in the installed transformers, at a tiny size."""

import dataclasses
import re
from pathlib import Path

import torch

from models import transformers

HIDDEN, EXPERTS, VOCABULARY, LAYERS = 128, 4, 96, 2
_AUTO = transformers.models.auto
_HEADS = ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "TOKEN_CLASSIFICATION")


def _sizes(**names):
    return {name: int(size[1:]) for size, words in names.items() for name in words.split()}


# Every token takes every expert, since rounding can change a close choice. I differs from H, so that a transposed
# matrix does not fit.
_SMALL = _sizes(
    _4="num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok num_experts_per_token "
    "top_k_experts moe_topk moe_top_k moe_k linear_num_value_heads mamba_num_heads mamba_n_heads",
    _256="intermediate_size moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size d_ff encoder_ffn_dim "
    "decoder_ffn_dim intermediate_size_mlp dense_intermediate_size",
    _128="hidden_size d_model shared_expert_intermediate_size moe_shared_expert_intermediate_size share_expert_dim "
    "shared_intermediate_size q_lora_rank kv_lora_rank o_lora_rank out_hidden_size "
    "moe_hidden_size projector_hidden_size projection_hidden_dim max_position_embeddings",
    _64="head_dim v_head_dim index_head_dim global_head_dim swa_head_dim kv_channels d_kv mamba_head_dim mamba_d_head",
    _32="qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim",
    _16="ssm_state_size mamba_d_state chunk_size mamba_chunk_size",
    _2="num_hidden_layers num_layers n_layers encoder_layers decoder_layers num_decoder_layers num_attention_heads "
    "num_key_value_heads n_heads num_heads encoder_attention_heads decoder_attention_heads o_groups index_n_heads "
    "linear_num_key_heads linear_num_heads swa_num_attention_heads swa_num_key_value_heads",
    _1="n_group topk_group n_groups mamba_n_groups n_shared_experts num_shared_experts depth",
    _0="first_k_dense_replace num_dense_layers pad_token_id",
    _96="vocab_size unpadded_vocab_size",
)
# What else each needs, by the model_type of a config or of a part of one.
_SPARSE = {"mlp_layer_types": ["sparse"] * LAYERS}
_MROPE = {"rope_type": "default", "rope_theta": 1e4}
_NGRAMS = {"layer_types": ["linear_attention"] * 2, "ple_layer_ids": [2], "heads_per_ngram": 2, "split_ngram_parts": 3}
_OVERRIDES = {
    **dict.fromkeys(("beam", "deepseek_ocr2_text", "muse_spark_text"), _SPARSE),
    **{f"{name}_vision": {"text_hidden_size": HIDDEN} for name in ("inkling", "inkling2", "inkling2_loop")},
    "bailing_hybrid": {"expert_swiglu_limit_list": [0, 0.5]},
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "DbrxFFNConfig": {"hidden_size": HIDDEN},
    "diffusion_gemma": {"vision_config": {"hidden_size": HIDDEN, "intermediate_size": 128, "num_hidden_layers": 1}},
    "dots3_note_vision_encoder": {"per_layer_config": {}, "adapter_in_dim": HIDDEN, "adapter_out_dim": HIDDEN},
    "dots3_note_audio_encoder": {"adapter_input_size": HIDDEN, "adapter_out_dim": HIDDEN, "downsample_hidden_size": 8},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [256, 128],
        "rope_parameters": _MROPE | {"mrope_section": [11, 11, 10]},
    },
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {"enable_moe_block": True, "hidden_size_per_layer_input": 0, "global_head_dim": 64},
    "glm4v_moe_text": {"rope_parameters": _MROPE | {"mrope_section": [4, 6, 6], "partial_rotary_factor": 0.5}},
    "glm5_next_text": {"qk_rope_head_dim": 0, "swiglu_limit": 0.5, **_SPARSE},
    "hy_v4_vl_text": {"rope_parameters": _MROPE | {"mrope_section": [4, 6, 6]}},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 32, "zero_expert_num": 2, "moe_topk": EXPERTS + 2, "routed_scaling_factor": 1.0},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": (8,) * 4},
    "nllb-moe": {"encoder_sparse_step": 1, "decoder_sparse_step": 1, "num_experts": 2},
    "qwen4_exp_text": _NGRAMS | {"ngram_vocab_size_base": 50, "eos_token_id": 2},
    "step3p5": {"sliding_window": 64, "swiglu_limits": [0, 0.5], **_SPARSE},
    "switch_transformers": {"num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2, "num_experts": 1},
    "zaya": {"num_experts_per_tok": 1},
}


def _folder_of(model_type):
    return _AUTO.configuration_auto.model_type_to_module_name(model_type)


def _class_name(model_type):
    tables = (getattr(_AUTO.modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS)
    return next((table[model_type] for table in tables if model_type in table), None)


def model_types():
    """Those whose code has experts, and that give logits."""
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    folders = {file.parent.name for file in files if re.search(rb"\nclass \w+Experts\(", file.read_bytes())}
    known = _AUTO.configuration_auto.CONFIG_MAPPING_NAMES
    return sorted(name for name in known if _folder_of(name) in {*folders, "kimi_k25"} and _class_name(name))


def _tiny_settings(config):
    """`config` has the defaults."""
    fields = {field.name for field in dataclasses.fields(config)}
    settings = {name: size for name, size in _SMALL.items() if name in fields}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = _tiny_settings(part) | ({"model_type": part.model_type} if part.model_type else {})
    return settings | _OVERRIDES.get(config.model_type or type(config).__name__, {})


def random_model(model_type):
    """In float32. Every FP8 format holds its matrices exactly, each 128 x 128 block under a scale of its own."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**_tiny_settings(config_class()))
    model_class = getattr(transformers, _class_name(model_type))
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in model_class(config).parameters())
    assert size < 3e7, f"{model_type} has {size} parameters, and needs smaller sizes"
    model = model_class(config).eval()
    model.set_experts_implementation("eager")
    for name, parameter in model.named_parameters():
        if parameter.dim() in (2, 3) and min(parameter.shape[-2:]) >= 64:
            *stack, rows, columns = parameter.shape
            sizes = 2.0 ** torch.randint(-1, 1, (*stack, -(-rows // 128), -(-columns // 128)))
            sizes = sizes.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
            parameter.data = torch.randint(-7, 8, parameter.shape) * sizes / (4 if "embed" in name else 64)
        elif name.endswith("bias") or not parameter.isfinite().all():
            parameter.data.normal_(std=0.1)
        parameter.data = parameter.data.bfloat16().float()
    return model


@torch.no_grad()
def logits_of(model):
    tokens = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0)).to(model.device)
    has_decoder = model.config.is_encoder_decoder or "decoder_input_ids" in model.forward.__annotations__
    extra = {"decoder_input_ids": tokens} if has_decoder else {}
    return model(input_ids=tokens, use_cache=False, **extra).logits.cpu().float()
