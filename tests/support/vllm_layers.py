"""vLLM's own layers and weight loaders, built as an engine with `--quantization fp8moe` builds them."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import tempfile
from unittest import mock

import pytest
import torch

import models
from checkpoints import EXPERTS

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Off the network. Without a GPU, vLLM must be told, and keeps Triton only if it is told that GPUs are hidden.
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
if DEVICE == "cpu":
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}

from vllm import config as configs  # noqa: E402
from vllm import distributed, forward_context  # noqa: E402
from vllm.model_executor.layers import fused_moe, quantization  # noqa: E402
from vllm.model_executor.model_loader import reload  # noqa: E402
from vllm.v1.worker import workspace  # noqa: E402

from fp8moe.integrations.vllm import register  # noqa: E402

register()
CONFIG_CLASS = quantization.get_quantization_config("fp8moe")


@functools.cache
def _model_config():
    with tempfile.TemporaryDirectory() as folder:
        models.tiny_config("qwen3_moe", architectures=["Qwen3MoeForCausalLM"]).save_pretrained(folder)
        return configs.ModelConfig(folder, dtype="bfloat16", skip_tokenizer_init=True, max_model_len=64)


@contextlib.contextmanager
def engine(**options):
    """Inside, vLLM's layers can be made and run. `options` are fp8moe's. It yields the VllmConfig."""
    config = configs.VllmConfig(additional_config={"fp8moe": options})
    config.model_config = _model_config()
    with configs.set_current_vllm_config(config), torch.inference_mode():
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/ranks", 0, backend="gloo")
            distributed.initialize_model_parallel()
            workspace.init_workspace_manager(torch.device(DEVICE, 0))
        with forward_context.set_forward_context(None, config):
            yield config


def quant_config(writer, **changes):
    stated = writer.config().get("quantization_config")
    config = CONFIG_CLASS() if stated is None else CONFIG_CLASS.from_config(stated | changes)
    config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    return config


def as_rank(parallel):
    """Inside, MoE layers are made as by one rank of several. `parallel` has fields of FusedMoEParallelConfig."""
    make = fused_moe.FusedMoEParallelConfig.make
    changed = lambda **sizes: dataclasses.replace(make(**sizes), **parallel)  # noqa: E731
    return mock.patch.object(fused_moe.FusedMoEParallelConfig, "make", changed)


def make_moe(config, written, top_k=2, parallel=None, **options):
    """The whole layer, router included."""
    configs.get_current_vllm_config().compilation_config.static_forward_context.clear()
    with torch.device(DEVICE), as_rank(parallel or {}):
        sizes = (written.experts, top_k, written.hidden, written.w2.shape[2])
        runner = fused_moe.FusedMoEFactory(
            *sizes, params_dtype=torch.bfloat16, quant_config=config, prefix=EXPERTS, **options
        )
        reload.record_metadata_for_reloading(runner)
    return runner


def feed_moe(layer, tensors):
    kept = (item for item in tensors.items() if not item[0].endswith(".g_idx"))  # as vLLM's models leave them
    list(layer.load_weights((name.removeprefix(f"{EXPERTS}."), tensor) for name, tensor in kept))


def finish_loading(layer):
    reload.finalize_layerwise_processing(layer, _model_config())
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def load_moe(config, written, **options):
    """The routed experts, ready to run."""
    layer = make_moe(config, written, **options).routed_experts
    feed_moe(layer, written.tensors)
    return finish_loading(layer)


def run_moe(layer, x, topk_weights, topk_ids):
    return layer.forward_modular(x.to(DEVICE), topk_weights.to(DEVICE), topk_ids.to(DEVICE)).cpu()


def tensor_parallel(rank, size):
    return {"tp_rank": rank, "tp_size": size}


def expert_parallel(rank, size):
    return {"ep_rank": rank, "ep_size": size, "use_ep": True}
