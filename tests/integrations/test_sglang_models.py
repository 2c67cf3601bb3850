"""SGLang's real models, made and filled by its own loader from tiny checkpoints."""

import pytest
import torch

import oracle
from fp8moe.integrations.serving import dense_fp8
from sglang_layers import (
    DEVICE,
    TARGETS,
    WRITERS,
    FusedMoE,
    as_rank,
    engine,
    load_model,
    models,
    routed_batch,
    run_moe,
    save_model,
)

ONLY_EXPERTS = {r"^(?!.*experts\.)": None}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048, "rope_theta": 1e4}
DEEPSEEK = {
    "routed_scaling_factor": 2.5,
    "rope_parameters": YARN,
    "num_experts_per_tok": 2,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}


def experts_of(model, layer=1):
    return next(each for each in model.model.layers[layer].modules() if isinstance(each, FusedMoE))


@torch.no_grad()
def assert_match(saved, ranks, target):
    x, weights, ids = routed_batch(models.EXPERTS, 256)
    expected = saved.exact.model.layers[1].mlp.experts(x.float(), ids.long(), weights)
    total = sum(run_moe(experts_of(model), x, weights, ids).double() for model in ranks)
    oracle.assert_close(total, expected.double(), target.layer_bound)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("family", "writer"), [("qwen3_moe", "ct_mxfp4"), ("qwen3_moe", "modelopt_nvfp4"), ("mixtral", "minimax")]
)
def test_a_model_loads_and_takes_new_weights(tmp_path, target, family, writer):
    old, new = (save_model(tmp_path / name, family, WRITERS[writer], head_dim=128) for name in ("old", "new"))
    with engine(target.options, model_path=str(old.folder)) as arguments:
        model = load_model(arguments)
        assert_match(old, [model], target)
        for item in new.tensors().items():  # as updates from tensors arrive, with no call at their end
            model.load_weights([item])
        assert_match(new, [model], target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("kind", "size"), [("tp", 1), ("tp", 2), ("tp", 4), ("ep", 2)])
def test_gpt_oss_whose_last_rank_is_short_or_empty(tmp_path, target, kind, size):
    saved = save_model(tmp_path, "gpt_oss", WRITERS["gpt_oss"], ONLY_EXPERTS, intermediate_size=160, swiglu_limit=7.0)
    with engine(target.options, model_path=str(saved.folder), dtype="bfloat16") as arguments:
        ranks = []
        for rank in range(size):
            with as_rank(**{f"moe_{kind}_rank": rank, f"moe_{kind}_size": size}):
                ranks.append(load_model(arguments))
        assert_match(saved, ranks, target)


@pytest.mark.parametrize("target", TARGETS)
@torch.no_grad()
def test_deepseek_v3_with_its_shared_expert_fused(tmp_path, target):
    saved = save_model(tmp_path, "deepseek_v3", WRITERS["block"], ONLY_EXPERTS, **DEEPSEEK)
    with engine(target.options, model_path=str(saved.folder), enforce_shared_experts_fusion=True) as arguments:
        block = load_model(arguments).model.layers[1].mlp
        x = routed_batch(models.EXPERTS, 256)[0].to(DEVICE)
        y = block.experts(x, block.topk(x, torch.nn.functional.linear(x.float(), block.gate.weight.float())))
    assert block.experts.num_local_experts == models.EXPERTS + 1
    oracle.assert_close(y.cpu(), saved.exact.model.layers[1].mlp(x.cpu().float()[None])[0].double(), target.layer_bound)


@pytest.mark.parametrize("target", TARGETS)
@torch.no_grad()
def test_on_hopper_a_models_dense_fp8_layers_are_ours_and_take_new_weights(tmp_path, monkeypatch, target):
    monkeypatch.setattr(dense_fp8, "is_hopper", lambda: True)
    old, new = (save_model(tmp_path / name, "qwen3_moe", WRITERS["block"], head_dim=128) for name in ("old", "new"))
    with engine(target.options, model_path=str(old.folder)) as arguments:
        model, x = load_model(arguments), routed_batch(models.EXPERTS, 256)[0]
        for saved in (old, new):
            exact, layer = saved.exact.model.layers[1].self_attn, model.model.layers[1].self_attn.qkv_proj
            expected = torch.cat([each(x.float()) for each in (exact.q_proj, exact.k_proj, exact.v_proj)], 1)
            assert layer.quant_method.packed.backend == target.backend
            oracle.assert_close(layer(x.to(DEVICE))[0].cpu(), expected.double(), target.gemm_bound)
            model.load_weights(new.tensors().items())


@pytest.mark.parametrize("writer", ["block", "autofp8"])
@pytest.mark.parametrize("target", TARGETS)
@torch.no_grad()
def test_on_hopper_deepseek_runs_its_shared_expert_and_attention_on_ours(tmp_path, monkeypatch, target, writer):
    monkeypatch.setattr(dense_fp8, "is_hopper", lambda: True)
    saved = save_model(tmp_path, "deepseek_v3", WRITERS[writer], {"kv_b_proj": None}, q_lora_rank=128, **DEEPSEEK)
    plain = ["lm_head", *(f"model.layers.{index}.self_attn.kv_b_proj" for index in (0, 1))]
    saved.edit(quantization_config=WRITERS[writer].settings | {"ignored_layers": plain})
    with engine(target.options, model_path=str(saved.folder), disable_shared_experts_fusion=True) as arguments:
        layer, exact = load_model(arguments).model.layers[1], saved.exact.model.layers[1]
        x, attention = routed_batch(models.EXPERTS, 256)[0], layer.self_attn
        ours = [attention.fused_qkv_a_proj_with_mqa, attention.q_b_proj, attention.o_proj]
        ours += [layer.mlp.shared_experts.gate_up_proj, layer.mlp.shared_experts.down_proj]
        assert {each.quant_method.packed.backend for each in ours} == {target.backend}
        y = layer.mlp.shared_experts(x.to(DEVICE))
    oracle.assert_close(y.cpu(), exact.mlp.shared_experts(x.float()).double(), target.layer_bound)


def test_16_bit_experts_need_the_word_to_be_quantized_unless_they_are_a_drafts(tmp_path):
    folder = str(save_model(tmp_path, "qwen3_moe", WRITERS["16-bit"]).folder)
    with engine(model_path=folder) as arguments:
        with pytest.raises(ValueError, match="only 16-bit experts; add --quantization mxfp8"):
            load_model(arguments)
        assert experts_of(load_model(arguments, is_draft=True)).runner.runner_backend.is_triton()
    with engine(model_path=folder, quantization="mxfp8") as arguments:
        assert "mxfp8" in repr(experts_of(load_model(arguments)).quant_method.packed)


@pytest.mark.parametrize(
    ("family", "writer", "named"),
    [("qwen3", "ct_mxfp8", "has none of SGLang's FusedMoE layers"), ("qwen3_moe", "w4afp8", "'w4afp8' checkpoints")],
)
def test_a_model_that_the_flag_cannot_serve_is_refused(tmp_path, family, writer, named):
    folder = str(save_model(tmp_path, family, WRITERS[writer]).folder)
    with engine(model_path=folder) as arguments, pytest.raises(ValueError, match=named):
        load_model(arguments)
