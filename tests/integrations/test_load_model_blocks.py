"""`load_model` runs a block whose rule it knows as one call, and any other as its parts."""

import copy
import importlib

import pytest
import torch

import fp8moe
import models
from checkpoints import WRITERS
from fp8moe import nn
from models import save_model

blocks = pytest.importorskip("fp8moe.integrations.transformers.blocks")
pytestmark = pytest.mark.filterwarnings("error:fp8moe")

WEIGHT_ONLY, FP8, LOGITS = 0.008, 0.06, 0.025
SPARSE = {"num_experts_per_tok": 3, "num_hidden_layers": 1}
DEEPSEEK = {"n_routed_experts": 8, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5}
GROUPS = {"n_group": 4, "topk_group": 2}
V4 = {"n_routed_experts": 8, "swiglu_limit": 0.5}
# The model type, its writer, its config, and whether it has a shared expert.
FAMILIES = {
    "mixtral": ("mixtral", "block", {"num_local_experts": 8}, False),
    "granite": ("granitemoe", "block", {"num_local_experts": 8}, False),
    "minimax-m2": ("minimax_m2", "block", {"num_local_experts": 8}, False),
    "gpt-oss": ("gpt_oss", "gpt_oss", {"num_local_experts": 8, "writer_for": {"self_attn": None}}, False),
    "qwen3": ("qwen3_moe", "block", {"num_experts": 8, "norm_topk_prob": True}, False),
    "qwen2": ("qwen2_moe", "modelopt_nvfp4", {"num_experts": 8, "shared_expert_intermediate_size": 384}, True),
    "deepseek-v2": ("deepseek_v2", "autofp8", {**DEEPSEEK, **GROUPS, "topk_method": "group_limited_greedy"}, True),
    "deepseek-v3": ("deepseek_v3", "block", {**DEEPSEEK, **GROUPS, "n_shared_experts": 2}, True),
    "deepseek-v4": (
        "deepseek_v4",
        "v4_block",
        {**V4, "mlp_layer_types": ["moe"], "writer_for": {r"\.experts\.": WRITERS["v4_fp4"]}},
        True,
    ),
}


def save(folder, family, **changes):
    model_type, writer, config, _ = FAMILIES[family]
    return save_model(folder, model_type, WRITERS[writer], **SPARSE | config | changes)


def load(saved, **options):
    return fp8moe.load_model(saved.folder, **{"device": "cpu"} | options)


def block_of(model):
    return next(module for module in model.modules() if hasattr(module, "experts"))


@torch.no_grad()
def assert_block(saved, model, bound=WEIGHT_ONLY, tokens=20):
    x = torch.randn(2, tokens, 256).bfloat16()
    expected, y = block_of(saved.exact)(x.float()), block_of(model)(x.to(model.device))
    if isinstance(expected, tuple):
        torch.testing.assert_close(y[1].cpu().float(), expected[1], atol=0.01, rtol=0)
        expected, y = expected[0], y[0]
    assert y.shape == x.shape and y.dtype == x.dtype
    assert (y.cpu().float() - expected).norm() / expected.norm() < bound


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(blocks, "moe_block", lambda *a, **k: made.append(a) or fp8moe.moe_block(*a, **k))
    return made


@pytest.mark.parametrize("family", FAMILIES)
def test_a_known_block_is_one_call(tmp_path, family, weight_only_target, calls):
    saved = save(tmp_path, family)
    model = load(saved, device=weight_only_target.device, **weight_only_target.options)
    for tokens in (1, 20):
        assert_block(saved, model, tokens=tokens)
    block = block_of(model)
    assert len(calls) == 2 and isinstance(block, type(block_of(saved.exact)))
    assert block.holds_shared == FAMILIES[family][3] and len([*block.children()]) == 2


@pytest.mark.parametrize("family", ["qwen2", "deepseek-v3"])
def test_every_back_end_takes_the_shared_expert(tmp_path, family, target):
    saved = save_model(tmp_path, FAMILIES[family][0], WRITERS["block"], **SPARSE | FAMILIES[family][2])
    model = load(saved, device=target.device, **target.options)
    assert block_of(model).holds_shared
    assert_block(saved, model, WEIGHT_ONLY if target.weight_only else FP8)


def test_no_weight_is_held_twice(tmp_path):
    saved = save(tmp_path, "deepseek-v3")
    stored = sum(tensor.nbytes for tensor in saved.tensors().values())
    assert load(saved).get_memory_footprint() == pytest.approx(stored, rel=0.01)


@pytest.mark.parametrize("family", ["qwen2", "deepseek-v3"])
def test_a_16_bit_shared_expert_runs_beside_the_call(tmp_path, family, calls):
    saved = save(tmp_path, family, writer_for={r"shared_experts?\.up_proj": None})
    model = load(saved)
    assert_block(saved, model)
    assert len(calls) == 1 and not block_of(model).holds_shared


@pytest.mark.parametrize("part", ["up_proj", "down_proj", ""])
def test_a_shared_expert_in_mixed_formats(tmp_path, part, any_device):
    saved = save(tmp_path, "deepseek-v3", writer_for={rf"shared_experts\.{part}": WRITERS["modelopt_nvfp4"]})
    assert_block(saved, load(saved, device=any_device, weight_only=True))


def test_a_shared_expert_with_biases_keeps_its_modules(tmp_path):
    saved = save(tmp_path, "deepseek-v2", mlp_bias=True)
    model = load(saved)
    assert_block(saved, model)
    assert isinstance(block_of(model).shared_experts.up_proj, nn.Linear)


def test_a_shared_expert_with_another_activation_keeps_its_modules(tmp_path, monkeypatch):
    modeling = importlib.import_module("transformers.models.deepseek_v3.modeling_deepseek_v3")
    monkeypatch.setattr(
        modeling.DeepseekV3MLP, "forward", lambda mlp, x: mlp.down_proj(mlp.gate_proj(x).relu() * mlp.up_proj(x))
    )
    saved = save(tmp_path, "deepseek-v3")
    model = load(saved)
    assert_block(saved, model)
    assert not block_of(model).holds_shared


def test_a_block_that_computes_something_else_keeps_its_own_code(tmp_path, monkeypatch, calls):
    block = importlib.import_module("transformers.models.deepseek_v3.modeling_deepseek_v3").DeepseekV3MoE
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda self, x: forward(self, x) - 0.5 * self.shared_experts(x))
    saved = save(tmp_path, "deepseek-v3")
    assert_block(saved, load(saved))
    assert not calls


@pytest.mark.parametrize(
    "change", [{"mlp_layer_types": ["hash_moe"]}, {"scoring_func": "sigmoid"}], ids=["by-token", "scoring"]
)
def test_a_router_with_another_rule_keeps_its_own_code(tmp_path, change, calls):
    saved = save(tmp_path, "deepseek-v4", num_experts_per_tok=8, **change)
    assert saved.error_of(load(saved)) < LOGITS and not calls


@pytest.mark.parametrize("family", ["mixtral", "qwen2", "gpt-oss"])
def test_router_logits_are_recorded_when_asked_for(tmp_path, family, any_device, calls):
    saved = save(tmp_path, family, num_experts_per_tok=8)
    model, tokens = load(saved, device=any_device, weight_only=True), torch.randint(models.VOCABULARY, (2, 9))
    expected, result = (each(tokens.to(each.device), output_router_logits=True) for each in (saved.exact, model))
    assert not calls and len(result.router_logits) == 1
    for ours, theirs in ((result.router_logits[0], expected.router_logits[0]), (result.logits, expected.logits)):
        assert (ours.cpu() - theirs).norm() / theirs.norm() < LOGITS
    assert len(model(tokens.to(any_device), output_hidden_states=True).hidden_states) == 2
    assert saved.error_of(model) < LOGITS and len(calls) == 2


@pytest.mark.parametrize("part", ["gate", "experts"])
def test_a_hook_on_a_part_runs(tmp_path, part, calls):
    saved, seen = save(tmp_path, "deepseek-v3"), []
    model = load(saved)
    with getattr(block_of(model), part).register_forward_hook(lambda *_: seen.append(part)):
        assert_block(saved, model)
    assert seen and not calls
    assert_block(saved, model)
    assert len(calls) == 1


def test_changes_to_the_router_count(tmp_path):
    saved = save(tmp_path, "deepseek-v3")
    model = copy.deepcopy(load(saved))
    for router in (block_of(model).gate, block_of(saved.exact).gate):
        router.top_k, router.weight.data = 2, router.weight.data.flip(0)
        router.e_score_correction_bias[5] = 1
    assert_block(saved, model)


def test_autocast(tmp_path):
    saved = save(tmp_path, "qwen2", num_experts_per_tok=8)
    block, x = block_of(load(saved)), torch.randn(1, 9, 256).bfloat16().float()
    expected = block_of(saved.exact)(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert (block(x) - expected).norm() / expected.norm() < WEIGHT_ONLY


@torch.no_grad()
def test_a_block_compiles_whole(tmp_path, any_device):
    block = block_of(load(save(tmp_path, "deepseek-v3"), device=any_device))
    x = torch.randn(1, 3, 256, device=any_device).bfloat16()
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))
