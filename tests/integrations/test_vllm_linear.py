"""vLLM's real dense layers, with the plugin. These run wherever vLLM is installed."""

import copy
import dataclasses
import json
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad

import fp8moe
import models
import oracle
from checkpoints import BFLOAT16, WRITERS, random_matrix, with_inputs
from fp8moe.integrations.serving import dense_fp8
from vllm_layers import CONFIG_CLASS, DEVICE, engine, finish_loading, quant_config
from vllm_models import Family, NoAttention, loaded

layers = pytest.importorskip("vllm.model_executor.layers.linear")
reload = pytest.importorskip("vllm.model_executor.model_loader.reload")
configs = pytest.importorskip("vllm.config.quantization")

HIDDEN, HEAD = 256, 64
QKV, O_PROJ = "model.layers.0.self_attn.qkv_proj", "model.layers.0.self_attn.o_proj"
OURS = {name: WRITERS[name] for name in ("ct_mxfp8", "ct_nvfp4", "modelopt_mxfp8", "modelopt_nvfp4")} | {"16": BFLOAT16}
FP8 = ["block", "autofp8", "ct_block", "ct_channel", "ct_tensor", "modelopt_fp8", "modelopt_channel", "modelopt_block"]
FP8_HEIGHTS = {"q": 512, "k": 128, "v": 128}
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.fixture(autouse=True)
def weight_only_engine():
    with engine(weight_only=True) as config:
        yield config


@pytest.fixture
def hopper(monkeypatch):
    """Any machine passes for one. vLLM's FP8 kernel is a stand-in, which this returns."""
    kernel, methods = mock.MagicMock(), "vllm.model_executor.layers.quantization"
    monkeypatch.setattr(dense_fp8, "is_hopper", lambda: True)
    monkeypatch.setattr(f"{methods}.modelopt.select_linear_kernel", lambda *_, **__: kernel)
    for module in ("fp8", "compressed_tensors.schemes.compressed_tensors_w8a8_fp8"):
        monkeypatch.setattr(f"{methods}.{module}.init_fp8_linear_kernel", lambda *_, **__: kernel)
    return kernel


def make_qkv(config, prefix=QKV, head=HEAD):
    with torch.device(DEVICE):
        layer = layers.QKVParallelLinear(HIDDEN, head, 4, 1, True, False, torch.bfloat16, config, prefix)
        reload.record_metadata_for_reloading(layer)
    return layer


def load_merged(layer, writer, shards=(("q", 4 * HEAD, 1), ("k", HEAD, 3), ("v", HEAD, 0.3))):
    """Returns the weight and bias that the new tensors stand for. Each matrix has a global scale of its own."""
    weights, biases = [], []
    for shard, rows, size in shards:
        tensors, values = writer.write(size * random_matrix(rows, HIDDEN))
        if writer is BFLOAT16:
            values = oracle.values(fp8moe.quantize(tensors["weight"], "mxfp8"))
        weights.append(values)
        biases.append(torch.randn(rows).bfloat16())
        for name, tensor in (tensors | {"bias": biases[-1]}).items():
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor, shard)
    finish_loading(layer)
    return torch.cat(weights), torch.cat(biases)


def assert_computes(forward, weight, bias, tokens=5):
    x = torch.randn(tokens, HIDDEN).bfloat16()
    oracle.assert_close(forward(x.to(DEVICE))[0].cpu(), x.double() @ weight.T + bias, oracle.WEIGHT_ONLY_LAYER)


@pytest.mark.parametrize("writer", OURS)
def test_joined_matrices_keep_their_own_scales(writer):
    layer = make_qkv(quant_config(OURS[writer]))
    assert_computes(layer, *load_merged(layer, OURS[writer]))
    assert isinstance(layer.quant_method.packed, fp8moe.PackedWeight)
    assert layer.weight.dtype == torch.uint8


@pytest.mark.parametrize("writer", OURS)
def test_a_reload_writes_in_place(writer):
    layer = make_qkv(quant_config(OURS[writer]))
    load_merged(layer, OURS[writer])
    addresses = {name: parameter.data_ptr() for name, parameter in layer.named_parameters()}
    reload.initialize_layerwise_reload(layer)
    assert_computes(layer, *load_merged(layer, OURS[writer]))
    assert {name: parameter.data_ptr() for name, parameter in layer.named_parameters()} == addresses


@pytest.mark.parametrize("writer", ["16", "ct_mxfp8", "modelopt_mxfp8", "modelopt_nvfp4"])
def test_a_merged_layers_padding_gives_zeros(writer):
    writer, padding = OURS[writer], 24
    with torch.device(DEVICE):
        options = {"params_dtype": torch.bfloat16, "quant_config": quant_config(writer), "padding_size": padding}
        layer = layers.MergedColumnParallelLinear(HIDDEN, [HEAD, 40], prefix="model.layers.0.mlp.in_proj", **options)
        reload.record_metadata_for_reloading(layer)
    for _ in range(2):
        weight, bias = load_merged(layer, writer, [(0, HEAD, 1), (1, 40, 3)])
        assert_computes(layer, pad(weight, (0, 0, 0, padding)), pad(bias, (0, padding)))
        assert not layer(torch.ones(2, HIDDEN, device=DEVICE).bfloat16())[0][:, -padding:].any()
        reload.initialize_layerwise_reload(layer)


@pytest.mark.compile
def test_it_compiles_with_any_number_of_tokens():
    layer = make_qkv(quant_config(OURS["modelopt_nvfp4"]))
    values = load_merged(layer, OURS["modelopt_nvfp4"])
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 70):
        assert_computes(compiled, *values, tokens)


def test_layouts_are_in_the_key_of_the_compile_cache(weight_only_engine):
    keys = set()
    for writer in (OURS["modelopt_nvfp4"], OURS["modelopt_mxfp8"]):
        weight_only_engine.additional_config = {}
        load_merged(make_qkv(quant_config(writer)), writer)
        keys.add(str(weight_only_engine.compile_factors()["additional"]))
    assert len(keys) == 2


def test_a_16_bit_weight_of_any_width_is_quantized_once_it_has_loaded():
    def make():
        with torch.device(DEVICE):
            options = {"params_dtype": torch.bfloat16, "quant_config": CONFIG_CLASS(), "prefix": QKV}
            reload.record_metadata_for_reloading(layer := layers.RowParallelLinear(48, 8, False, **options))
        return layer

    with pytest.raises(RuntimeError, match=f"{QKV}: a matrix is missing or all zeros"):
        finish_loading(make())
    layer, weight = make(), torch.eye(8, 48).bfloat16().flip(1)
    layer.weight.weight_loader(layer.weight, weight)
    x = torch.randn(3, 48).bfloat16()
    oracle.assert_same_bits(layer(x.to(DEVICE))[0].cpu(), x.flip(1)[:, :8])


def test_mamba_keeps_the_projection_that_it_loads_itself():
    layer = layers.ColumnParallelLinear(HIDDEN, 8, quant_config=CONFIG_CLASS(), prefix="model.layers.0.mixer.in_proj")
    assert isinstance(layer.quant_method, layers.UnquantizedLinearMethod)


def test_deepseek_does_not_multiply_by_the_packed_bytes():
    layer = make_qkv(quant_config(BFLOAT16))
    layer._use_min_latency_gemm = True
    load_merged(layer, BFLOAT16)
    assert not layer._use_min_latency_gemm


def test_latent_attention_can_read_the_weight_back():
    from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

    layer = make_qkv(quant_config(OURS["ct_mxfp8"]))
    weight, _ = load_merged(layer, OURS["ct_mxfp8"])
    assert layer.weight.dtype == torch.uint8
    oracle.assert_same_bits(get_and_maybe_dequant_weights(layer, torch.bfloat16).cpu(), weight.bfloat16())


@pytest.mark.parametrize("writer", ["16", "modelopt_nvfp4"])
def test_latent_attention_can_pass_its_fp8_cache(writer):
    from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype

    layer = make_qkv(quant_config(OURS[writer]))
    load_merged(layer, OURS[writer])
    assert _get_kv_b_proj_input_dtype(layer, True) is None  # so it does not widen them
    latents = torch.randn(5, HIDDEN + 64, device=DEVICE).to(torch.float8_e4m3fn)[:, :HIDDEN]
    oracle.assert_same_bits(layer(latents)[0], layer(latents.bfloat16())[0])


def load_fp8_qkv(layer, writer):
    shards = [(shard, rows, size) for (shard, rows), size in zip(FP8_HEIGHTS.items(), (1, 3, 0.3), strict=True)]
    return load_merged(layer, WRITERS[writer], shards)


def method_for(writer, prefix=QKV, dtype=torch.bfloat16):
    layer = layers.ReplicatedLinear(HIDDEN, 128, params_dtype=dtype, prefix=prefix)
    return type(quant_config(writer).get_quant_method(layer, prefix)).__name__


@pytest.mark.parametrize("writer", FP8)
def test_dense_fp8_keeps_each_matrixs_scales_and_reloads_in_place(hopper, writer):
    layer = make_qkv(quant_config(WRITERS[writer]), head=128)
    assert_computes(layer, *load_fp8_qkv(layer, writer))
    assert sum(parameter.nbytes for parameter in layer.parameters()) < 1.5 * sum(FP8_HEIGHTS.values()) * HIDDEN
    addresses = {name: parameter.data_ptr() for name, parameter in layer.named_parameters()}
    reload.initialize_layerwise_reload(layer)
    assert_computes(layer, *load_fp8_qkv(layer, writer))
    assert {name: parameter.data_ptr() for name, parameter in layer.named_parameters()} == addresses
    hopper.process_weights_after_loading.assert_not_called()


@pytest.mark.parametrize("writer", FP8)
def test_dense_fp8_meets_fp8_activations_that_it_makes_itself(hopper, weight_only_engine, writer):
    from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key

    weight_only_engine.additional_config = {}
    layer = make_qkv(quant_config(WRITERS[writer]), head=128)
    assert get_input_quant_key(layer) is None
    weight, bias = load_fp8_qkv(layer, writer)
    assert not layer.quant_method.packed._options.weight_only
    for tokens in (1, 300):
        x = torch.randn(tokens, HIDDEN).bfloat16()
        oracle.assert_close(layer(x.to(DEVICE))[0].cpu(), x.double() @ weight.T + bias, oracle.FP8_GEMM)


@pytest.mark.parametrize("writer", ["block", "autofp8", "ct_block", "ct_channel", "modelopt_block"])
def test_latent_attentions_joined_projection_ends_inside_a_block(hopper, writer):
    from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear

    prefix, config = "model.layers.0.self_attn.fused_qkv_a_proj", quant_config(WRITERS[writer])
    with torch.device(DEVICE), mock.patch.object(torch, "get_default_dtype", lambda: torch.bfloat16):
        layer = DeepSeekV2FusedQkvAProjLinear(HIDDEN, [256, 576], config, prefix)
    weights = [feed(layer, writer, rows, HIDDEN, shard) for shard, rows in enumerate((256, 576))]
    assert_computes(finish_loading(layer), torch.cat(weights), 0)


def feed(layer, writer, rows, columns, *shard):
    """Loads a random matrix, and returns its values."""
    tensors, values = WRITERS[writer].write(random_matrix(rows, columns))
    for name, tensor in tensors.items():
        getattr(layer, name).weight_loader(getattr(layer, name), tensor, *shard)
    return values


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("writer", FP8)
def test_a_rank_gets_its_shard_of_dense_fp8(hopper, monkeypatch, writer, rank):
    monkeypatch.setattr(layers, "get_tensor_model_parallel_rank", lambda: rank)
    monkeypatch.setattr(layers, "get_tensor_model_parallel_world_size", lambda: 2)
    options = {"bias": False, "params_dtype": torch.bfloat16, "quant_config": quant_config(WRITERS[writer])}
    with torch.device(DEVICE):
        qkv = layers.QKVParallelLinear(HIDDEN, 128, 4, 1, prefix=QKV, **options)
        out = layers.RowParallelLinear(2 * HIDDEN, 192, reduce_results=False, prefix=O_PROJ, **options)
    q, k, v = (feed(qkv, writer, rows, HIDDEN, shard) for shard, rows in FP8_HEIGHTS.items())
    assert_computes(finish_loading(qkv), torch.cat([q.chunk(2)[rank], k, v]), 0)  # both ranks have the one KV head
    weight = feed(out, writer, 192, 2 * HIDDEN)
    assert_computes(finish_loading(out), weight.chunk(2, 1)[rank], 0)


@pytest.mark.compile
def test_dense_fp8_compiles_with_any_number_of_tokens(hopper):
    layer = make_qkv(quant_config(WRITERS["block"]), head=128)
    values = load_fp8_qkv(layer, "block")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 70):
        assert_computes(compiled, *values, tokens)


def test_vllms_own_model_and_loader_give_us_its_attentions_projections(hopper, tmp_path):
    saved = models.save_model(tmp_path, "qwen3_moe", WRITERS["block"], head_dim=128, num_hidden_layers=1)
    config = json.loads((saved.folder / "config.json").read_text())
    stubs = {"Attention": NoAttention}
    family = Family(
        "model_executor.models.qwen3_moe", stubs, config, saved.tensors(), None, None, "Qwen3MoeDecoderLayer"
    )
    exact = saved.exact.model.layers[0].self_attn
    with loaded(tmp_path / "served", family, weight_only=True) as (layer, _):
        weight = torch.cat([exact.q_proj.weight, exact.k_proj.weight, exact.v_proj.weight])
        assert_computes(layer.self_attn.qkv_proj, weight.double(), 0)
        assert isinstance(layer.self_attn.o_proj.quant_method.packed, fp8moe.PackedWeight)


def test_dense_fp8_takes_dummy_weights(hopper):
    from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

    layer = make_qkv(quant_config(WRITERS["block"]), head=128)
    for parameter in layer.parameters():
        initialize_single_dummy_weight(parameter)
    assert isinstance(finish_loading(layer).quant_method.packed, fp8moe.PackedWeight)


@pytest.mark.parametrize(
    ("writer", "method"),
    [("block", "Fp8LinearMethod"), ("ct_channel", "CompressedTensorsLinearMethod"), ("modelopt_fp8", "ModelOpt")],
)
def test_dense_fp8_stays_with_vllm_on_other_gpus(monkeypatch, writer, method):
    monkeypatch.setattr(dense_fp8, "is_hopper", lambda: False)
    assert method_for(WRITERS[writer]).startswith(method)


@pytest.mark.parametrize("name", ["self_attn.kv_b_proj", "self_attn.indexer.wk", "self_attn.wo_a", "visual.qkv_proj"])
def test_dense_fp8_that_a_model_may_read_stays_with_vllm(hopper, name):
    assert method_for(WRITERS["block"], f"model.layers.0.{name}") == "Fp8LinearMethod"


def test_dense_fp8_of_drafts_and_other_models_stays_with_vllm(hopper, weight_only_engine):
    from vllm.compilation.backends import set_model_tag

    assert method_for(WRITERS["block"]) == "Fp8Method"
    with set_model_tag("dflash_head"):
        assert method_for(WRITERS["block"]) == "Fp8LinearMethod"
    weight_only_engine.model_config = copy.copy(weight_only_engine.model_config)
    weight_only_engine.model_config._architecture = "DeepseekV32ForCausalLM"
    assert method_for(WRITERS["block"]) == "Fp8LinearMethod"


def test_dense_fp8_that_is_weight_only_or_meets_float32_stays_with_vllm(hopper):
    assert method_for(with_inputs(WRITERS["ct_channel"], None)) == "CompressedTensorsLinearMethod"
    assert method_for(WRITERS["ct_channel"], dtype=torch.float32) == "CompressedTensorsLinearMethod"


def test_dense_fp8_that_cannot_be_packed_goes_back_to_vllm(hopper):
    from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key

    with torch.device(DEVICE):
        config = quant_config(WRITERS["block"], weight_block_size=[256, 256])
        layer = layers.RowParallelLinear(
            HIDDEN, 256, False, params_dtype=torch.bfloat16, quant_config=config, prefix=O_PROJ
        )
    assert type(layer.quant_method).__name__ == "Fp8Method"
    layer.weight_scale_inv.data.fill_(1)
    finish_loading(layer)
    hopper.process_weights_after_loading.assert_called_once_with(layer)
    assert type(layer.quant_method).__name__ == "Fp8LinearMethod" and layer.weight.shape == (256, HIDDEN)
    assert get_input_quant_key(layer) is hopper.input_quant_key()


def test_a_reload_of_dense_fp8_that_cannot_be_packed_fails(hopper):
    layer = make_qkv(quant_config(WRITERS["block"]), head=128)
    load_fp8_qkv(layer, "block")
    reload.initialize_layerwise_reload(layer)
    negative = dataclasses.replace(WRITERS["block"], write=with_negative_scales)
    with pytest.raises(RuntimeError, match=f"cannot run {QKV}: scale"):
        load_merged(layer, negative, [(shard, rows, 1) for shard, rows in FP8_HEIGHTS.items()])


def with_negative_scales(matrix):
    tensors, values = WRITERS["block"].write(matrix)
    return tensors | {"weight_scale_inv": -tensors["weight_scale_inv"]}, -values


@pytest.mark.parametrize(
    ("prefix", "is_quantized"),
    [
        (QKV, True),
        ("model.layers.1.self_attn.qkv_proj", False),
        ("model.layers.2.self_attn.qkv_proj", False),
        ("model.layers.0.mlp.gate", False),
        ("visual.blocks.0.attn.qkv", False),
    ],
)
def test_ignored_layers_routers_and_towers_stay_in_16_bits(prefix, is_quantized):
    config = CONFIG_CLASS(configs.QuantizationConfigArgs(ignore=["model.layers.1.*", r"re:.*\.2\.self_attn"]))
    assert isinstance(make_qkv(config, prefix).quant_method, layers.UnquantizedLinearMethod) != is_quantized
