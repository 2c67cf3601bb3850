"""Layouts that shapes alone do not settle: each is read as its writer meant, or refused."""

import pytest
import torch

import cases
import fp8moe
import oracle
from checkpoints import (
    BFLOAT16,
    EXPERTS,
    WRITERS,
    fused_layer,
    per_expert_layer,
    random_matrix,
    save,
    stack_experts,
)
from fp8moe import Activation, CheckpointError

BLOCK, SILU, SWIGLU_OAI = WRITERS["block"], Activation("silu"), Activation("swiglu_oai")
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"


def assert_layer(folder, layer, activation=SILU, ranks=2):
    batch = cases.random_batch(layer, 8)
    shares = (fp8moe.load_experts(folder, 0, device="cpu", tp=(rank, ranks)) for rank in range(ranks))
    total = sum(fp8moe.fused_moe(batch[0], share, *batch[1:]).double() for share in shares)
    oracle.assert_close(total, layer.output(*batch, activation), oracle.WEIGHT_ONLY_LAYER)


def assert_weight(folder, module, values):
    torch.testing.assert_close(oracle.values(fp8moe.load_weight(folder, module)), values, rtol=3e-7, atol=0)


def joined(parts, axis=0):
    """Along an axis, through bytes, since torch cannot join every float8."""
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], axis).view(parts[0].dtype)


def packed_layer(writer, hidden=256, intermediate=128, biases=False, spell="{module}.{suffix}"):
    """Gate and up are quantized apart, and then all of each tensor is joined, as compressed-tensors does."""
    layer, tensors = per_expert_layer(writer, 4, hidden, intermediate, biases=biases), {}
    suffixes = {name.rpartition(".")[2] for name in layer.tensors}
    for module, roles in ((GATE_UP, ("gate", "up")), (DOWN, ("down",))):
        for suffix in suffixes:
            experts = [[layer.tensors[f"{EXPERTS}.{e}.{role}_proj.{suffix}"] for role in roles] for e in range(4)]
            name = spell.format(module=module, suffix=suffix).replace("_weight_scale", "_scale").removesuffix("_weight")
            tensors[name] = joined([joined(halves)[None] for halves in experts])
    layer.tensors = tensors
    return layer


@pytest.mark.parametrize("are_turned", [True, False])
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (256, 256), (512, 256), (200, 192)])
def test_a_square_grid_lies_as_its_siblings_does(tmp_path, hidden, intermediate, are_turned):
    layer = fused_layer(BLOCK, 2, hidden, intermediate, transposed=True)
    tensors = {name: part.mT if "scale" in name and not are_turned else part for name, part in layer.tensors.items()}
    save(tmp_path, tensors, BLOCK.config())
    assert_weight(tmp_path, GATE_UP, layer.w13)
    assert_weight(tmp_path, DOWN, layer.w2)


def test_a_square_grid_beside_a_plain_sibling_needs_its_family(tmp_path):
    layer, plain = (fused_layer(writer, 2, 256, 128, transposed=True) for writer in (BLOCK, BFLOAT16))
    tensors = {name: part for name, part in layer.tensors.items() if "gate_up" in name} | {DOWN: plain.tensors[DOWN]}
    with pytest.raises(CheckpointError, match="which way round its scales lie"):
        fp8moe.load_weight(save(tmp_path, tensors, BLOCK.config()), GATE_UP)
    assert_weight(save(tmp_path, tensors, BLOCK.config(model_type="qwen3_vl_moe")), GATE_UP, layer.w13)


@pytest.mark.parametrize("module", [GATE_UP, DOWN])
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (256, 256), (256, 384)])
@pytest.mark.parametrize("writer", ["modelopt_mxfp8", "v4_fp4", "modelopt_channel"])
def test_scales_along_n_are_refused(tmp_path, writer, hidden, intermediate, module):
    tensors = {}
    for name, shape in ((GATE_UP, (hidden, 2 * intermediate)), (DOWN, (intermediate, hidden))):
        tensors |= stack_experts(name, [WRITERS[writer].write(random_matrix(*shape))[0] for _ in range(2)], False)
    tensors = {name: part[..., None] if part.dim() == 2 else part for name, part in tensors.items()}
    with pytest.raises(CheckpointError, match="along N"):
        fp8moe.load_weight(save(tmp_path, tensors, {"model_type": "gpt_oss"}), module)


def test_mx_scales_that_were_not_transposed_with_their_square_weight(tmp_path):
    layer = fused_layer(WRITERS["modelopt_mxfp8"], 2, 256, 256, transposed=True)
    tensors = {name: part.mT if "scale" in name else part for name, part in layer.tensors.items()}
    assert_layer(save(tmp_path, tensors, {}), layer)


def test_modelopts_blocks_for_transposed_experts_are_refused(tmp_path):
    layer = fused_layer(WRITERS["modelopt_block"], 2, 256, 256, transposed=True)
    with pytest.raises(CheckpointError, match="ModelOpt scrambles"):
        fp8moe.load_weight(save(tmp_path, layer.tensors, {"model_type": "llama4"}), DOWN)


@pytest.mark.parametrize("intermediate", [64, 96, 192, 224])
@pytest.mark.parametrize("has_two_grids", [False, True])
def test_one_grid_or_a_grid_for_each_half(tmp_path, has_two_grids, intermediate, run):
    if has_two_grids:
        layer = packed_layer(BLOCK, 1024, intermediate, spell="{module}_{suffix}")
    else:
        layer = fused_layer(BLOCK, 4, 1024, intermediate)
    assert_layer(save(tmp_path, layer.tensors, BLOCK.config()), layer)
    assert_weight(tmp_path, GATE_UP, layer.w13)
    status, text, rows = run("inspect", str(tmp_path), "--gpu", "H100")
    assert status == 0 and "Notes: none" in text and (not has_two_grids or "FP8 activations" in rows[-1][-1])


@pytest.mark.parametrize("are_turned", [False, True])
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 64), (512, 192), (256, 192)])
def test_transposed_experts_with_a_grid_for_each_half(tmp_path, hidden, intermediate, are_turned):
    layer = packed_layer(BLOCK, hidden, intermediate, spell="{module}_{suffix}")
    tensors = {name: part.mT if are_turned or "scale" not in name else part for name, part in layer.tensors.items()}
    assert_layer(save(tmp_path, tensors, BLOCK.config()), layer, ranks=1)


@pytest.mark.parametrize("is_from_the_packer", [False, True])
def test_halves_whose_codes_do_not_tell_need_a_known_writer(tmp_path, is_from_the_packer):
    writer = WRITERS["block_ue8m0"]
    layer = packed_layer(writer, 256, 224)
    save(
        tmp_path,
        layer.tensors,
        {"quantization_config": {"quant_method": "compressed-tensors"}} if is_from_the_packer else {},
    )
    if is_from_the_packer:
        assert_layer(tmp_path, layer)
    else:
        with pytest.raises(CheckpointError, match="one grid of scales, or one for gate and one for up"):
            assert_layer(tmp_path, layer)


@pytest.mark.parametrize("is_repacked", [False, True])
@pytest.mark.parametrize("writer", ["ct_mxfp4", "ct_nvfp4", "ct_channel", "ct_block"])
def test_gpt_oss_from_compressed_tensors_is_in_halves(tmp_path, writer, is_repacked):
    layer = packed_layer(WRITERS[writer], 128, 192, biases=True)
    if is_repacked:  # which leaves the model's own biases as they were
        layer.tensors[f"{GATE_UP}_bias"] = layer.tensors.pop(f"{GATE_UP}.bias").unflatten(1, (2, -1)).mT.flatten(1)
        layer.tensors |= {f"{DOWN}_bias": layer.tensors.pop(f"{DOWN}.bias"), f"{EXPERTS}.novices": torch.ones(0)}
    assert_layer(save(tmp_path, layer.tensors, WRITERS[writer].config(model_type="gpt_oss")), layer, SWIGLU_OAI)


def test_gpt_oss_under_a_modules_names_from_another_writer_is_refused(tmp_path):
    layer = packed_layer(BLOCK, biases=True)
    with pytest.raises(CheckpointError, match="if its gate and up rows alternate"):
        assert_layer(save(tmp_path, layer.tensors, BLOCK.config(model_type="gpt_oss")), layer, SWIGLU_OAI)


@pytest.mark.parametrize("writer", ["block", "modelopt_fp8", "modelopt_nvfp4"])
def test_steps_stacks(tmp_path, writer):
    written = per_expert_layer(WRITERS[writer], 3, 256, 256)
    tensors = {"model.layers.0.moe.gate.weight": torch.ones(3, 256), "model.layers.0.moe.router_bias": torch.ones(3)}
    for role, suffix in {tuple(name.split(".")[-2:]) for name in written.tensors}:
        stack = [written.tensors[f"{EXPERTS}.{expert}.{role}.{suffix}"][None] for expert in range(3)]
        tensors[f"model.layers.0.moe.{role}.{suffix}"] = joined(stack)
    assert_layer(save(tmp_path, tensors, WRITERS[writer].config(model_type="step3p5", moe_num_experts=3)), written)


@pytest.mark.parametrize(
    ("writer", "spelling"),
    [
        ("modelopt_channel", {"_weight_scale": "_scale"}),
        ("modelopt_nvfp4", {"_weight_scale_2": ".scale2", "_weight_scale": ".scale", "_input_scale": ".input_amax"}),
        ("ct_nvfp4", {"_weight_": ".weight_", "_input_": ".input_"}),
    ],
)
def test_inklings_rows_alternate_and_no_other_familys_are_guessed(tmp_path, writer, spelling):
    layer, tensors = fused_layer(WRITERS[writer], interleaved=True), {}
    for name, tensor in layer.tensors.items():
        module, _, ending = name.partition("_proj")
        ending = next((ending.replace(old, new) for old, new in spelling.items() if ending.startswith(old)), ending)
        tensors[module.replace("gate_up", "w13_weight").replace("down", "w2_weight") + ending] = tensor
    assert_layer(save(tmp_path, tensors, WRITERS[writer].config(model_type="inkling_mm_model")), layer)
    with pytest.raises(CheckpointError, match="if its gate and up rows alternate"):
        assert_layer(save(tmp_path, tensors, WRITERS[writer].config()), layer)


def quark(**spec):
    return {"quantization_config": {"quant_method": "quark", "global_quant_config": {"weight": spec}}}


@pytest.mark.parametrize(
    ("writer", "names"),
    [
        ("autofp8", {"weight_scale": "weight_quantizer.scale", "input_scale": "input_quantizer.scale"}),
        ("modelopt_nvfp4", {"input_scale": "input_scale_2"}),
        ("modelopt_nvfp4", {"weight_scale": "weight_quantizer.0.scale", "weight_scale_2": "weight_quantizer.1.scale"}),
    ],
)
def test_quarks_names(tmp_path, writer, names):
    layer = per_expert_layer(WRITERS[writer])
    split = {name: name.rpartition(".") for name in layer.tensors}
    tensors = {f"{module}.{names.get(end, end)}": layer.tensors[name] for name, (module, _, end) in split.items()}
    assert_layer(save(tmp_path, tensors, quark()), layer)


def test_quarks_block_size(tmp_path):
    layer = per_expert_layer(WRITERS["block64"])
    assert_layer(
        save(tmp_path, layer.tensors, quark(dtype="fp8_e4m3", qscheme="per_block", block_size=[64, 64])), layer
    )


@pytest.mark.parametrize(
    "spec",
    [{"dtype": "fp4", "scale_format": "e5m3"}, {"dtype": "mx"}, {"qscheme": "per_channel", "ch_axis": 1}],
    ids=str,
)
def test_quarks_formats_that_only_look_like_ours(tmp_path, spec):
    with pytest.raises(CheckpointError, match=": Quark"):
        fp8moe.load_weight(save(tmp_path, per_expert_layer(WRITERS["v4_fp4"]).tensors, quark(**spec)), "any")


ATTENTION = "model.layers.0.self_attn"


def mimo_config(heads, **others):
    return BLOCK.config(model_type="mimo_v2_flash", num_key_value_heads=heads, head_dim=192, v_head_dim=128, **others)


@pytest.mark.parametrize("is_by_head", [False, True])
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_mimos_k_and_v(tmp_path, heads, is_by_head):
    tensors, chunks = {}, [BLOCK.write(random_matrix(320, 1024)) for _ in range(heads)]
    values = {}
    for name, rows, blocks in (("k_proj", slice(0, 192), slice(0, 2)), ("v_proj", slice(192, 320), slice(2, 3))):
        values[name] = torch.cat([exact[rows] for _, exact in chunks])
        parts = {
            "weight": joined([each["weight"][rows] for each, _ in chunks]),
            "weight_scale_inv": torch.cat([each["weight_scale_inv"][blocks] for each, _ in chunks]),
        }
        if not is_by_head:
            parts, values[name] = BLOCK.write(values[name].float())
        tensors |= {f"{ATTENTION}.{name}.{suffix}": part for suffix, part in parts.items()}
    for name in values:
        for config in [mimo_config(heads), mimo_config(heads) | {"model_type": "new"}][:heads]:  # K's grid shows it
            assert_weight(save(tmp_path, tensors, config), f"{ATTENTION}.{name}", values[name])


def test_mimos_fused_qkv(tmp_path):
    chunks = [BLOCK.module(f"{ATTENTION}.qkv_proj", random_matrix(384 + 320, 256)) for _ in range(2)]
    tensors = {name: joined([parts[name] for parts, _ in chunks]) for name in chunks[0][0]}
    assert_weight(save(tmp_path, tensors, mimo_config(2)), f"{ATTENTION}.qkv_proj", torch.cat([v for _, v in chunks]))


@pytest.mark.parametrize(("writer", "shared"), [("modelopt_fp8", "weight_scale"), ("modelopt_nvfp4", "weight_scale_2")])
def test_shards_of_a_table_share_its_scale(tmp_path, writer, shared):
    parts, values = WRITERS[writer].write(random_matrix(40, 32))
    tensors, spans = {f"table.{shared}": parts[shared][None]}, [slice(0, 20), slice(20, 40), slice(40, 40)]
    for number, span in enumerate(spans):
        tensors |= {f"table.shard_{number}.{suffix}": part[span] for suffix, part in parts.items() if part.dim()}
    for number, span in enumerate(spans):
        shard = fp8moe.load_weight(save(tmp_path, tensors, {}), f"table.shard_{number}")
        torch.testing.assert_close(shard.dequantize().double(), values[span], rtol=3e-7, atol=0)
