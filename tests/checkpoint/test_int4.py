"""INT4 checkpoints load with the values that their writers packed."""

import json

import pytest
import torch

import cases
import fp8moe
import oracle
from checkpoints import EXPERTS, INDEX, INT4, WRITERS, fused_layer, per_expert_layer, random_matrix, save
from fp8moe import Activation
from fp8moe.checkpoint import layers
from int4_checkpoints import BY_GPTQMODEL, INT4_WRITERS, awq, gptq, pack_quantized, words

MODULE = "model.layers.0.self_attn.q_proj"


def assert_loads(folder, tensors, config, values):
    weight = fp8moe.load_weight(save(folder, tensors, config), MODULE)
    assert weight.format == "int4" and torch.equal(weight.dequantize().double(), values.float().double())
    return weight


def load_ranks(folder, tp=1, ep=1, target=cases.WEIGHT_ONLY_REFERENCE):
    shares = ({"tp": (t, tp), "ep": (e, ep)} for t in range(tp) for e in range(ep))
    return [fp8moe.load_experts(folder, 0, device=target.device, **target.options, **share) for share in shares]


def assert_computes(ranks, layer, target=cases.WEIGHT_ONLY_REFERENCE):
    x, weights, _ = cases.random_batch(layer, 8, layer.experts)
    batch = (x, weights, torch.rand(8, layer.experts).argsort(1).int())
    total = sum(cases.run_fused(target, experts, *batch).double() for experts in ranks)
    oracle.assert_close(total, layer.output(*batch, Activation("silu")), target.layer_bound)


@pytest.fixture
def prepared(monkeypatch):
    """The weights and options of each call to `prepare_experts`."""
    calls, prepare = [], layers.prepare_experts

    def record(w13, w2, **options):
        calls.append(([*w13, w2], options))
        return prepare(w13, w2, **options)

    monkeypatch.setattr(layers, "prepare_experts", record)
    return calls


@pytest.mark.parametrize("name", INT4_WRITERS)
def test_a_weight_is_exact_and_keeps_its_scales(tmp_path, name):
    writer = INT4_WRITERS[name]
    tensors, values = writer.module(MODULE, random_matrix(72, 256))
    weight = assert_loads(tmp_path, tensors, writer.config(), values)
    (stored,) = (tensor for key, tensor in tensors.items() if "scale" in key)
    assert (weight.scale.dtype, weight.scale.numel()) == (stored.dtype, stored.numel())
    assert (weight.zero_point is None) == (name in ("ct", "ct_channel", "gptq", "w4afp8"))
    assert all(part.is_contiguous() for part in weight.tensors())


def test_the_compressor_of_compressed_tensors(tmp_path):
    tensors, values = INT4.module(MODULE, random_matrix(20, 256))
    assert assert_loads(tmp_path, tensors, INT4.config(), values).group_size == 128


@pytest.mark.parametrize("group_size", [32, -1])
def test_the_zero_points_of_compressed_tensors_packer(tmp_path, group_size):
    library = pytest.importorskip("compressed_tensors.compressors")
    writer = pack_quantized(group_size, False)
    tensors, _ = writer.module(MODULE, random_matrix(20, 64))
    scale = tensors[f"{MODULE}.weight_scale"]
    codes, zero = (torch.randint(-8, 8, shape, dtype=torch.int8) for shape in ((20, 64), scale.shape))
    values = ((codes.view(20, zero.shape[1], -1) - zero[..., None]) * scale.double()[..., None]).flatten(1)
    tensors[f"{MODULE}.weight_packed"] = library.pack_to_int32(codes, 4)
    for stored in (library.pack_to_int32(zero, 4, packed_dim=0), zero):  # as its older versions left them
        assert_loads(tmp_path, tensors | {f"{MODULE}.weight_zero_point": stored}, writer.config(), values)


@pytest.mark.parametrize(
    "writer",
    [
        gptq(32, False, "masked"),
        gptq(32, False, "borrowed", **BY_GPTQMODEL),
        gptq(32, False, "borrowed", autoround_version="0.7.1"),
        gptq(32, False, "v2", format="gptq_v2"),
    ],
)
def test_gptqs_zero_points_of_0_and_15(tmp_path, writer):
    matrix = random_matrix(32, 64)
    matrix[[0, 9, 10, 23]], matrix[[1, 30]] = matrix[:4].abs(), -matrix[:2].abs()
    tensors, values = writer.module(MODULE, matrix)
    zero_point = assert_loads(tmp_path, tensors, writer.config(), values).zero_point
    assert not zero_point[[0, 9, 10, 23]].any() and (zero_point[[1, 30]] == 15).all()


def test_autogptq_loses_nothing_to_a_zero_point_of_0_that_ends_a_word(tmp_path):
    writer, matrix = gptq(64, False, "overwritten"), random_matrix(16, 64)
    matrix[7] = matrix[7].abs()
    tensors, values = writer.module(MODULE, matrix)
    assert assert_loads(tmp_path, tensors, writer.config(), values).zero_point[7] == 0


@pytest.mark.parametrize(
    "writer",
    [
        gptq(zero_points="v2"),
        gptq(checkpoint_format="gptq_v2"),
        gptq(sym=False),
        gptq(desc_act=True),
        gptq(desc_act=True, static_groups=True),
        gptq(quant_method="gptq_marlin"),
        gptq(32, dynamic={"+:.*mlp.*": {"bits": 8, "group_size": 16}, "-:.*gate$": {}, r"-:\p{L}": {}}),
    ],
)
def test_symmetric_gptq_has_no_zero_points_whatever_else_its_config_says(tmp_path, writer):
    tensors, values = writer.module(MODULE, random_matrix(32, 256))
    assert assert_loads(tmp_path, tensors, writer.config(), values).zero_point is None


@pytest.mark.parametrize("in_config", [None, {"quant_method": "gptq", "bits": 4}])
def test_gptqs_own_file(tmp_path, in_config):
    tensors, values = gptq(64, False, "v2").module(MODULE, random_matrix(32, 256))
    own = {"bits": 4, "group_size": 64, "sym": False, "checkpoint_format": "gptq_v2"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(own))
    assert_loads(tmp_path, tensors, {"quantization_config": in_config}, values)


def test_awqs_own_file(tmp_path):
    tensors, values = awq().module(MODULE, random_matrix(32, 256))
    own = {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(own))
    assert_loads(tmp_path, tensors, {}, values)


@pytest.mark.parametrize(("columns", "group_size"), [(192, 64), (352, 32)])
def test_a_short_last_group_makes_smaller_groups(tmp_path, columns, group_size):
    writer = gptq(128, False)
    tensors, values = writer.module(MODULE, random_matrix(32, columns))
    assert assert_loads(tmp_path, tensors, writer.config(), values).group_size == group_size


def test_the_recorded_shape_gives_the_bits_where_no_config_does(tmp_path):
    tensors, values = pack_quantized().module(MODULE, random_matrix(8, 64))
    assert_loads(tmp_path, tensors, None, values)


@pytest.mark.parametrize("name", INT4_WRITERS)
def test_experts_on_every_back_end(tmp_path, name, weight_only_target):
    layer = per_expert_layer(INT4_WRITERS[name], 3, 128, 256)
    save(tmp_path, layer.tensors, INT4_WRITERS[name].config(), shards=2)
    for tp, ep in ((1, 1), (3, 2)):
        assert_computes(load_ranks(tmp_path, tp, ep, weight_only_target), layer, weight_only_target)


@pytest.mark.parametrize("tp", [2, 5, 7, 24, 64])
@pytest.mark.parametrize("name", ["ct", "ct_channel_asymmetric", "awq", "gptq_v2", "w4afp8"])
def test_ranks_hold_exactly_the_layer_even_where_they_cut_groups_and_words(tmp_path, prepared, name, tp):
    layer = per_expert_layer(INT4_WRITERS[name], 1, 128, 192)
    load_ranks(save(tmp_path, layer.tensors, INT4_WRITERS[name].config()), tp)
    gate, up, down = ([weight.dequantize() for weight in role] for role in zip(*(w for w, _ in prepared), strict=True))
    assert torch.equal(torch.cat(gate + up, 1), layer.w13.float())
    assert torch.equal(torch.cat(down, 2), layer.w2.float())


@pytest.mark.parametrize("name", ["ct_asymmetric", "awq"])
def test_fused_experts(tmp_path, name):
    layer = fused_layer(INT4_WRITERS[name], 3, 256, 128, biases=True)
    save(tmp_path, layer.tensors, INT4_WRITERS[name].config())
    assert_computes(load_ranks(tmp_path, 3, 2), layer)
    assert torch.equal(fp8moe.load_weight(tmp_path, f"{EXPERTS}.down_proj").dequantize(), layer.w2.float())


def test_symmetric_gptq_experts_keep_nothing_idle(tmp_path, prepared):
    writer = gptq(idle_biases=True, sym=False)
    load_ranks(save(tmp_path, per_expert_layer(writer).tensors, writer.config()))
    ((weights, options),) = prepared
    assert all(weight.zero_point is None and weight.scale.dtype == torch.float16 for weight in weights)
    assert options["w13_bias"] is None and options["w2_bias"] is None


def test_gptq_experts_with_biases_of_which_one_is_asymmetric(tmp_path):
    writer = gptq(sym=False)
    layer = per_expert_layer(writer, biases=True)
    layer.tensors[f"{EXPERTS}.1.down_proj.qzeros"] = words(torch.full((1, 256), 9))
    layer.w2[1] -= 2 * layer.tensors[f"{EXPERTS}.1.down_proj.scales"].T
    assert_computes(load_ranks(save(tmp_path, layer.tensors, writer.config()), 2), layer)


@pytest.mark.parametrize("are_indexed", [True, False])
def test_w4afp8_as_tensorrt_llm_converts_it(tmp_path, are_indexed):
    layer = per_expert_layer(INT4_WRITERS["w4afp8"])
    dense, values = WRITERS["block"].module(MODULE, random_matrix(192, 256))
    static = {f"{EXPERTS}.{expert}.w{role}.input_scale": torch.ones(1) for expert in range(3) for role in (1, 2, 3)}
    save(tmp_path, layer.tensors | dense | static, {"hidden_act": "silu"}, shards=2)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "MIXED_PRECISION"}}))
    if not are_indexed:
        listed = json.loads((tmp_path / INDEX).read_text())["weight_map"]
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": {key: listed[key] for key in layer.tensors | dense}}))
    assert_computes(load_ranks(tmp_path, 2), layer)
    assert torch.equal(fp8moe.load_weight(tmp_path, MODULE).dequantize(), values.float())
