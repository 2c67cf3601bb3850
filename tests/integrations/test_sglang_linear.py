"""SGLang's dense layers: the formats that it has no kernel for before Blackwell or before Ada, and FP8 on Hopper."""

from unittest import mock

import pytest
import torch

import cases
import oracle
from checkpoints import random_matrix
from fp8moe.integrations.serving import dense_fp8
from sglang_layers import DEVICE, TARGETS, WRITERS, as_rank, engine, finish_loading, quant_config

layers = pytest.importorskip("sglang.srt.layers.linear")
linear = pytest.importorskip("fp8moe.integrations.sglang.linear")
fp8_linear = pytest.importorskip("fp8moe.integrations.sglang.fp8_linear")
CompressedTensorsConfig = pytest.importorskip("fp8moe.integrations.sglang.configs").CompressedTensorsConfig

PREFIX, HIDDEN = "model.layers.0.self_attn.qkv_proj", 256
HEIGHTS = {"q": 256, "k": 128, "v": 128}
TAKEN = ["minimax", "modelopt_nvfp4", "ct_mxfp8", "ct_nvfp4", "ct_mxfp4", "ct_block"]
FP8 = ["block", "autofp8", "ct_block", "ct_channel", "ct_tensor", "modelopt_fp8"]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """SGLang's layers are made as on an A100."""
    monkeypatch.setattr(linear, "capability", lambda: 80)
    with engine(request.param.options):
        yield request.param


@pytest.fixture(params=TARGETS)
def hopper(request, monkeypatch):
    """SGLang's layers are made as for Qwen3-MoE on an H100."""
    monkeypatch.setattr(linear, "capability", lambda: 90)
    monkeypatch.setattr(dense_fp8, "is_hopper", lambda: True)
    monkeypatch.setattr(CompressedTensorsConfig, "_check_scheme_supported", lambda *_, **__: True)
    with engine(request.param.options), fp8_linear.making("Qwen3MoeForCausalLM"):
        yield request.param


def make(cls, writer, *sizes, prefix=PREFIX, stated=None, **options):
    config = quant_config(WRITERS[writer], **stated or {})
    with torch.device(DEVICE):
        return cls(*sizes, bias=False, params_dtype=torch.bfloat16, quant_config=config, prefix=prefix, **options)


def feed(layer, writer, rows, *shard, columns=HIDDEN):
    """Loads a random matrix, and returns its values."""
    tensors, values = WRITERS[writer].write(random_matrix(rows, columns))
    for suffix, tensor in tensors.items():
        getattr(layer, suffix).weight_loader(getattr(layer, suffix), tensor, *shard)
    return values


def assert_multiplies_by(values, layer, target):
    x = cases.random_tokens(5, values.shape[1])
    oracle.assert_close(layer(x.to(DEVICE))[0].cpu(), x.double() @ values.T, target.gemm_bound)
    assert layer.quant_method.packed.backend == target.backend


def check_merged_layer_and_update(writer, target, after_update=lambda layer: layer):
    layer = make(layers.QKVParallelLinear, writer, HIDDEN, 128, 2, 1)
    values = {shard: feed(layer, writer, rows, shard) for shard, rows in HEIGHTS.items()}
    assert_multiplies_by(torch.cat([*values.values()]), finish_loading(layer), target)
    place = layer.packed_0.data_ptr()
    values["k"] = feed(layer, writer, HEIGHTS["k"], "k")
    assert_multiplies_by(torch.cat([*values.values()]), after_update(layer), target)
    assert layer.packed_0.data_ptr() == place


@pytest.mark.parametrize("writer", TAKEN)
def test_a_merged_layer_and_an_update_of_one_of_its_matrices(target, writer):
    check_merged_layer_and_update(writer, target)


@pytest.mark.parametrize("writer", TAKEN)
@pytest.mark.parametrize("kind", ["RowParallelLinear", "ReplicatedLinear"])
def test_a_layer_of_one_matrix(target, writer, kind):
    layer = make(getattr(layers, kind), writer, HIDDEN, 64)
    values = feed(layer, writer, 64)
    assert_multiplies_by(values, finish_loading(layer), target)


def test_sglang_keeps_the_layers_that_it_can_run(target, monkeypatch):
    assert type(make(layers.ReplicatedLinear, "block", HIDDEN, 128).quant_method).__name__ == "Fp8LinearMethod"
    assert type(make(layers.ReplicatedLinear, "16-bit", HIDDEN, 128).quant_method) is linear.UnquantizedLinearMethod
    layer = make(layers.ReplicatedLinear, "ct_block", HIDDEN, 128)
    monkeypatch.setattr(linear, "capability", lambda: 89)
    assert linear.method_for(layer.quant_config, layer, PREFIX) is None


def test_layers_that_would_be_misread_are_refused(target):
    with pytest.raises(ValueError, match="latent attention reads its weight"):
        make(layers.ColumnParallelLinear, "minimax", HIDDEN, 128, prefix="model.layers.0.self_attn.kv_b_proj")
    with pytest.raises(ValueError, match="its shards cut the blocks"):
        make(layers.MergedColumnParallelLinear, "ct_block", HIDDEN, [192, 192])


@pytest.mark.parametrize("writer", FP8)
def test_dense_fp8_keeps_each_matrixs_scales_and_takes_an_update_of_one(hopper, writer):
    check_merged_layer_and_update(writer, hopper, finish_loading)


@pytest.mark.parametrize("writer", FP8)
def test_latent_attentions_joined_projection_ends_inside_a_block(hopper, writer):
    prefix = "model.layers.0.self_attn.fused_qkv_a_proj_with_mqa"
    layer = make(layers.ReplicatedLinear, writer, HIDDEN, 256 + 576, prefix=prefix)
    values = feed(layer, writer, 256 + 576)
    assert_multiplies_by(values, finish_loading(layer), hopper)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("writer", FP8)
def test_a_rank_gets_its_shard_of_dense_fp8(hopper, writer, rank):
    with as_rank(tp_rank=rank, tp_size=2, tp_group=mock.Mock(rank_in_group=rank, world_size=2)):
        qkv = make(layers.QKVParallelLinear, writer, HIDDEN, 128, 2, 1)
        out = make(layers.RowParallelLinear, writer, 2 * HIDDEN, 192, prefix="model.layers.0.self_attn.o_proj")
    q, k, v = (feed(qkv, writer, rows, shard) for shard, rows in HEIGHTS.items())
    whole, x = feed(out, writer, 192, columns=2 * HIDDEN), cases.random_tokens(5, HIDDEN)
    for layer, values in ((qkv, torch.cat([q.chunk(2)[rank], k, v])), (out, whole.chunk(2, 1)[rank])):
        y = finish_loading(layer).quant_method.apply(layer, x.to(DEVICE))
        oracle.assert_close(y.cpu(), x.double() @ values.T, hopper.gemm_bound)


def test_an_update_that_bypasses_the_loaders_reaches_dense_fp8(hopper):
    from sglang.srt.model_executor.model_runner_components import weight_updater

    layer = make(layers.ReplicatedLinear, "block", HIDDEN, 128)
    feed(layer, "block", 128)
    model = torch.nn.ModuleDict({"qkv_proj": finish_loading(layer)})
    tensors, values = WRITERS["block"].module("qkv_proj", random_matrix(128, HIDDEN))
    weight_updater._model_load_weights_direct(model, [*tensors.items()])
    assert_multiplies_by(values, layer, hopper)


def test_sglang_keeps_dense_fp8_that_is_in_doubt(hopper, monkeypatch):
    def method(**options):
        return type(make(layers.ReplicatedLinear, "block", HIDDEN, 128, **options).quant_method).__name__

    assert method() == "Fp8Method"
    assert method(prefix="model.layers.0.self_attn.kv_b_proj") == "Fp8LinearMethod"
    with fp8_linear.making("DeepseekV4ForCausalLM"):
        assert method() == "Fp8LinearMethod"
    with mock.patch.object(fp8_linear.dp_attention, "is_dp_attention_enabled", lambda: True):
        assert method() == "Fp8LinearMethod"
    monkeypatch.setattr(dense_fp8, "is_hopper", lambda: False)
    assert method() == "Fp8LinearMethod"


def test_dense_fp8_that_cannot_be_packed_goes_back_to_sglang(hopper):
    layer = make(layers.ReplicatedLinear, "block", HIDDEN, 256, stated={"weight_block_size": [256, 256]})
    layer.weight_scale_inv.data.fill_(1)
    sglangs = layer.quant_method.source
    with mock.patch.object(sglangs, "process_weights_after_loading") as process:
        finish_loading(layer)
    process.assert_called_once_with(layer)
    assert layer.quant_method is sglangs
