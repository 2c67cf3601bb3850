"""SGLang's real MoE layer and weight loader, with the plugin. These run wherever SGLang is installed."""

import concurrent.futures
import dataclasses
import re

import pytest
import torch

import fp8moe
import oracle
from checkpoints import EXPERTS, W4AFP8, per_expert_layer
from fp8moe import Activation
from int4_checkpoints import gptq, pack_quantized
from sglang_layers import (
    TARGETS,
    WRITERS,
    StandardTopKOutput,
    engine,
    expert_parallel,
    feed_moe,
    finish_loading,
    load_moe,
    make_moe,
    parameter_for,
    quant_config,
    routed_batch,
    run_moe,
    tensor_parallel,
    utils,
)

SILU, BLOCK = Activation("silu"), WRITERS["block"]
SERVED = [
    *("autofp8", "block", "block64", "v4_block", "v4_fp4", "minimax", "modelopt_fp8", "modelopt_mxfp8"),
    *("modelopt_nvfp4", "ct_tensor", "ct_channel", "ct_block", "ct_mxfp8", "ct_nvfp4", "ct_mxfp4"),
    *("ct", "ct_asymmetric", "ct_rows", "awq", "gptq"),
]


@pytest.fixture(params=TARGETS)
def target(request):
    with engine(request.param.options):
        yield request.param


def batch_of(written, tokens=9):
    return routed_batch(written.experts, written.hidden, tokens)


def shards(config, written, parallel, size=2, **options):
    return [load_moe(config, written, parallel(rank, size), **options) for rank in range(size)]


def assert_sum_to(written, ranks, target, activation=SILU, factor=1.0):
    batch = batch_of(written)
    outputs = torch.stack([run_moe(layer, *batch) for layer in ranks])
    oracle.assert_close(outputs.double().sum(0), factor * written.output(*batch, activation), target.layer_bound)
    assert all(layer.quant_method.packed.backend == target.backend for layer in ranks)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("writer", SERVED)
def test_each_checkpoint_on_one_rank_and_on_two(target, writer, size):
    written = per_expert_layer(WRITERS[writer], intermediate=256)
    ranks = shards(quant_config(WRITERS[writer]), written, tensor_parallel, size)
    assert_sum_to(written, ranks, target)
    kept = {name for name, parameter in ranks[0].named_parameters() if parameter.numel() > written.experts}
    assert kept and all(name.startswith("packed_") for name in kept)


@pytest.mark.parametrize("writer", [name for name in SERVED if name not in ("ct_mxfp4", "modelopt_mxfp8")])
def test_the_parameters_are_the_checkpoints_since_some_models_check_that(target, writer):
    written = per_expert_layer(WRITERS[writer], experts=1, intermediate=256)
    names = {parameter_for(name)[0] for name in written.tensors if not name.endswith(".bias")}
    assert set(dict(make_moe(quant_config(WRITERS[writer]), written).named_parameters())) == names


@pytest.mark.parametrize(
    ("writer", "widths"),
    [
        *[("block", [192]), ("block", [200]), ("block", [128, 64]), ("ct_block", [256, 128])],
        *[("block", [64, 64, 128, 128]), ("autofp8", [100, 100]), ("ct_channel", [36, 36, 36])],
        *[("awq", [256, 128]), ("awq", [64, 64]), ("gptq", [256, 128]), ("ct_64", [128, 64])],
        *[("v4_fp4", [64, 32]), ("minimax", [64, 32]), ("modelopt_nvfp4", [32, 16])],
    ],
    ids=str,
)
def test_any_width_is_cut_along_its_blocks(target, writer, widths):
    written = per_expert_layer(WRITERS[writer], intermediate=sum(widths))
    ranks = shards(quant_config(WRITERS[writer]), written, tensor_parallel, len(widths))
    held = [repr(layer.quant_method.packed) for layer in ranks]
    assert [int(re.search(r"w2 \[3, 256, (\d+)\]", each)[1]) for each in held] == widths
    assert not re.search("64x64|32x32|fp8_group", " ".join(held))
    assert_sum_to(written, ranks, target)


@pytest.mark.parametrize("writer", ["block", "ct_nvfp4", "awq"])
def test_expert_parallel_ranks_sum_to_the_layer(target, writer):
    written = per_expert_layer(WRITERS[writer], experts=4)
    assert_sum_to(written, shards(quant_config(WRITERS[writer]), written, expert_parallel), target)


@pytest.mark.parametrize("parallel", [tensor_parallel, expert_parallel])
def test_16_bit_experts_become_mxfp8(target, parallel):
    written = per_expert_layer(WRITERS["16-bit"], experts=4)
    ranks = shards(quant_config(WRITERS["16-bit"]), written, parallel)
    rounded = {
        name: oracle.values(fp8moe.quantize(getattr(written, name).bfloat16(), "mxfp8")) for name in ("w13", "w2")
    }
    assert_sum_to(dataclasses.replace(written, **rounded), ranks, target)


@pytest.mark.parametrize(
    ("algorithm", "writer"), [("FP8", "autofp8"), ("MXFP8", "minimax"), ("NVFP4", "modelopt_nvfp4")]
)
def test_modelopts_mixed_precision_goes_by_the_layer(target, algorithm, writer):
    layers = {EXPERTS: {"quant_algo": algorithm}, "lm_head": {"quant_algo": "NVFP4", "group_size": 16}}
    config = quant_config(WRITERS["modelopt_fp8"], quant_algo="MIXED_PRECISION", quantized_layers=layers)
    written = per_expert_layer(WRITERS[writer])
    assert_sum_to(written, [load_moe(config, written)], target)


def test_deepseek_v4s_nvfp4_export(target):
    from sglang.srt.layers.quantization.modelopt_quant import HybridFp8NvFp4Config

    for ignored, writer in (([], "modelopt_nvfp4"), ([EXPERTS], "v4_fp4")):
        dense = quant_config(WRITERS["v4_fp4"], moe_quant_algo="NVFP4")
        config = HybridFp8NvFp4Config(dense, quant_config(WRITERS["modelopt_nvfp4"], ignore=ignored))
        written = per_expert_layer(WRITERS[writer])
        assert_sum_to(written, [load_moe(config, written)], target)


def test_compressed_mxfp4_under_the_name_that_kimi_k3_gives_it(target):
    written = per_expert_layer(WRITERS["ct_mxfp4"])
    written.tensors = {name.replace("weight_packed", "weight"): each for name, each in written.tensors.items()}
    assert_sum_to(written, [load_moe(quant_config(WRITERS["ct_mxfp4"]), written)], target)


@pytest.mark.parametrize("parallel", [tensor_parallel, expert_parallel])
def test_biases_count_once(target, parallel):
    written = per_expert_layer(BLOCK, experts=4, intermediate=192, biases=True)
    assert_sum_to(written, shards(quant_config(BLOCK), written, parallel, with_bias=True), target)


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"activation": "gelu"}, Activation("gelu")),
        ({"activation": "gelu_tanh"}, Activation("gelu_tanh")),
        ({"swiglu_limit": 0.5}, Activation("silu", limit=0.5)),
        ({"gemm1_clamp_limit": 0.5}, Activation("swiglustep", limit=0.5)),
        ({"gemm1_clamp_limit": 0.75, "gemm1_alpha": 3.0}, Activation("swiglu_oai", limit=0.75, alpha=3.0)),
        ({"activation": "situ"}, Activation("situ", up_softcap=torch.inf)),
        (
            {"activation": "situ", "gemm1_alpha": 0.5, "gemm1_clamp_limit": 0.75},
            Activation("situ", gate_softcap=0.5, up_softcap=0.75),
        ),
        ({"activation": "relu2"}, Activation("relu2")),
        ({"activation": "relu2", "gemm1_clamp_limit": 0.75}, Activation("relu2", up_softcap=0.75)),
        *(({"activation": name}, Activation(f"{name}_no_mul")) for name in ("silu", "gelu", "gelu_tanh")),
    ],
    ids=str,
)
@pytest.mark.parametrize("writer", ["modelopt_fp8", "modelopt_nvfp4"])
def test_activations(target, writer, settings, activation):
    written = per_expert_layer(WRITERS[writer], roles=("gate_proj", "up_proj", "down_proj")[not activation.gated :])
    options = {"is_gated": activation.gated, "gate_up_interleaved": False, **settings}
    assert_sum_to(
        written, shards(quant_config(WRITERS[writer]), written, tensor_parallel, **options), target, activation
    )


def test_the_routed_scaling_factor_is_applied_once(target):
    written = per_expert_layer(WRITERS["modelopt_nvfp4"])  # whose own method leaves the factor to top-k
    layer = load_moe(quant_config(WRITERS["modelopt_nvfp4"]), written, routed_scaling_factor=2.5)
    assert not layer.should_fuse_routed_scaling_factor_in_topk
    assert_sum_to(written, [layer], target, factor=2.5)
    layer.should_fuse_routed_scaling_factor_in_topk = True
    assert_sum_to(written, [layer], target)


def test_the_router_weight_on_the_input(target):
    written = per_expert_layer(BLOCK)
    layer = load_moe(quant_config(BLOCK), written, top_k=1, apply_router_weight_on_input=True)
    x, weights, ids = batch_of(written)
    expected = written.output(x.double() * weights[:, :1], torch.ones(len(x), 1), ids[:, :1], SILU)
    oracle.assert_close(run_moe(layer, x, weights[:, :1], ids[:, :1]), expected, target.layer_bound)


def test_padding_and_empty_batches_and_that_the_tokens_stay(target):
    written = per_expert_layer(BLOCK)
    layer, (x, weights, ids) = load_moe(quant_config(BLOCK), written), target.put(batch_of(written))
    ids[6:], before = -1, x.clone()
    y = run_moe(layer, x, weights, ids)
    oracle.assert_same_bits(x, before)
    oracle.assert_close(
        y[:6], written.output(*(part[:6].cpu() for part in (x, weights, ids)), SILU), target.layer_bound
    )
    assert not y[6:].any()
    assert run_moe(layer, x[:0], weights[:0], ids[:0]).shape == (0, written.hidden)


def test_scales_that_the_model_writes_with_no_loader(target):
    written = per_expert_layer(WRITERS["ct_channel"])
    layer = make_moe(quant_config(WRITERS["ct_channel"]), written)
    for expert in range(written.experts):
        layer.w2_weight_scale.data[expert] = written.tensors.pop(f"{EXPERTS}.{expert}.down_proj.weight_scale")
    feed_moe(layer, written.tensors)
    assert_sum_to(written, [finish_loading(layer)], target)


@pytest.mark.parametrize("writer", ["autofp8", "block", "ct_mxfp8", "ct_nvfp4", "awq"])
def test_experts_can_be_moved_as_the_load_balancer_moves_them(target, writer):
    written = per_expert_layer(WRITERS[writer])
    with engine(target.options, enable_eplb=True):
        layer = make_moe(quant_config(WRITERS[writer]), written)
        feed_moe(layer, written.tensors)  # some models list their experts' tensors at this point
    for name, parameter in layer.named_parameters():
        if utils.filter_moe_weight_param_global_expert(name, parameter, written.experts):
            parameter.data.copy_(torch.cat([parameter.data[-1:], parameter.data[:-1]]))
    moved = dataclasses.replace(written, w13=written.w13.roll(1, 0), w2=written.w2.roll(1, 0))
    assert_sum_to(moved, [finish_loading(layer)], target)


@pytest.mark.parametrize("writer", ["autofp8", "block", "v4_fp4", "ct_nvfp4", "ct_asymmetric", "gptq", "16-bit"])
def test_an_update_in_any_order_and_from_threads_writes_in_place(target, writer):
    config, rank = quant_config(WRITERS[writer]), expert_parallel(1, 2)
    old, new = (per_expert_layer(WRITERS[writer], experts=4) for _ in range(2))
    layer, batch = load_moe(config, old, rank), batch_of(old)
    places = {name: parameter.data_ptr() for name, parameter in layer.named_parameters()}
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: feed_moe(layer, {name: new.tensors[name]}), sorted(new.tensors, reverse=True)))
    assert {name: parameter.data_ptr() for name, parameter in layer.named_parameters()} == places
    expected = run_moe(load_moe(config, new, rank), *batch)
    oracle.assert_same_bits(run_moe(layer, *batch), expected)
    oracle.assert_same_bits(run_moe(finish_loading(layer), *batch), expected)


def test_half_an_update_is_never_served(target):
    old, new = per_expert_layer(BLOCK), per_expert_layer(BLOCK)
    layer, missing = load_moe(quant_config(BLOCK), old), "nothing has loaded w2_weight_scale_inv of its expert 1$"
    del new.tensors[f"{EXPERTS}.1.down_proj.weight_scale_inv"]
    feed_moe(layer, new.tensors)
    with pytest.raises(ValueError, match=missing):
        run_moe(layer, *batch_of(old))
    with pytest.raises(ValueError, match=missing):
        finish_loading(layer)
    assert_sum_to(old, [layer], target)


@pytest.mark.gpu
@pytest.mark.graph
def test_a_captured_graph_sees_new_tokens_and_an_update(target):
    old, new = per_expert_layer(BLOCK), per_expert_layer(BLOCK)
    layer, (x, weights, ids) = load_moe(quant_config(BLOCK), old), target.put(batch_of(old))
    routing, graph = StandardTopKOutput(weights, ids, None), torch.cuda.CUDAGraph()
    layer(x, routing)
    with torch.cuda.graph(graph):
        y = layer(x, routing)
    feed_moe(layer, new.tensors)
    x.normal_()
    graph.replay()
    oracle.assert_close(y.cpu(), new.output(x.cpu(), weights.cpu(), ids.cpu(), SILU), target.layer_bound)


def test_deterministic_inference(target):
    written = per_expert_layer(WRITERS["autofp8"])
    with engine(target.options, enable_deterministic_inference=True):
        layer = load_moe(quant_config(WRITERS["autofp8"]), written)
    x, weights, ids = batch_of(written, 300)
    assert layer.quant_method.packed._options.batch_invariant
    oracle.assert_same_bits(run_moe(layer, x[:3], weights[:3], ids[:3]), run_moe(layer, x, weights, ids)[:3])


@pytest.mark.parametrize("writer", ["block", "autofp8", "ct_mxfp8", "modelopt_nvfp4", "v4_fp4", "awq", "16-bit"])
def test_dummy_weights_load(target, writer):
    from sglang.srt.model_loader.weight_utils import initialize_dummy_weights

    written = per_expert_layer(WRITERS[writer])
    with engine(target.options, load_format="dummy"):
        layer = make_moe(quant_config(WRITERS[writer]), written)
        initialize_dummy_weights(layer)
        assert run_moe(finish_loading(layer), *batch_of(written)).isfinite().all()


@pytest.mark.parametrize(
    ("writer", "options", "weight_only"),
    [
        *[("block", {}, None), ("ct_mxfp8", {}, None), ("16-bit", {}, None), ("modelopt_fp8", {}, None)],
        *[("ct", {}, True), ("awq", {}, True), ("block", {"weight_only": True}, True)],
    ],
)
def test_the_checkpoint_or_the_user_decides_the_activations(writer, options, weight_only):
    with engine(options):
        layer = load_moe(quant_config(WRITERS[writer]), per_expert_layer(WRITERS[writer]))
    assert layer.quant_method.packed._options.weight_only is weight_only


def test_fp8_weights_with_no_declared_activations_keep_16_bits():
    groups = WRITERS["ct_channel"].config()["quantization_config"]["config_groups"]
    groups["group_0"]["input_activations"] = None
    with engine():
        config = quant_config(WRITERS["ct_channel"], config_groups=groups)
        assert load_moe(config, per_expert_layer(WRITERS["ct_channel"])).quant_method.packed._options.weight_only


@pytest.mark.parametrize("is_ignored", [False, True])
def test_16_bit_experts_such_as_a_drafts_keep_sglangs_runner(target, is_ignored):
    config = quant_config(BLOCK, ignored_layers=[EXPERTS]) if is_ignored else None
    method = make_moe(config, per_expert_layer(WRITERS["16-bit"])).quant_method
    assert (type(method).__name__, method.runner.runner_backend.value) == ("UnquantizedFusedMoEMethod", "triton")


def test_without_the_flag_sglang_keeps_its_method():
    with engine(moe_runner_backend="triton"):
        assert type(make_moe(quant_config(BLOCK), per_expert_layer(BLOCK)).quant_method).__name__ == "Fp8MoEMethod"


@pytest.mark.parametrize(
    ("suffix", "change", "named"),
    [
        ("weight_scale_inv", lambda scale: -scale, f"cannot run {EXPERTS}: scale of w2: .* in expert 1"),
        ("weight_scale_inv", None, "scale of w2: .* NaN .* in expert 1"),
        ("weight", None, "nothing has loaded w2_weight of its expert 1"),
        ("weight", torch.Tensor.bfloat16, "w2_weight: expected torch.float8_e4m3fn, got torch.bfloat16"),
        ("weight", torch.Tensor.t, r"w2_weight: expected shape \[256, 128\], got \[128, 256\]"),
    ],
)
def test_a_bad_tensor_is_named(target, suffix, change, named):
    written, name = per_expert_layer(BLOCK), f"{EXPERTS}.1.down_proj.{suffix}"
    tensor = written.tensors.pop(name)
    written.tensors |= {name: change(tensor)} if change else {}
    with pytest.raises(ValueError, match=named):
        load_moe(quant_config(BLOCK), written)


@pytest.mark.parametrize(
    ("writer", "options", "named"),
    [
        (pack_quantized(32, num_bits=8), {}, "is INT8 with groups of 32"),
        (pack_quantized(16), {}, "is INT4 with groups of 16"),
        (W4AFP8, {}, "and not pack-quantized"),
        (gptq(bits=8), {}, "is INT8 with groups of 128"),
        (gptq(desc_act=True), {}, "act-order"),
        (WRITERS["modelopt_channel"], {}, "FP8_PER_CHANNEL_PER_TOKEN"),
        (BLOCK, {"activation": "relu2"}, "no activation relu2 with a gate"),
        (BLOCK, {"activation": "gelu", "swiglu_limit": 1.0}, "no activation gelu with a gate, and a clamp"),
        (BLOCK, {"gemm1_alpha": 1.0}, "needs a gemm1_clamp_limit"),
        (BLOCK, {"no_combine": True, "inplace": False}, "unsummed"),
        (BLOCK, {"use_weight_loader_fused": True}, "stacks of experts"),
        (BLOCK, {"use_presharded_weights": True}, "already cut"),
        (BLOCK, {"gemm1_alpha": 1.0, "gemm1_clamp_limit": 7.0}, "interleaved"),
    ],
)
def test_unsupported_layers_are_refused_by_name(writer, options, named):
    with engine(), pytest.raises(ValueError, match=named):
        make_moe(quant_config(writer), per_expert_layer(WRITERS["16-bit"]), tensor_parallel(0, 2), **options)
