"""vLLM's real dense layers, with the plugin. These run wherever vLLM is installed."""

import pytest
import torch
from torch.nn.functional import pad

import fp8moe
import oracle
from checkpoints import BFLOAT16, WRITERS, random_matrix
from vllm_layers import CONFIG_CLASS, DEVICE, engine, finish_loading, quant_config

layers = pytest.importorskip("vllm.model_executor.layers.linear")
reload = pytest.importorskip("vllm.model_executor.model_loader.reload")
configs = pytest.importorskip("vllm.config.quantization")

HIDDEN, HEAD = 256, 64
QKV = "model.layers.0.self_attn.qkv_proj"
OURS = {name: WRITERS[name] for name in ("ct_mxfp8", "ct_nvfp4", "modelopt_mxfp8", "modelopt_nvfp4")} | {"16": BFLOAT16}
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.fixture(autouse=True)
def weight_only_engine():
    with engine(weight_only=True) as config:
        yield config


def make_qkv(config, prefix=QKV):
    with torch.device(DEVICE):
        layer = layers.QKVParallelLinear(HIDDEN, HEAD, 4, 1, True, False, torch.bfloat16, config, prefix)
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


@pytest.mark.parametrize(
    ("writer", "method"),
    [("block", "Fp8LinearMethod"), ("ct_channel", "CompressedTensorsLinearMethod"), ("modelopt_fp8", "ModelOpt")],
)
def test_dense_fp8_stays_with_vllm(writer, method):
    chosen = quant_config(WRITERS[writer]).get_quant_method(make_qkv(None), QKV)
    assert type(chosen).__name__.startswith(method)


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
