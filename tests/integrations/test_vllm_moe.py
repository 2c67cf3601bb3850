"""vLLM's real MoE layer and weight loader, with the plugin. These run wherever vLLM is installed."""

import dataclasses
import pickle
import re

import pytest
import torch

import cases
import checkpoints
import fp8moe
import oracle
from checkpoints import BFLOAT16, EXPERTS, per_expert_layer
from fp8moe import Activation
from int4_checkpoints import awq, gptq, pack_quantized
from vllm_layers import (
    DEVICE,
    engine,
    expert_parallel,
    feed_moe,
    finish_loading,
    load_moe,
    make_moe,
    quant_config,
    run_moe,
    tensor_parallel,
)

reload = pytest.importorskip("vllm.model_executor.model_loader.reload")

INT4 = {
    **{"ct_int4": checkpoints.INT4, "ct_int4_32": pack_quantized(32), "ct_int4_zp": pack_quantized(64, False)},
    **{"awq": awq(), "gptq": gptq(64, idle_biases=True), "gptq_channel": gptq(-1)},
}
WRITERS = checkpoints.WRITERS | INT4
SILU, BLOCK = Activation("silu"), WRITERS["block"]
SERVED = [
    *("autofp8", "block", "block64", "modelopt_fp8", "modelopt_mxfp8", "modelopt_nvfp4"),
    *("ct_tensor", "ct_channel", "ct_block", "ct_mxfp8", "ct_nvfp4", "ct_mxfp4", *INT4),
]
ON_GPU = [cases.ON_SM90, cases.ON_SM80]


@pytest.fixture(params=ON_GPU if DEVICE == "cuda" else [pytest.param(cases.WEIGHT_ONLY_REFERENCE, id="reference")])
def target(request):
    with engine(**request.param.options):
        yield request.param


def batch_for(written, tokens=9):
    x, weights, _ = cases.random_batch(written, tokens, 2)
    return x, weights.float(), torch.rand(tokens, written.experts).argsort(1)[:, :2].int().contiguous()


def as_mxfp8(written):
    w13, w2 = (oracle.values(fp8moe.quantize(weight.bfloat16(), "mxfp8")) for weight in (written.w13, written.w2))
    return dataclasses.replace(written, w13=w13, w2=w2)


def assert_computes(ranks, written, target, activation=SILU, bound=None):
    batch = batch_for(written)
    assert {layer.quant_method.packed.backend for layer in ranks} == {target.backend}
    total = sum(run_moe(layer, *batch).double() for layer in ranks)
    oracle.assert_close(total, written.output(*batch, activation), bound or target.layer_bound)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("writer", SERVED)
def test_every_writer_whole_and_in_shards(target, writer, size):
    written, config = per_expert_layer(WRITERS[writer], intermediate=256), quant_config(WRITERS[writer])
    ranks = [load_moe(config, written, parallel=tensor_parallel(rank, size)) for rank in range(size)]
    assert_computes(ranks, written, target)
    held = [name for name, parameter in ranks[0].named_parameters() if parameter.numel()]
    assert all(re.search("^packed_|input|_shape$", name) for name in held)


@pytest.mark.parametrize(
    ("writer", "widths"),
    [
        *((writer, widths) for writer in ("block", "ct_block") for widths in ([192], [128, 64], [256, 128])),
        ("block", [64, 64, 128, 128]),
        ("block", [200]),
        ("awq", [256, 128]),
        ("awq", [64, 64]),
        ("gptq", [128, 64]),
        ("ct_int4", [64, 64, 128, 128]),
        ("ct_int4_zp", [128, 64]),
        *((writer, [64, 32]) for writer in ("ct_mxfp4", "ct_mxfp8", "modelopt_mxfp8")),
        ("modelopt_nvfp4", [32, 16]),
    ],
    ids=str,
)
def test_shards_off_the_grid_are_cut_along_the_blocks(target, writer, widths):
    config, size = quant_config(WRITERS[writer]), len(widths)
    first, second = (per_expert_layer(WRITERS[writer], intermediate=sum(widths)) for _ in range(2))
    ranks = [load_moe(config, first, parallel=tensor_parallel(rank, size)) for rank in range(size)]
    for layer, width in zip(ranks, widths, strict=True):
        assert f"w2 [3, 256, {width}]" in repr(layer.quant_method.packed)
        assert not re.search("64x64|32x32|fp8_group", repr(layer.quant_method.packed))
    assert_computes(ranks, first, target)
    for layer in ranks:
        reload.initialize_layerwise_reload(layer)
        feed_moe(layer, second.tensors)
        finish_loading(layer)
    assert_computes(ranks, second, target)


def test_a_width_off_the_grid_with_expert_parallelism_and_biases(target):
    written, config = per_expert_layer(BLOCK, experts=4, intermediate=192, biases=True), quant_config(BLOCK)
    for parallel in (expert_parallel, tensor_parallel):
        ranks = [load_moe(config, written, has_bias=True, parallel=parallel(rank, 2)) for rank in range(2)]
        assert_computes(ranks, written, target)


@pytest.mark.parametrize("intermediate", [192, 224])
def test_a_block_that_holds_both_gate_and_up_is_refused(target, intermediate):
    written = checkpoints.fused_layer(BLOCK, intermediate=intermediate)
    with pytest.raises(ValueError, match=r"gate and up share a grid|expected a whole projection"):
        load_moe(quant_config(BLOCK), written)


@pytest.mark.parametrize("intermediate", [192, 224])
def test_tensors_that_are_views_of_a_buffer_load(target, intermediate):
    written = per_expert_layer(BLOCK, intermediate=intermediate)
    for name, tensor in written.tensors.items():
        written.tensors[name] = torch.stack([tensor] * 3)[2]
    assert_computes([load_moe(quant_config(BLOCK), written)], written, target)


@pytest.mark.parametrize(
    ("writer", "options", "named"),
    [
        (gptq(), {"biases": True}, "it is not zero"),
        (dataclasses.replace(gptq(64), write=gptq(128).write), {}, "scale of w13"),
    ],
)
def test_gptq_tensors_that_the_layer_has_no_place_for_are_refused(target, writer, options, named):
    with pytest.raises((ValueError, RuntimeError), match=named):
        load_moe(quant_config(writer), per_expert_layer(writer, **options))


def test_a_model_that_cuts_off_the_grid_by_itself_is_refused(target):
    layer = make_moe(quant_config(BLOCK), per_expert_layer(BLOCK, intermediate=192)).routed_experts
    with pytest.raises(RuntimeError, match="its own loader"):
        finish_loading(layer)


@pytest.mark.parametrize("writer", ["ct_mxfp4", "16-bit"])
def test_shards_that_the_model_pads_run_unpadded(target, writer):
    written = per_expert_layer(WRITERS.get(writer, BFLOAT16), intermediate=128)
    padded = dataclasses.replace(written, w2=torch.empty(3, 256, 512))
    options = [{"intermediate_size_unpadded": 128, "parallel": tensor_parallel(rank, 2)} for rank in range(2)]
    ranks = [load_moe(quant_config(WRITERS.get(writer, BFLOAT16)), padded, **each) for each in options]
    assert "w2 [3, 256, 64]" in repr(ranks[0].quant_method.packed)
    assert_computes(ranks, as_mxfp8(written) if writer == "16-bit" else written, target)


@pytest.mark.parametrize("writer", ["block", "ct_channel", "ct_mxfp4"])
def test_interleaved_rows(target, writer):
    written = per_expert_layer(WRITERS[writer])
    layer = load_moe(quant_config(WRITERS[writer]), written, activation="swigluoai")
    sorted_rows = torch.cat([written.w13[:, 0::2], written.w13[:, 1::2]], 1)
    assert_computes([layer], dataclasses.replace(written, w13=sorted_rows), target, Activation("swiglu_oai"))


@pytest.mark.parametrize("writer", ["block", "modelopt_nvfp4", "ct_int4_zp"])
def test_expert_parallel_ranks_sum_to_the_layer(target, writer):
    written, config = per_expert_layer(WRITERS[writer], experts=5), quant_config(WRITERS[writer])
    assert_computes([load_moe(config, written, parallel=expert_parallel(r, 2)) for r in range(2)], written, target)


@pytest.mark.parametrize("parallel", [tensor_parallel, expert_parallel])
def test_16_bit_experts_become_mxfp8_as_they_arrive(target, parallel):
    written = per_expert_layer(BFLOAT16, experts=4)
    ranks = [make_moe(quant_config(BFLOAT16), written, parallel=parallel(r, 2)).routed_experts for r in range(2)]
    for layer in ranks:
        assert layer.w13_weight.is_meta
        feed_moe(layer, written.tensors)
        assert "mxfp8" in repr(layer.quant_method.packed)
        finish_loading(layer)
    assert_computes(ranks, as_mxfp8(written), target)


@pytest.mark.triton
@pytest.mark.parametrize("writer", ["block", "ct_mxfp8"])
def test_the_back_end_for_blackwell(writer):
    with engine(**cases.TRITON.options):
        written = per_expert_layer(WRITERS[writer])
        assert_computes([load_moe(quant_config(WRITERS[writer]), written)], written, cases.TRITON)


@pytest.mark.parametrize("writer", ["ct_tensor", "ct_channel", "ct_block", "ct_mxfp8", "ct_mxfp4", "ct_nvfp4"])
@pytest.mark.parametrize("is_declared", [False, True])
def test_activations_stay_in_16_bits_unless_the_checkpoint_declares_others(writer, is_declared):
    writer = WRITERS[writer] if is_declared else checkpoints.with_inputs(WRITERS[writer], None)
    with engine():
        written = per_expert_layer(writer)
        layer, batch = load_moe(quant_config(writer), written), batch_for(written, 300)
        packed = layer.quant_method.packed
        assert packed._options.weight_only is not True if is_declared else packed._options.weight_only
        if packed.backend == "sm90":
            assert packed._may_round_activations == (is_declared and writer.format != "nvfp4")
        bound = oracle.WEIGHT_ONLY_LAYER if not packed._may_round_activations else oracle.FP8_LAYER
        oracle.assert_close(run_moe(layer, *batch), written.output(*batch, SILU), bound)


def test_int4_that_declares_fp8_activations(target):
    writer = checkpoints.with_inputs(pack_quantized(128), {"type": "float", "strategy": "token", "dynamic": True})
    written = per_expert_layer(writer)
    assert_computes([load_moe(quant_config(writer), written)], written, target)


@pytest.mark.parametrize("writer", [awq(modules_to_not_convert=["experts"]), gptq(dynamic={"-:.*experts": {}})])
def test_experts_that_awq_or_gptq_skipped_stay_with_vllm(target, writer):
    method = make_moe(quant_config(writer), per_expert_layer(BFLOAT16)).routed_experts.quant_method
    assert type(method).__name__ == "UnquantizedFusedMoEMethod"


def test_biases_count_once(target):
    written = per_expert_layer(BLOCK, intermediate=256, biases=True)
    ranks = [load_moe(quant_config(BLOCK), written, has_bias=True, parallel=tensor_parallel(r, 2)) for r in range(2)]
    assert_computes(ranks, written, target)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu"}, Activation("gelu")),
        ({"activation": "gelu_tanh"}, Activation("gelu_tanh")),
        ({"swiglu_limit": 0.5}, Activation("silu", limit=0.5)),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.75, "swiglu_alpha": 3.0, "swiglu_beta": 1.0},
            Activation("swiglu_oai", limit=0.75, alpha=3.0),
        ),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.75},
            Activation("swiglu_oai", limit=0.75, alpha=1, beta=0),
        ),
        ({"activation": "swiglustep"}, Activation("swiglustep")),
        ({"activation": "swiglustep", "swiglu_limit": 0.5}, Activation("swiglustep", limit=0.5)),
        (
            {"activation": "situ", "activation_situ_beta": 0.5},
            Activation("situ", gate_softcap=0.5, up_softcap=torch.inf),
        ),
        (
            {"activation": "situ", "activation_situ_beta": 0.5, "activation_situ_linear_beta": 0.75},
            Activation("situ", gate_softcap=0.5, up_softcap=0.75),
        ),
    ],
)
def test_activations(target, options, activation):
    written = per_expert_layer(BLOCK)
    assert_computes([load_moe(quant_config(BLOCK), written, **options)], written, target, activation)


@pytest.mark.gpu  # vLLM refuses such layers on the CPU
@pytest.mark.parametrize("writer", ["modelopt_fp8", "modelopt_nvfp4"])
@pytest.mark.parametrize("function", ["relu2", "silu", "gelu", "gelu_tanh"])
def test_experts_with_no_gate(target, function, writer):
    written = per_expert_layer(WRITERS[writer], roles=("up_proj", "down_proj"))
    options = {"activation": f"{function}_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
    activation = Activation("relu2" if function == "relu2" else options["activation"])
    assert_computes([load_moe(quant_config(WRITERS[writer]), written, **options)], written, target, activation)


def test_router_weight_on_the_input(target):
    written = per_expert_layer(BLOCK)
    layer = load_moe(quant_config(BLOCK), written, top_k=1, apply_router_weight_on_input=True)
    x, weights, ids = (part if i == 0 else part[:, :1] for i, part in enumerate(batch_for(written)))
    expected = written.output(x.double() * weights, torch.ones_like(weights), ids, SILU)
    oracle.assert_close(run_moe(layer, x, weights, ids), expected, target.layer_bound)


def test_padded_rows_may_hold_anything(target):
    written = per_expert_layer(BLOCK)
    layer, (x, weights, ids) = load_moe(quant_config(BLOCK), written), batch_for(written)
    expected = written.output(x, weights, ids, SILU)
    x[6:], weights[6:], ids[6:], expected[6:] = torch.nan, torch.nan, -1, 0
    y = run_moe(layer, x, weights, ids.long())
    oracle.assert_close(y[:6], expected[:6], target.layer_bound)
    assert not y[6:].any()


@pytest.mark.parametrize("format", ["fp8_group", "fp8_channel", "fp8_tensor"])
def test_tokens_that_are_already_quantized(target, format, monkeypatch):
    written = per_expert_layer(BLOCK)
    layer, (x, weights, ids) = load_moe(quant_config(BLOCK), written), batch_for(written)
    sent = fp8moe.quantize(x.to(DEVICE), format)
    scale = sent.scale.mT.contiguous().mT if sent.scale.dim() else sent.scale  # DeepEP's are column-major
    dispatcher = layer.quant_method.moe_kernel.prepare_finalize
    monkeypatch.setattr(dispatcher, "prepare", lambda *_, **__: (sent.data, scale, None, None, None))
    expected = written.output(oracle.values(sent.to("cpu")), weights, ids, SILU)
    oracle.assert_close(run_moe(layer, torch.zeros_like(x), weights, ids), expected, target.layer_bound)


@pytest.fixture
def low_latency(monkeypatch):
    """A function from a rank of two to its parallel settings. vLLM's single-process masked dispatch plays DeepEP."""
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe.oracle import base
    from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

    def dispatcher(moe, **_):
        return BatchedPrepareAndFinalize(16, moe.num_local_experts, 1, moe.ep_rank)

    monkeypatch.setattr(base, "maybe_make_prepare_finalize", dispatcher)
    monkeypatch.setattr(all2all_utils, "maybe_roundup_layer_hidden_size", lambda hidden, *_: -(-hidden // 256) * 256)
    return lambda rank: expert_parallel(rank, 2) | {"dp_size": 2, "all2all_backend": "deepep_low_latency"}


@pytest.mark.parametrize("writer", ["block", "ct_channel", "modelopt_nvfp4", "ct_int4_32"])
def test_the_masked_layout(target, writer, low_latency):
    written, config = per_expert_layer(WRITERS[writer], experts=4), quant_config(WRITERS[writer])
    ranks = [load_moe(config, written, parallel=low_latency(rank)) for rank in range(2)]
    is_sent_in_fp8 = ranks[0].quant_method.moe_quant_config.quant_dtype is not None
    assert is_sent_in_fp8 == (not target.weight_only and writer in ("block", "ct_channel"))
    assert_computes(ranks, written, target)


@pytest.mark.parametrize("writer", ["block", "ct_int4_32", "ct_int4_zp"])
def test_a_hidden_size_that_the_dispatcher_pads(target, low_latency, writer):
    written, config = per_expert_layer(WRITERS[writer], experts=4, hidden=384), quant_config(WRITERS[writer])
    x, weights, ids = batch_for(written)
    ranks = [load_moe(config, written, parallel=low_latency(rank)) for rank in range(2)]
    total = sum(run_moe(layer, torch.nn.functional.pad(x, (0, 128)), weights, ids).double() for layer in ranks)
    oracle.assert_close(total[:, :384], written.output(x, weights, ids, SILU), target.layer_bound)


@pytest.mark.parametrize("writer", ["autofp8", "block", "ct_mxfp8", "ct_nvfp4", "ct_int4_zp"])
def test_experts_can_be_moved_as_the_load_balancer_moves_them(target, writer):
    written = per_expert_layer(WRITERS[writer])
    layer = load_moe(quant_config(WRITERS[writer]), written, parallel={"enable_eplb": True})
    for rows in layer.get_expert_weights():
        rows.copy_(rows.flip(0))
    assert_computes([layer], dataclasses.replace(written, w13=written.w13.flip(0), w2=written.w2.flip(0)), target)


@pytest.mark.parametrize("order", [sorted, list, reversed])
@pytest.mark.parametrize("writer", [*SERVED, "16-bit"])
def test_a_reload_writes_in_place(target, writer, order):
    writer, rank = WRITERS.get(writer, BFLOAT16), {"parallel": expert_parallel(0, 2)}
    first, second = per_expert_layer(writer), per_expert_layer(writer)
    layer, batch = load_moe(quant_config(writer), first, **rank), batch_for(first)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    for tensor in layer.quant_method.packed.tensors():  # as after a sleep that discards the weights
        tensor.view(torch.uint8).fill_(255)
    reload.initialize_layerwise_reload(layer)
    feed_moe(layer, {name: second.tensors[name] for name in order(second.tensors)})
    finish_loading(layer)
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses
    oracle.assert_same_bits(run_moe(layer, *batch), run_moe(load_moe(quant_config(writer), second, **rank), *batch))


def test_weights_sent_outside_a_reload_are_not_dropped_silently(target):
    layer = load_moe(quant_config(BLOCK), per_expert_layer(BLOCK))
    with pytest.raises(IndexError):
        feed_moe(layer, per_expert_layer(BLOCK).tensors)


@pytest.mark.gpu
def test_a_captured_graph_sees_new_tokens_and_a_reload(target):
    first, second = per_expert_layer(BLOCK), per_expert_layer(BLOCK)
    layer, inputs = load_moe(quant_config(BLOCK), first), target.put(batch_for(first))
    layer.forward_modular(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer.forward_modular(*inputs)
    reload.initialize_layerwise_reload(layer)
    feed_moe(layer, second.tensors)
    finish_loading(layer)
    batch = batch_for(second)
    for held, new in zip(inputs, batch, strict=True):
        held.copy_(new)
    graph.replay()
    oracle.assert_close(y.cpu(), second.output(*batch, SILU), target.layer_bound)


def test_the_runner_routes_and_adds_shared_experts(target):
    written, shared = per_expert_layer(BLOCK), torch.nn.Softsign()
    x, weights, ids = batch_for(written)
    routing = target.put((weights, ids))
    runner = make_moe(quant_config(BLOCK), written, custom_routing_function=lambda **_: routing, shared_experts=shared)
    feed_moe(runner.routed_experts, written.tensors)
    finish_loading(runner.routed_experts)
    y = runner(x.to(DEVICE), torch.zeros(len(x), written.experts, device=DEVICE))
    oracle.assert_close(y.cpu(), written.output(x, weights, ids, SILU) + shared(x.double()), target.layer_bound)


def test_batch_invariant_mode(target, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    written = per_expert_layer(WRITERS["autofp8"])
    layer, batch = load_moe(quant_config(WRITERS["autofp8"]), written), batch_for(written, 300)
    assert layer.quant_method.options["batch_invariant"]
    oracle.assert_same_bits(run_moe(layer, *(part[:3] for part in batch)), run_moe(layer, *batch)[:3])


@pytest.mark.parametrize("writer", SERVED)
def test_dummy_weights_load(target, writer):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    written = per_expert_layer(WRITERS[writer])
    layer = make_moe(quant_config(WRITERS[writer]), written).routed_experts
    DummyModelLoader(LoadConfig()).load_weights(layer, None)
    assert run_moe(finish_loading(layer), *batch_for(written)).isfinite().all()


def test_a_config_reaches_workers_by_pickle(target):
    written = per_expert_layer(BLOCK)
    assert_computes([load_moe(pickle.loads(pickle.dumps(quant_config(BLOCK))), written)], written, target)


def test_ignored_experts_stay_with_vllm(target):
    config = quant_config(BLOCK, ignored_layers=[f"{EXPERTS}.0.gate_proj"])
    method = make_moe(config, per_expert_layer(BFLOAT16)).routed_experts.quant_method
    assert type(method).__name__ == "UnquantizedFusedMoEMethod"
    assert "Requantization" not in method.experts_cls.__name__


def test_a_bad_scale_names_its_layer(target):
    written = per_expert_layer(BLOCK)
    written.tensors[f"{EXPERTS}.1.down_proj.weight_scale_inv"].fill_(torch.nan)
    with pytest.raises(RuntimeError, match=rf"fp8moe cannot run {EXPERTS}: scale of w2: .* in expert 1"):
        load_moe(quant_config(BLOCK), written)


@pytest.mark.parametrize(
    ("writer", "options", "named"),
    [
        (gptq(bits=8), {}, "is INT8 with groups of 128"),
        (WRITERS["modelopt_channel"], {}, "is FP8_PER_CHANNEL_PER_TOKEN"),
        (checkpoints.W4AFP8, {}, "(int|naive)-quantized"),
        (awq(-1), {}, "a scale a channel"),
        (pack_quantized(32, num_bits=8), {}, "is INT8 with groups of 32"),
        (pack_quantized(16), {}, "is INT4 with groups of 16"),
        (pack_quantized(-1), {}, "is INT4 with a scale a channel"),
        (BLOCK, {"activation": "situ"}, "needs an activation_situ_beta"),
        (BLOCK, {"activation": "relu2"}, "activation relu2"),
        (
            BLOCK,
            {
                "activation": "swigluoai_uninterleave",
            },
            "needs a swiglu_limit",
        ),
        (WRITERS["modelopt_fp8"], {"has_bias": True}, "biases"),
    ],
)
def test_unsupported_layers_are_refused_by_name(target, writer, options, named):
    with pytest.raises(ValueError, match=named):
        make_moe(quant_config(writer), per_expert_layer(BFLOAT16), **options)
