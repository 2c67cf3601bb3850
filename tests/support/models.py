"""Tiny transformers models with random weights, saved as their publishers and quantizers save them."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

import checkpoints

transformers = pytest.importorskip("transformers", minversion="5.17")

VOCABULARY, EXPERTS = 96, 4
# Every token takes every expert, since rounding can change a close choice, and with it all later logits.
_SMALL = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), EXPERTS),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"), 128),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 128),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank", "head_dim", "v_head_dim", "index_head_dim"), 64),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 32),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "o_groups"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "n_shared_experts"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
}
_PROJECTION = re.compile(r".*\.(\w+_proj(_with_mqa)?|w[123]|w(q|o)_[ab]|wkv)\.weight")
_FUSED = re.compile(r".*(experts\.(gate_up|down)_proj|(in|out)put_linear\.weight)")
_TRANSPOSED = ("gpt_oss", "llama4_text")


@dataclasses.dataclass
class SavedModel:
    folder: Path
    exact: torch.nn.Module  # transformers' own, in float32, on the values that the checkpoint stands for

    @torch.no_grad()
    def error_of(self, model):
        """The relative L2 error of the logits."""
        tokens = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
        expected, logits = self.exact(tokens).logits, model(tokens.to(model.device)).logits.cpu().float()
        return float((logits - expected).norm() / expected.norm())

    def tensors(self):
        return safetensors.torch.load_file(self.folder / "model.safetensors")

    def edit(self, changes=None, **config):
        """Changes the files. A tensor of None is removed."""
        tensors = self.tensors() | (changes or {})
        config = json.loads((self.folder / "config.json").read_text()) | config
        checkpoints.save(self.folder, {name: each for name, each in tensors.items() if each is not None}, config)


def tiny_config(model_type, **overrides):
    config_class = transformers.CONFIG_MAPPING[model_type]
    fields = {field.name for field in dataclasses.fields(config_class)} - {"head_dim"} & {*_SMALL}
    if "qk_nope_head_dim" not in fields:  # latent attention derives it
        fields.add("head_dim")
    return config_class(**{name: _SMALL[name] for name in fields} | overrides)


def random_model(config):
    """Every projection keeps its input's size, so that all of them show in the logits."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
        elif parameter.dim() > 1 and parameter.is_floating_point():
            is_transposed = parameter.dim() == 3 and config.model_type in _TRANSPOSED
            parameter.data.normal_(std=1 if "embed" in name else parameter.shape[-2 if is_transposed else -1] ** -0.5)
    return model.bfloat16()


def save_model(folder, model_type, writer=checkpoints.BFLOAT16, writer_for=None, **overrides):
    """`writer` quantizes the projections. `writer_for` gives other writers, by regular expressions for names."""
    random_model(tiny_config(model_type, **overrides)).save_pretrained(folder / "plain")
    config = json.loads((folder / "plain" / "config.json").read_text())
    stored, values = {}, {}
    for name, tensor in safetensors.torch.load_file(folder / "plain" / "model.safetensors").items():
        usual = writer if _PROJECTION.fullmatch(name) or _FUSED.fullmatch(name) else None
        chosen = next((other for pattern, other in (writer_for or {}).items() if re.search(pattern, name)), usual)
        if chosen is None or not (name.endswith("weight") or _FUSED.fullmatch(name)):
            parts, values[name] = {name: tensor}, tensor
        elif tensor.dim() == 2:
            parts, values[name] = chosen.module(name.removesuffix(".weight"), tensor.float())
        else:
            parts, values[name] = _fused(chosen, name, tensor.float(), model_type in _TRANSPOSED)
        stored |= parts
    wide = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in values.items()}
    exact = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoints.save(folder / "exact", wide, config), dtype=torch.float32, experts_implementation="eager"
    )
    return SavedModel(checkpoints.save(folder / "model", stored, writer.config() | config), exact)


def _fused(writer, name, experts, is_transposed):
    written = [writer.write(matrix) for matrix in (experts.mT.contiguous() if is_transposed else experts)]
    tensors = checkpoints.stack_experts(name, [parts for parts, _ in written], is_transposed)
    values = torch.stack([matrix for _, matrix in written])
    return tensors, values.mT if is_transposed else values


def add_tokenizer(folder, chat_template=None):
    """Its words are w0, w1 and so on."""
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=chat_template).save_pretrained(folder)
