"""What a config declares of activations. MXFP4 experts get FP8 ones on Hopper where it declares quantized ones."""

import pytest
import torch

import fp8moe
import oracle
from cases import random_batch
from checkpoints import EXPERTS, WRITERS, per_expert_layer, save
from fp8moe import Activation
from fp8moe.checkpoint.quant_config import QuantConfig
from fp8moe.spec.descriptor import Descriptor

FP4_WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def groups(*inputs):
    each = {str(i): {"weights": FP4_WEIGHTS, "input_activations": own} for i, own in enumerate(inputs)}
    return {"quant_method": "compressed-tensors", "config_groups": each}


def quark(inputs):
    return {"quant_method": "quark", "global_quant_config": {"weight": QUARK_FP4, "input_tensors": inputs}}


@pytest.mark.parametrize(
    ("settings", "others", "declares"),
    [
        (FP8, {"expert_dtype": "fp4"}, True),
        (FP8, {"model_type": "deepseek_v4"}, True),
        (FP8 | {"store_dtype": "mxfp4"}, {}, True),
        (FP8 | {"activation_scheme": None}, {"expert_dtype": "fp4"}, False),
        ({"quant_method": "mxfp4"}, {}, False),
        (groups(FP4_WEIGHTS), {}, True),
        (groups(None), {}, False),
        (groups(FP4_WEIGHTS, None), {}, False),
        (quark(QUARK_FP4), {}, True),
        (quark(None), {}, False),
        (None, {}, False),
    ],
)
def test_what_a_config_declares(settings, others, declares):
    assert (QuantConfig({"quantization_config": settings, **others}, None).input_bits("mxfp4") <= 8) == declares


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **others}


def targeted(**inputs):
    """Those of the attention, and those of all else."""
    targets = {"attention": ["re:.*self_attn.[qkvo]_proj"], "others": ["Linear"]}
    each = {key: {"weights": FP4_WEIGHTS, "input_activations": inputs[key], "targets": targets[key]} for key in inputs}
    return {"quant_method": "compressed-tensors", "config_groups": each}


MIXED = {EXPERTS: {"quant_algo": "NVFP4"}, "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"}}
DOWN = f"{EXPERTS}.0.down_proj"


@pytest.mark.parametrize(
    ("settings", "format", "module", "bits"),
    [
        (FP8, "fp8_block", DOWN, 8),
        (FP8 | {"quant_method": "deepseek_v4_fp8"}, "mxfp4", DOWN, 8),
        (FP8 | {"moe_quant_algo": "NVFP4"}, "nvfp4", DOWN, 4),
        ({"quant_method": "mxfp8"}, "mxfp8", DOWN, 8),
        ({"quant_method": "awq"}, "int4", DOWN, 16),
        (modelopt("FP8"), "fp8_tensor", DOWN, 8),
        (modelopt("W8A16_FP8"), "fp8_tensor", DOWN, 16),
        (modelopt("NVFP4"), "nvfp4", DOWN, 4),
        (modelopt("NVFP4", config_groups={"0": {"input_activations": None}}), "nvfp4", DOWN, 16),
        (modelopt("W4A16_NVFP4"), "nvfp4", DOWN, 16),
        (modelopt("MIXED_PRECISION", quantized_layers=MIXED), "nvfp4", DOWN, 4),
        (modelopt("MIXED_PRECISION", quantized_layers=MIXED), "nvfp4", DOWN.replace("layers.0", "layers.1"), 16),
        (targeted(attention=None, others=FP4_WEIGHTS), "mxfp4", DOWN, 4),
        (targeted(attention=None, others=FP4_WEIGHTS), "mxfp4", "layers.0.self_attn.o_proj", 16),
        (targeted(attention=None, others=FP4_WEIGHTS), "mxfp4", "layers.0.self_attn.qkv_proj", 16),
        (targeted(attention=FP4_WEIGHTS, others=None), "mxfp4", "layers.0.self_attn.o_proj", 4),
        (targeted(attention=FP4_WEIGHTS, others=None), "mxfp4", DOWN, 16),
    ],
)
def test_each_module_has_its_own_declaration(settings, format, module, bits):
    assert QuantConfig({"quantization_config": settings}, None).input_bits(format, module) == bits


def saved(folder, declares):
    layer = per_expert_layer(WRITERS["v4_fp4"])
    config = WRITERS["v4_fp4"].config(expert_dtype="fp4") if declares else WRITERS["gpt_oss"].config()
    return save(folder, layer.tensors, config), layer


def rounds(experts):
    return Descriptor.decode(experts.descriptor()).rounds_activations


@pytest.mark.sm90
@pytest.mark.parametrize(
    ("declares", "options", "expected"),
    [
        (True, {}, True),
        (True, {"weight_only": None}, True),
        (True, {"weight_only": True}, False),
        (True, {"backend": "reference"}, False),
        (False, {}, False),
        (False, {"weight_only": False}, True),
    ],
)
def test_loading_on_hopper(tmp_path, declares, options, expected):
    folder, layer = saved(tmp_path, declares)
    experts = fp8moe.load_experts(folder, 0, device="cuda", **options)
    assert rounds(experts) == expected
    x, weights, ids = random_batch(layer, 40)
    y = fp8moe.fused_moe(x.cuda(), experts, weights.cuda(), ids.cuda())
    bound = oracle.FP8_LAYER if expected else oracle.WEIGHT_ONLY_LAYER
    oracle.assert_close(y, layer.output(x, weights, ids, Activation("silu")), bound)


def test_the_cpu_stays_exact(tmp_path):
    assert not rounds(fp8moe.load_experts(saved(tmp_path, True)[0], 0, device=torch.device("cpu")))


@pytest.mark.parametrize(
    ("declares", "words", "expected"),
    [(True, (), "FP8 activations"), (True, ("--weight-only",), "weight-only"), (False, (), "weight-only")],
)
def test_inspect_says_what_a_loader_would_do(tmp_path, run, declares, words, expected):
    _, text, _ = run("inspect", str(saved(tmp_path, declares)[0]), "--gpu", "H100", *words)
    assert f"sm90, {expected}" in text
