"""`route` chooses and weighs as the routers of transformers' models do."""

import importlib

import pytest
import torch

import fp8moe

transformers = pytest.importorskip("transformers", minversion="5.17")

TOKENS, HIDDEN = 200, 32
V3_RULE = {"scoring": "sigmoid", "group_score": "top2_sum", "scale": 2.5}
V2_CONFIG = {"num_experts_per_tok": 6, "routed_scaling_factor": 16.0}
V3_CONFIG = {"num_experts_per_tok": 8, "routed_scaling_factor": 2.5}
# The model type, its router's class, its configuration, and the same rule for `route`.
MODELS = {
    "mixtral": ("mixtral", "MixtralTopKRouter", {"num_local_experts": 8, "num_experts_per_tok": 2}, {}),
    "qwen3": (
        "qwen3_moe",
        "Qwen3MoeTopKRouter",
        {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
        {},
    ),
    "qwen3-unnormalized": (
        "qwen3_moe",
        "Qwen3MoeTopKRouter",
        {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": False},
        {"renormalize": False},
    ),
    "gpt-oss": ("gpt_oss", "GptOssTopKRouter", {"num_local_experts": 128, "num_experts_per_tok": 4}, {}),
    "deepseek-v2-lite": (
        "deepseek_v2",
        "DeepseekV2TopkRouter",
        {**V2_CONFIG, "n_routed_experts": 64, "topk_method": "greedy"},
        {"renormalize": False, "scale": 16.0},
    ),
    "deepseek-v2": (
        "deepseek_v2",
        "DeepseekV2TopkRouter",
        {**V2_CONFIG, "n_routed_experts": 160, "topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3},
        {"renormalize": False, "scale": 16.0, "groups": 8, "top_groups": 3},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        "DeepseekV3TopkRouter",
        {**V3_CONFIG, "n_routed_experts": 256, "n_group": 8, "topk_group": 4},
        {**V3_RULE, "groups": 8, "top_groups": 4},
    ),
    "deepseek-v3-one-group": (
        "deepseek_v3",
        "DeepseekV3TopkRouter",
        {**V3_CONFIG, "n_routed_experts": 384, "n_group": 1, "topk_group": 1},
        {**V3_RULE, "groups": 1, "top_groups": 1},
    ),
    "deepseek-v4": (
        "deepseek_v4",
        "DeepseekV4TopKRouter",
        {"n_routed_experts": 256, "num_experts_per_tok": 6, "routed_scaling_factor": 1.5},
        {"scoring": "sqrt_softplus", "scale": 1.5},
    ),
}


def random_router(model_type, class_name, options):
    config = transformers.AutoConfig.for_model(model_type, hidden_size=HIDDEN, **options)
    modeling = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    router = getattr(modeling, class_name)(config).requires_grad_(False)
    for tensor in router.state_dict().values():
        tensor.normal_(std=0.25)
    return router


def by_id(weights, ids):
    """DeepSeek's routers give their experts in no set order."""
    ids, order = ids.long().sort(dim=1)
    return weights.gather(1, order), ids


@pytest.mark.parametrize("model", MODELS)
def test_route_matches_the_router(any_device, model):
    model_type, class_name, options, rule = MODELS[model]
    router, x = random_router(model_type, class_name, options), torch.randn(TOKENS, HIDDEN)
    logits, *expected = router(x)
    expected_weights, expected_ids = by_id(*expected)
    bias = getattr(router, "e_score_correction_bias", None)
    bias = None if bias is None else bias.to(any_device)
    results = fp8moe.route(logits.to(any_device), options["num_experts_per_tok"], bias=bias, **rule)
    weights, ids = by_id(*(result.cpu() for result in results))

    # A token whose experts change under a nudge has a near-tie, which either side may round its own way.
    nudged = [by_id(*router(x + 2e-5 * torch.randn_like(x))[1:])[1] for _ in range(16)]
    is_sure = (torch.stack(nudged) == expected_ids).all(dim=2).all(dim=0)
    assert is_sure.sum() >= 0.95 * TOKENS
    assert torch.equal(ids[is_sure], expected_ids[is_sure])
    torch.testing.assert_close(weights[is_sure], expected_weights[is_sure], rtol=1e-5, atol=0)
