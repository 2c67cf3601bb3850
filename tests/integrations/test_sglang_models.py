"""SGLang's real models, made and filled by its own loader from tiny checkpoints."""

import pytest
import torch

import oracle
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
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048, "rope_theta": 1e4}
    settings = {
        "routed_scaling_factor": 2.5,
        "rope_parameters": yarn,
        "num_experts_per_tok": 2,
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    }
    saved = save_model(tmp_path, "deepseek_v3", WRITERS["block"], ONLY_EXPERTS, **settings)
    with engine(target.options, model_path=str(saved.folder), enforce_shared_experts_fusion=True) as arguments:
        block = load_model(arguments).model.layers[1].mlp
        x = routed_batch(models.EXPERTS, 256)[0].to(DEVICE)
        y = block.experts(x, block.topk(x, torch.nn.functional.linear(x.float(), block.gate.weight.float())))
    assert block.experts.num_local_experts == models.EXPERTS + 1
    oracle.assert_close(y.cpu(), saved.exact.model.layers[1].mlp(x.cpu().float()[None])[0].double(), target.layer_bound)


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
