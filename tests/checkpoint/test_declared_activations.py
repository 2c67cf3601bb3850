"""MXFP4 experts get FP8 activations on Hopper where their checkpoint declares quantized ones."""

import pytest
import torch

import fp8moe
import oracle
from cases import random_batch
from checkpoints import WRITERS, per_expert_layer, save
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
        (FP8, {}, False),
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
    assert QuantConfig({"quantization_config": settings, **others}, None).quantizes_mxfp4_inputs == declares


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
