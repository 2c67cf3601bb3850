"""`load_experts`: layouts, activations, and each rank's share."""

import fnmatch
import json
import shutil
import types
from pathlib import Path

import pytest
import safetensors
import torch

import cases
import fp8moe
import oracle
from checkpoints import BFLOAT16, EXPERTS, INDEX, WRITERS, fused_layer, per_expert_layer, save
from fp8moe import Activation
from int4_checkpoints import gptq

SILU, SWIGLU_OAI = Activation("silu"), Activation("swiglu_oai")
BLOCK, NVFP4 = WRITERS["block"], WRITERS["modelopt_nvfp4"]
MIXTRAL_ROLES = ("w1", "w3", "w2")


def load(folder, target=cases.WEIGHT_ONLY_REFERENCE, layer=0, **options):
    return fp8moe.load_experts(folder, layer, device=target.device, **target.options, **options)


def assert_computes(ranks, layer, activation=SILU, target=cases.WEIGHT_ONLY_REFERENCE, bound=None, gain=1):
    """`ranks` is one Experts, or several whose outputs are summed. Every token meets every expert."""
    x, weights, _ = cases.random_batch(layer, 8, layer.experts)
    batch = (gain * x, weights, torch.rand(8, layer.experts).argsort(1).int())
    outputs = [cases.run_fused(target, experts, *batch) for experts in (ranks if isinstance(ranks, list) else [ranks])]
    total = sum(output.double() for output in outputs)
    oracle.assert_close(total, layer.output(*batch, activation), bound or target.layer_bound)


def tensor_parallel(folder, size, target=cases.WEIGHT_ONLY_REFERENCE, **options):
    return [load(folder, target, tp=(rank, size), **options) for rank in range(size)]


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_with_ragged_blocks(tmp_path, writer, weight_only_target):
    layer = per_expert_layer(WRITERS[writer], 2, 160, 192)
    save(tmp_path, layer.tensors, WRITERS[writer].config(num_experts=2))
    assert_computes(load(tmp_path, weight_only_target), layer, target=weight_only_target)
    assert_computes(tensor_parallel(tmp_path, 3, weight_only_target), layer, target=weight_only_target)


@pytest.mark.parametrize("make", [per_expert_layer, fused_layer])
@pytest.mark.parametrize("writer", ["autofp8", "block", "v4_block", "modelopt_channel", "minimax"])
def test_fp8_on_every_back_end(tmp_path, writer, make, target):
    if target.backend == "triton":
        target = cases.triton_for(WRITERS[writer].format)
    layer = make(WRITERS[writer], 3, 256, 192)
    save(tmp_path, layer.tensors, WRITERS[writer].config())
    experts = load(tmp_path, target)
    assert (experts.backend, experts.device.type, experts.expert_map) == (target.backend, target.device, None)
    assert_computes(experts, layer, target=target)
    assert_computes(tensor_parallel(tmp_path, 2, target), layer, target=target)


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("model.layers.7.block_sparse_moe.experts", MIXTRAL_ROLES),
        ("model.layers.7.block_sparse_moe.experts", ("gate_proj", "up_proj", "down_proj")),
        ("layers.7.ffn.experts", MIXTRAL_ROLES),
        ("language_model.model.layers.7.feed_forward.experts", ("gate_proj", "up_proj", "down_proj")),
    ],
)
@pytest.mark.parametrize(("shards", "index"), [(1, True), (4, True), (4, False)])
def test_names_and_files(tmp_path, name, roles, shards, index):
    layer = per_expert_layer(BLOCK, 11, 32, 32, name=name, roles=roles)
    others = per_expert_layer(BLOCK, 11, 32, 32, name=name.replace("7", "70"), roles=roles).tensors
    shared = {key.replace("experts.0", "shared_experts"): value for key, value in others.items() if ".0." in key}
    save(tmp_path, others | layer.tensors | shared, BLOCK.config(), shards, index=index)
    for which in (7, name, name.partition("7")[0] + "7"):
        assert_computes(load(tmp_path, layer=which), layer)


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (256, 256), (128, 192)], ids=["H=2I", "H=I", "I=192"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("writer", ["block", "v4_block", "modelopt_fp8", "modelopt_channel", "modelopt_nvfp4"])
def test_fused_tensors(tmp_path, writer, transposed, hidden, intermediate):
    layer = fused_layer(WRITERS[writer], 2, hidden, intermediate, transposed=transposed)
    save(tmp_path, layer.tensors, WRITERS[writer].config(num_local_experts=2))
    assert_computes(load(tmp_path), layer)
    assert_computes(tensor_parallel(tmp_path, 3), layer)


@pytest.mark.parametrize(("writer", "suffix"), [("modelopt_fp8", "weight_scale"), ("modelopt_nvfp4", "weight_scale_2")])
def test_one_scale_for_all_experts(tmp_path, writer, suffix):
    layer = fused_layer(WRITERS[writer], transposed=True)
    for role, values in (("gate_up", layer.w13), ("down", layer.w2)):
        scales = layer.tensors[f"{EXPERTS}.{role}_proj_{suffix}"]
        layer.tensors[f"{EXPERTS}.{role}_proj_{suffix}"] = scales[0]
        values *= (scales[0] / scales)[:, None, None]
    assert_computes(load(save(tmp_path, layer.tensors, WRITERS[writer].config())), layer)


@pytest.mark.parametrize(("writer", "suffix"), [("autofp8", "weight_scale"), ("modelopt_nvfp4", "weight_scale_2")])
def test_fused_with_a_scale_for_gate_and_one_for_up(tmp_path, writer, suffix):
    layer = fused_layer(WRITERS[writer])
    name = f"{EXPERTS}.gate_up_proj_{suffix}"
    layer.tensors[name] = layer.tensors[name][:, None] * torch.tensor([1, 4])
    layer.w13[:, 128:] *= 4
    assert_computes(tensor_parallel(save(tmp_path, layer.tensors, WRITERS[writer].config()), 2), layer)


@pytest.mark.parametrize("writer", ["gpt_oss", "modelopt_nvfp4", "block"])
def test_gpt_oss_is_interleaved_and_has_biases(tmp_path, writer, weight_only_target):
    layer = fused_layer(WRITERS[writer], 3, 192, 192, transposed=writer != "gpt_oss", interleaved=True, biases=True)
    save(tmp_path, layer.tensors, WRITERS[writer].config(model_type="gpt_oss", swiglu_limit=7.0))
    for size in (1, 4):
        assert_computes(tensor_parallel(tmp_path, size, weight_only_target), layer, SWIGLU_OAI, weight_only_target)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"model_type": "internvl_chat", "llm_config": {"model_type": "gpt_oss", "hidden_act": "silu"}}, {}),
        (None, {"activation": "swiglu_oai"}),
    ],
)
def test_gpt_oss_inside_another_model_or_with_no_config(tmp_path, config, options):
    layer = fused_layer(WRITERS["gpt_oss"], interleaved=True, biases=True)
    assert_computes(load(save(tmp_path, layer.tensors, config), **options), layer, SWIGLU_OAI)


def test_three_formats_in_one_checkpoint(tmp_path):
    places = {"layers.0": "modelopt_nvfp4", "layers.1": "v4_block", "mtp.0": "v4_fp4"}
    layers = {
        place: per_expert_layer(WRITERS[writer], name=f"{place}.ffn.experts", roles=MIXTRAL_ROLES)
        for place, writer in places.items()
    }
    config = WRITERS["v4_block"].config(model_type="deepseek_v4", expert_dtype="fp4", n_routed_experts=3)
    config["quantization_config"]["moe_quant_algo"] = "NVFP4"
    save(tmp_path, {name: tensor for layer in layers.values() for name, tensor in layer.tensors.items()}, config)
    for which, layer in zip((0, 1, "mtp.0"), layers.values(), strict=True):
        assert_computes(load(tmp_path, layer=which), layer)


def test_an_older_modelopt_export_looks_unquantized(tmp_path):
    layer = per_expert_layer(NVFP4)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_computes(load(save(tmp_path, layer.tensors, BFLOAT16.config())), layer)


def test_a_given_activation_overrides_the_config(tmp_path):
    layer = per_expert_layer(BLOCK)
    save(tmp_path, layer.tensors, {"hidden_act": "mish", "expert_clamp": 3})
    assert_computes(load(tmp_path, activation="gelu"), layer, Activation("gelu"))


def test_experts_with_no_gate(tmp_path, weight_only_target):
    layer = per_expert_layer(NVFP4, name="backbone.layers.0.mixer.experts", roles=("up_proj", "down_proj"), biases=True)
    save(tmp_path, layer.tensors, NVFP4.config(mlp_hidden_act="relu2"))
    assert_computes(tensor_parallel(tmp_path, 3, weight_only_target), layer, Activation("relu2"), weight_only_target)


@pytest.mark.parametrize("format", cases.FORMATS)
def test_quantizing_gives_what_quantize_does(tmp_path, format, weight_only_target):
    layer = fused_layer(BFLOAT16, 2, 128, 192, transposed=True)
    save(tmp_path, layer.tensors, BFLOAT16.config())
    parts = [
        oracle.values(fp8moe.quantize(part.bfloat16().to(weight_only_target.device), format)).cpu()
        for part in (*layer.w13.chunk(2, 1), layer.w2)
    ]
    layer.w13, layer.w2 = torch.cat(parts[:2], 1), parts[2]
    assert_computes(load(tmp_path, weight_only_target, quantize=format), layer, target=weight_only_target)


@pytest.mark.parametrize("format", ["fp8_block", "mxfp8"])
def test_quantizing_by_blocks_gives_every_rank_the_same_values(tmp_path, format):
    layer = per_expert_layer(BFLOAT16, 2, 128, 320)
    save(tmp_path, layer.tensors, BFLOAT16.config())
    parts = [oracle.values(fp8moe.quantize(part.bfloat16(), format)) for part in (*layer.w13.chunk(2, 1), layer.w2)]
    layer.w13, layer.w2 = torch.cat(parts[:2], 1), parts[2]
    assert_computes(tensor_parallel(tmp_path, 3, quantize=format), layer)


def test_only_the_plain_projection_of_an_nvfp4_export_is_quantized(tmp_path, weight_only_target):
    layer = per_expert_layer([NVFP4, NVFP4, BFLOAT16])
    save(tmp_path, layer.tensors, NVFP4.config())
    layer.w2 = oracle.values(fp8moe.quantize(layer.w2.bfloat16().to(weight_only_target.device), "fp8_block")).cpu()
    assert_computes(load(tmp_path, weight_only_target, quantize="fp8_block"), layer, target=weight_only_target)


@pytest.mark.parametrize("expert", [0, 2])
def test_a_plain_expert_among_quantized_ones(tmp_path, expert):
    layer = per_expert_layer(WRITERS["block_bf16"])
    name = f"{EXPERTS}.{expert}.down_proj.weight"
    layer.tensors[name] = layer.w2[expert].bfloat16()
    del layer.tensors[f"{name}_scale_inv"]
    layer.w2[expert] = oracle.values(fp8moe.quantize(layer.tensors[name], "fp8_block"))
    assert_computes(load(save(tmp_path, layer.tensors, BLOCK.config()), quantize="fp8_block"), layer)


def test_granites_names(tmp_path):
    layer = fused_layer(BFLOAT16)
    names = [f"model.layers.0.block_sparse_moe.{part}_linear.weight" for part in ("input", "output")]
    save(tmp_path, dict(zip(names, layer.tensors.values(), strict=True)), BFLOAT16.config())
    assert_computes(load(tmp_path, quantize="mxfp8"), layer, bound=oracle.FP8_LAYER)


@pytest.mark.parametrize("make", [per_expert_layer, fused_layer])
@pytest.mark.parametrize(("tp", "ep"), [(1, 2), (3, 1), (2, 3)])
def test_the_ranks_sum_to_the_whole_with_biases(tmp_path, make, tp, ep, target):
    layer = make(BLOCK, 5, 128, 384, biases=True)
    save(tmp_path, layer.tensors, BLOCK.config())
    ranks = [load(tmp_path, target, tp=(t, tp), ep=(e, ep)) for t in range(tp) for e in range(ep)]
    assert_computes(ranks, layer, target=target)


@pytest.mark.parametrize(("intermediate", "size"), [(1536, 8), (1408, 2), (1408, 4), (1408, 8)])
@pytest.mark.parametrize("writer", ["block", "v4_fp4"])
def test_real_sizes_off_the_grid(tmp_path, writer, intermediate, size):
    layer = per_expert_layer(WRITERS[writer], 1, 64, intermediate)
    assert_computes(tensor_parallel(save(tmp_path, layer.tensors, WRITERS[writer].config()), size), layer)


def test_the_carried_expert_map(tmp_path, target):
    layer = per_expert_layer(BLOCK, 5)
    save(tmp_path, layer.tensors, BLOCK.config())
    ranks = [load(tmp_path, target, ep=(rank, 2)) for rank in range(2)]
    assert [experts.expert_map.tolist() for experts in ranks] == [[0, 1, 2, -1, -1], [-1, -1, -1, 0, 1]]

    batch = target.put(cases.random_batch(layer, 8))
    through_the_module = fp8moe.nn.MoE(ranks[1])(*(part[None] for part in batch))
    oracle.assert_same_bits(through_the_module[0], fp8moe.fused_moe(batch[0], ranks[1], *batch[1:]))
    nowhere = torch.full((5,), -1, dtype=torch.int32)
    assert not cases.run_fused(target, ranks[1], *batch, expert_map=nowhere).any()


def test_the_result_is_not_tied_to_the_file(tmp_path):
    layer = fused_layer(NVFP4, biases=True)
    file = save(tmp_path, layer.tensors, NVFP4.config()) / "model.safetensors"
    experts = load(tmp_path)
    with file.open("r+b") as opened:  # in place, where a mapping would see it
        opened.write(bytes(file.stat().st_size))
    assert_computes(experts, layer)


def save_a_shard_for_each_expert(folder):
    """Returns the layer. The last shard holds another layer."""
    layer, other = per_expert_layer(BLOCK, 4), per_expert_layer(BLOCK, 4, name=EXPERTS.replace("0", "1"))
    save(folder, layer.tensors | other.tensors, BLOCK.config(), lambda n: int(n.split(".")[5]) if EXPERTS in n else 4)
    return layer


def shard(number):
    return f"model-{number:05}-of-00005.safetensors"


def test_a_rank_needs_only_its_own_shards(tmp_path):
    layer = save_a_shard_for_each_expert(tmp_path)
    first = load(tmp_path, ep=(0, 2))
    for number in (1, 2, 5):
        (tmp_path / shard(number)).unlink()
    assert_computes([first, load(tmp_path, ep=(1, 2))], layer)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub.remote` as org/model. `hub.downloaded()` lists the files that were fetched."""
    library = pytest.importorskip("huggingface_hub")
    remote, snapshot = tmp_path / "remote", tmp_path / "snapshots" / ("c" * 40)

    def download(name, *, allow_patterns, revision):
        if name != "org/model":
            raise RuntimeError("repository not found")
        assert revision == (snapshot.name if any("*" in p or p.endswith("tensors") for p in allow_patterns) else None)
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in remote.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
        return str(snapshot)

    def header(name, file, *, revision):
        assert (name, revision) == ("org/model", snapshot.name)
        entries = safetensors.deserialize(Path(remote, file).read_bytes())
        return types.SimpleNamespace(tensors={tensor: types.SimpleNamespace(**entry) for tensor, entry in entries})

    monkeypatch.setattr(library, "snapshot_download", download)
    monkeypatch.setattr(library, "parse_safetensors_file_metadata", header)
    return types.SimpleNamespace(remote=remote, downloaded=lambda: {file.name for file in snapshot.iterdir()})


def test_a_rank_downloads_only_its_own_shards(hub):
    layer = save_a_shard_for_each_expert(hub.remote)
    second = load("org/model", ep=(1, 2))
    assert hub.downloaded() == {"config.json", INDEX, shard(3), shard(4)}
    assert_computes([load("org/model", ep=(0, 2)), second], layer)


def test_one_file_on_the_hub(hub):
    layer = per_expert_layer(BLOCK)
    save(hub.remote, layer.tensors, BLOCK.config())
    assert_computes(load("org/model"), layer)


def test_no_shard_is_downloaded_for_a_layer_that_is_refused(hub):
    save(hub.remote, per_expert_layer(BFLOAT16).tensors, BFLOAT16.config(), 2)
    with pytest.raises(fp8moe.CheckpointError, match=r"org/model/model-.*pass quantize="):
        load("org/model")
    assert hub.downloaded() == {"config.json", INDEX}


def test_no_shard_is_downloaded_to_doubt_act_order(hub):
    writer = gptq(desc_act=True)
    save(hub.remote, per_expert_layer(writer).tensors, {}, 2)
    (hub.remote / "quantize_config.json").write_text(json.dumps(writer.settings))
    with pytest.raises(fp8moe.CheckpointError, match="the config says grouped act-order"):
        load("org/model")
    assert hub.downloaded() == {"config.json", "quantize_config.json", INDEX}


def test_pickles_on_the_hub_are_not_downloaded(hub):
    save(hub.remote, per_expert_layer(BLOCK).tensors, BLOCK.config())
    (hub.remote / "model.safetensors").rename(hub.remote / "pytorch_model.bin")
    with pytest.raises(fp8moe.CheckpointError, match=r"org/model/model\.safetensors.*never read"):
        load("org/model")
    assert hub.downloaded() == {"config.json"}


def test_a_name_that_the_hub_lacks(hub):
    with pytest.raises(fp8moe.CheckpointError, match=r"org/other: there is no such folder.*repository not found"):
        load("org/other")
