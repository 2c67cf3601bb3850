"""Whole MoE blocks of SGLang's own models, which the plugin runs as one call where that gives the same result."""

from unittest import mock

import pytest
import torch

import fp8moe
import oracle
from sglang_layers import DEVICE, TARGETS, WRITERS, as_rank, engine, expert_parallel, load_model, run_moe, save_model

blocks = pytest.importorskip("fp8moe.integrations.sglang.blocks")

ONLY_EXPERTS, ONLY_ROUTED, EXPERTS = {r"^(?!.*experts\.)": None}, {r"^(?!.*\.experts\.)": None}, 16
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048, "rope_theta": 1e4}
DEEPSEEK = {"rope_parameters": YARN, "moe_layer_freq": 1, "n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2}
V3 = DEEPSEEK | {"routed_scaling_factor": 2.5, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
V2 = DEEPSEEK | {"routed_scaling_factor": 4.0, "topk_method": "group_limited_greedy", "scoring_func": "softmax"}
FUSED = {"enforce_shared_experts_fusion": True}
APART = {"disable_shared_experts_fusion": True}
# The model type, what stays in 16 bits, its config, and the engine's arguments.
FAMILIES = {
    "qwen3": ("qwen3_moe", ONLY_EXPERTS, {"num_experts": EXPERTS, "head_dim": 128, "norm_topk_prob": True}, {}),
    "deepseek-v2": ("deepseek_v2", ONLY_ROUTED, V2, APART),
    "deepseek-v3": ("deepseek_v3", ONLY_ROUTED, V3, APART),
    "deepseek-v3-fused": ("deepseek_v3", ONLY_EXPERTS, V3, FUSED),
}


def save(folder, family):
    model_type, plain, settings, _ = FAMILIES[family]
    saved = save_model(folder, model_type, WRITERS["block"], plain, num_experts_per_tok=3, **settings)
    saved.exact.model.layers[1].mlp.num_experts = EXPERTS  # which DeepSeek-V2's lacks in transformers 5.12
    return saved


def assert_right(model, saved, target, tokens=40):
    x, bound = torch.randn(tokens, 256).bfloat16(), oracle.Bound(*(2 * each for each in target.layer_bound))
    expected = saved.exact.model.layers[1].mlp(x.float()[None])[0].double()
    # Only on a GPU does DeepSeek's block leave the routed scale to its experts.
    with mock.patch("sglang.srt.models.deepseek_v2._is_musa", DEVICE == "cpu"):
        oracle.assert_close(model.model.layers[1].mlp(x.to(DEVICE)).cpu(), expected, bound)


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(blocks, "moe_block", lambda *a, **k: made.append(a) or fp8moe.moe_block(*a, **k))
    return made


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_is_one_call_and_takes_new_weights(tmp_path, target, family, calls):
    old, new = save(tmp_path / "old", family), save(tmp_path / "new", family)
    with engine(target.options, model_path=str(old.folder), **FAMILIES[family][3]) as arguments:
        model = load_model(arguments)
        for tokens in (1, 70):
            assert_right(model, old, target, tokens)
        model.load_weights(item for item in new.tensors().items() if ".mlp." in item[0])
        assert_right(model, new, target)
    assert len(calls) == 3


@pytest.mark.parametrize("target", TARGETS)
def test_a_fused_shared_expert_counts_once_under_sglangs_routing(tmp_path, target):
    saved = save(tmp_path, "deepseek-v3-fused")
    with engine(target.options, model_path=str(saved.folder), **FUSED) as arguments:
        experts, exact = load_model(arguments).model.layers[1].mlp.experts, saved.exact.model.layers[1].mlp
        x, weights, ids = torch.randn(9, 256).bfloat16(), torch.rand(9, 4), torch.rand(9, EXPERTS).topk(4).indices
        weights[:, -1], ids[:, -1] = 1 / 2.5, EXPERTS
        expected = 2.5 * exact.experts(x.float(), ids[:, :-1], weights[:, :-1]) + exact.shared_experts(x.float())
        assert experts.quant_method.last_is_shared
        oracle.assert_close(run_moe(experts, x, weights, ids.int()), expected.double(), target.layer_bound)


@pytest.mark.parametrize("target", TARGETS)
def test_experts_that_get_other_tokens_than_the_gate_take_sglangs_choices(tmp_path, target, calls):
    saved = save(tmp_path, "qwen3")
    with engine(target.options, model_path=str(saved.folder)) as arguments:
        block, (x, others) = load_model(arguments).model.layers[1].mlp, torch.randn(2, 9, 256, device=DEVICE).bfloat16()
        y = block.experts(others, block.topk(x, block.gate(x)[0]))
        expected = block.experts(others, block.topk(x, torch.nn.functional.linear(x, block.gate.weight)))
    assert torch.equal(y, expected) and not calls


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({"enable_return_routed_experts": True}, {}),
        ({"expert_distribution_recorder_mode": "stat"}, {}),
        ({}, expert_parallel(0, 2)),
    ],
    ids=["capture", "recorder", "expert-parallel"],
)
def test_anything_that_needs_the_routing_keeps_sglangs_gate(tmp_path, options, place):
    with engine(model_path=str(save(tmp_path, "qwen3").folder), **options) as arguments, as_rank(**place):
        logits, _ = load_model(arguments).model.layers[1].mlp.gate(torch.randn(3, 256, device=DEVICE).bfloat16())
    assert logits.shape == (3, EXPERTS)


def test_data_parallel_attention_keeps_sglangs_gate(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks.dp_attention, "is_dp_attention_enabled", lambda: True)
    with engine(model_path=str(save(tmp_path, "qwen3").folder)) as arguments:
        logits, _ = load_model(arguments).model.layers[1].mlp.gate(torch.randn(3, 256, device=DEVICE).bfloat16())
    assert logits.shape == (3, EXPERTS)
