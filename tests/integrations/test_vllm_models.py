"""MoE blocks of the families that have formats or loaders of their own, through vLLM's real models and loader."""

import functools
from unittest import mock

import pytest
import torch

import cases
import oracle
from vllm_layers import DEVICE, as_rank, run_moe, tensor_parallel
from vllm_models import HIDDEN, deepseek_v4, gpt_oss, kimi_k3, ling, loaded, step

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
# Each with its experts' format, and whether Hopper gives them FP8 activations.
FAMILIES = {
    "deepseek_v4": (deepseek_v4, "mxfp4", True),
    "deepseek_v4_base": (functools.partial(deepseek_v4, "v4_base"), "fp8_block", True),
    "deepseek_v4_nvfp4": (functools.partial(deepseek_v4, "modelopt_nvfp4", moe_quant_algo="NVFP4"), "nvfp4", False),
    "kimi_k3": (kimi_k3, "mxfp4", False),
    "step": (step, "fp8_block", True),
    "step_nvfp4": (functools.partial(step, "modelopt_nvfp4"), "nvfp4", False),
    "ling": (ling, "mxfp4", True),
    "gpt_oss": (gpt_oss, "mxfp4", False),
}
TWO_16_BIT_LAYERS = oracle.Bound(*(2 * each for each in oracle.WEIGHT_ONLY_LAYER))  # ours, and the dense ones
IS_HOPPER = DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0)


def batch_for(family, tokens=300):
    x, weights, _ = cases.random_batch(family.experts, tokens, 2)
    return x, weights.float(), torch.rand(tokens, family.experts.experts).argsort(1)[:, :2].int().contiguous()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_the_right_output(tmp_path, name):
    make, format, has_fp8_inputs = FAMILIES[name]
    family = make()
    with loaded(tmp_path, family) as (block, experts):
        packed, batch = experts.quant_method.packed, batch_for(family)
        assert format in repr(packed)
        assert not IS_HOPPER or (packed.backend, packed._may_round_activations) == ("sm90", has_fp8_inputs)
        bound = oracle.FP8_LAYER if packed._may_round_activations else oracle.WEIGHT_ONLY_LAYER
        oracle.assert_close(run_moe(experts, *batch), family.experts.output(*batch, family.activation), bound)
        if DEVICE == "cuda" and family.output:  # the routers have no kernels for the CPU
            x = torch.randn(40, HIDDEN).bfloat16()
            has_fp8 = has_fp8_inputs or name.startswith("deepseek")  # whose shared expert is FP8
            bound = oracle.FP8_LAYER if has_fp8 else TWO_16_BIT_LAYERS
            oracle.assert_close(block(x.cuda()).cpu(), family.output(x.double()), bound)


@pytest.mark.parametrize(("width", "size"), [(160, 2), (192, 4)])
def test_gpt_osss_uneven_shards(tmp_path, width, size):
    """The second case leaves its last rank no channels."""
    from vllm.model_executor.layers.fused_moe import FusedMoEParallelConfig

    family, total = gpt_oss(width), 0
    batch = batch_for(family, 9)
    for rank in range(size):
        place = mock.patch.object(
            FusedMoEParallelConfig, "flatten_tp_across_dp_and_pcp", lambda *_, r=rank, **__: (size, r)
        )
        with place, as_rank(tensor_parallel(rank, size)), loaded(tmp_path, family) as (_, experts):
            total += run_moe(experts, *batch).double()
    oracle.assert_close(total, family.experts.output(*batch, family.activation), oracle.WEIGHT_ONLY_LAYER)
