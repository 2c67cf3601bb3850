"""SGLang's own layers and weight loaders, built as an engine with `--moe-runner-backend fp8moe` builds them."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import os
import sys
import tempfile
from unittest import mock

import pytest
import torch

import cases
import checkpoints
from checkpoints import EXPERTS
from int4_checkpoints import INT4_WRITERS, pack_quantized
from stand_in_packages import stand_in_for

if importlib.util.find_spec("sglang") is None:
    pytest.skip("needs SGLang", allow_module_level=True)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

# SGLang 0.5.17 pins an older transformers than fp8moe's own integration needs, and that can still save models.
with mock.patch.object(pytest, "importorskip", lambda name, **_: importlib.import_module(name)):
    import models

_UNUSED = ("torchvision", "sentencepiece", "gguf", "blake3", "IPython", "partial_json_parser", "jsonschema")
if "torchvision" in stand_in_for(*_UNUSED, "referencing"):
    models.transformers.utils.import_utils.BACKENDS_MAPPING["torchvision"] = (lambda: True, "")

from sglang.srt import distributed, runtime_context  # noqa: E402
from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.layers import dp_attention, quantization  # noqa: E402
from sglang.srt.layers.moe import utils  # noqa: E402
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE  # noqa: E402
from sglang.srt.layers.moe.token_dispatcher import standard  # noqa: E402
from sglang.srt.layers.moe.topk import StandardTopKOutput  # noqa: E402
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config  # noqa: E402
from sglang.srt.model_loader import get_model  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

from fp8moe.integrations.sglang import register  # noqa: E402

register()
standard.get_device = lambda: DEVICE  # it knows no plain CPU
quantization.QUANTIZATION_METHODS.setdefault("mxfp4", Mxfp4Config)  # listed only beside a GPU

WRITERS = INT4_WRITERS | checkpoints.WRITERS | {"16-bit": checkpoints.BFLOAT16}
WRITERS |= {"ct_64": pack_quantized(64, False), "ct_rows": pack_quantized(-1, False)}
_DYNAMIC = {"activation_scheme": "dynamic"}  # SGLang wants it said, even of MXFP8
TARGETS = (
    [cases.ON_SM90, cases.ON_SM80] if DEVICE == "cuda" else [pytest.param(cases.WEIGHT_ONLY_REFERENCE, id="reference")]
)


def server_arguments(options=None, **arguments):
    """`options` are fp8moe's."""
    usual = {"model_path": "dummy", "device": DEVICE, "moe_runner_backend": "fp8moe"}
    return ServerArgs(**usual | {"json_model_override_args": json.dumps({"fp8moe": options or {}})} | arguments)


@contextlib.contextmanager
def engine(options=None, **arguments):
    """Inside, SGLang's layers can be made and run, as in a worker that was started with these arguments."""
    given = server_arguments(options, **arguments)
    if hasattr(runtime_context, "SpawnRanks"):
        runtime_context.publish(given, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))
    else:
        runtime_context.publish(given, role="scheduler")
    _call(utils.initialize_moe_config, given)
    if not distributed.model_parallel_is_initialized():
        backend = "nccl" if DEVICE == "cuda" else "gloo"
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/ranks", 0, backend=backend)
        distributed.initialize_model_parallel()
    if "model_path" in arguments:
        _call(dp_attention.initialize_dp_attention, given, ModelConfig.from_server_args(given))
    with torch.no_grad():
        yield given


def as_rank(**place):
    """Inside, layers are made for one rank of several. The process group still has only this one."""
    return mock.patch.dict(runtime_context.get_parallel()._overrides, place)


def tensor_parallel(rank, size):
    return {"moe_tp_rank": rank, "moe_tp_size": size}


def expert_parallel(rank, size):
    return {"moe_ep_rank": rank, "moe_ep_size": size}


def quant_config(writer, **changes):
    """A 16-bit checkpoint gets what `--quantization mxfp8` makes."""
    stated = writer.config().get("quantization_config")
    if stated is None:
        return quantization.Fp8Config(use_mxfp8=True)
    stated = _DYNAMIC | {"packed_modules_mapping": {}} | stated | changes
    name = {"gptq": "gptq_marlin"}.get(stated["quant_method"], stated["quant_method"])
    if name == "modelopt":  # the versions differ in which config each algorithm gets
        stated |= ModelConfig._parse_modelopt_quant_config(None, {"quantization": stated}) or {}
        name = stated["quant_method"]
    config = quantization.QUANTIZATION_METHODS[name].from_config(stated)
    if name == "fp8":
        config.is_fp4_experts = writer.format == "mxfp4"  # as the loader does
    return config


def make_moe(config, written, parallel=None, cls=FusedMoE, **options):
    sizes = {"num_experts": written.experts, "hidden_size": written.hidden, "intermediate_size": written.w2.shape[2]}
    usual = {"top_k": 2, "layer_id": 0, "params_dtype": torch.bfloat16, "quant_config": config, "prefix": EXPERTS}
    with torch.device(DEVICE), as_rank(**parallel or {}):
        return cls(**sizes | usual | options)


def parameter_for(name):
    """A checkpoint's tensor's parameter, projection and expert."""
    expert, projection, suffix = name.removeprefix(f"{EXPERTS}.").split(".")
    suffix = {"scale": "weight_scale_inv", "bias": "weight_bias"}.get(suffix, suffix)
    shard = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}[projection]
    return f"{'w2' if shard == 'w2' else 'w13'}_{suffix}", shard, int(expert)


def feed_moe(layer, tensors):
    """As SGLang's models do, which pass over a tensor that has no parameter."""
    parameters = dict(layer.named_parameters())
    for stored_name, tensor in tensors.items():
        name, shard, expert = parameter_for(stored_name)
        if name not in parameters and layer.quant_config.get_name() == "mxfp8":  # the newer loader renames its scales
            name += "_inv"
        if name in parameters:
            parameters[name].weight_loader(parameters[name], tensor, name, shard_id=shard, expert_id=expert)


def finish_loading(layer):
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def load_moe(config, written, parallel=None, **options):
    layer = make_moe(config, written, parallel, **options)
    feed_moe(layer, written.tensors)
    return finish_loading(layer)


def run_moe(layer, x, topk_weights, topk_ids):
    return layer(x.to(DEVICE), StandardTopKOutput(topk_weights.to(DEVICE), topk_ids.to(DEVICE), None)).cpu()


def routed_batch(experts, hidden, tokens=9):
    """x, and the weights and ids of two different experts for each token."""
    ids = torch.rand(tokens, experts).topk(2).indices.int()
    return cases.random_tokens(tokens, hidden), (0.25 + torch.rand(tokens, 2)) / 2, ids


def save_model(folder, family, writer, writer_for=None, **overrides):
    """As `models.save_model`, with a config that names the layers left in 16 bits."""
    saved = models.save_model(folder, family, writer, writer_for, **overrides)
    if stated := writer.config().get("quantization_config"):
        tensors = saved.tensors().items()
        plain = [name.removesuffix(".weight") for name, each in tensors if each.dim() == 2 and each.itemsize == 2]
        plain = [name for name in plain if "scale" not in name]
        saved.edit(quantization_config=_DYNAMIC | stated | {"ignore": plain, "modules_to_not_convert": plain})
    return saved


def load_model(arguments, is_draft=False):
    """Through SGLang's own loader, inside `engine`."""
    config, how = ModelConfig.from_server_args(arguments), LoadConfig(arguments.load_format)
    config.is_draft_model = is_draft
    rope = {} if DEVICE == "cuda" else {"vllm._custom_ops": mock.Mock()}  # which SGLang wants without a GPU
    sys.modules.update(rope)
    try:
        return get_model(model_config=config, load_config=how, device_config=DeviceConfig(DEVICE))
    finally:
        for name in rope:
            del sys.modules[name]


def _call(function, *arguments):
    """Newer versions take fewer arguments, and read the others from what was published."""
    function(*arguments[: len(inspect.signature(function).parameters)])
