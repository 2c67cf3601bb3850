"""SGLang's dense layers, in the formats that it has no kernel for before Blackwell, or before Ada."""

import pytest
import torch

import cases
import oracle
from checkpoints import random_matrix
from sglang_layers import DEVICE, TARGETS, WRITERS, engine, finish_loading, quant_config

layers = pytest.importorskip("sglang.srt.layers.linear")
linear = pytest.importorskip("fp8moe.integrations.sglang.linear")

PREFIX, HIDDEN = "model.layers.0.self_attn.qkv_proj", 256
HEIGHTS = {"q": 256, "k": 128, "v": 128}
TAKEN = ["minimax", "modelopt_nvfp4", "ct_mxfp8", "ct_nvfp4", "ct_mxfp4", "ct_block"]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """SGLang's layers are made as on an A100."""
    monkeypatch.setattr(linear, "capability", lambda: 80)
    with engine(request.param.options):
        yield request.param


def make(cls, writer, *sizes, prefix=PREFIX, **options):
    config = quant_config(WRITERS[writer])
    with torch.device(DEVICE):
        return cls(*sizes, bias=False, params_dtype=torch.bfloat16, quant_config=config, prefix=prefix, **options)


def feed(layer, writer, rows, *shard):
    """Loads a random matrix, and returns its values."""
    tensors, values = WRITERS[writer].write(random_matrix(rows, HIDDEN))
    for suffix, tensor in tensors.items():
        getattr(layer, suffix).weight_loader(getattr(layer, suffix), tensor, *shard)
    return values


def assert_multiplies_by(values, layer, target):
    x = cases.random_tokens(5, values.shape[1])
    oracle.assert_close(layer(x.to(DEVICE))[0].cpu(), x.double() @ values.T, target.gemm_bound)
    assert layer.quant_method.packed.backend == target.backend


@pytest.mark.parametrize("writer", TAKEN)
def test_a_merged_layer_and_an_update_of_one_of_its_matrices(target, writer):
    layer = make(layers.QKVParallelLinear, writer, HIDDEN, 128, 2, 1)
    values = {shard: feed(layer, writer, rows, shard) for shard, rows in HEIGHTS.items()}
    assert_multiplies_by(torch.cat([*values.values()]), finish_loading(layer), target)
    place = layer.packed_0.data_ptr()
    values["k"] = feed(layer, writer, HEIGHTS["k"], "k")
    assert_multiplies_by(torch.cat([*values.values()]), layer, target)
    assert layer.packed_0.data_ptr() == place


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
