"""Checkpoints as real writers lay them out, with the values that they stand for. Nothing here calls the package."""

import copy
import dataclasses
import functools
import json
import math
from collections.abc import Callable

import pytest
import safetensors.torch
import torch

import oracle

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
INDEX = "model.safetensors.index.json"
EXPERTS = "model.layers.0.mlp.experts"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def random_matrix(rows, columns):
    """Each 16 x 16 patch has its own size, so that reading the wrong scale shows."""
    sizes = 2 ** (2 * torch.rand(math.ceil(rows / 16), math.ceil(columns / 16)) - 1)
    return torch.randn(rows, columns) * _spread(sizes, (16, 16), (rows, columns)) / math.sqrt(columns)


def _spread(scale, block, shape):
    return scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def _largest(matrix, block):
    """The largest magnitude in each block."""
    return torch.nn.functional.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0]


def _power_of_two(scale):
    return 2 ** scale.log2().ceil()


def _exponents(scale):
    return (scale.log2() + 127).round().to(torch.uint8)


def _fp8(matrix, block, round_scale=torch.Tensor.float):
    """(data, scale, values). A block's None is the whole axis."""
    block = [size or whole for size, whole in zip(block, matrix.shape, strict=True)]
    scale = round_scale(_largest(matrix, block) / 448)
    each = _spread(scale.double(), block, matrix.shape)
    data = (matrix / each).float().clamp(-448, 448).to(E4M3)
    return data, scale, data.double() * each


def _fp4(matrix, scale):
    """(data, values), for one scale a group of columns."""
    each = scale.double().repeat_interleave(matrix.shape[1] // scale.shape[1], 1)
    levels = torch.tensor(oracle.E2M1, dtype=torch.float64)
    steps = torch.bucketize(matrix.abs() / each, (levels[1:] + levels[:-1]) / 2)
    codes = (steps + 8 * (matrix < 0)).to(torch.uint8)
    return codes[:, 0::2] + 16 * codes[:, 1::2], matrix.sign() * levels[steps] * each


def _bfloat16(matrix):
    return {"weight": matrix.bfloat16()}, matrix.bfloat16().double()


def _per_tensor(matrix):
    data, scale, values = _fp8(matrix, (None, None))
    return {"weight": data, "weight_scale": scale.reshape(()), "input_scale": torch.tensor(16 / 448)}, values


def _per_channel(matrix):
    data, scale, values = _fp8(matrix, (1, None))
    return {"weight": data, "weight_scale": scale[:, 0]}, values


def _blocks(matrix, size=128, suffix="weight_scale_inv", round_scale=torch.Tensor.float, store=torch.clone):
    data, scale, values = _fp8(matrix, (size, size), round_scale)
    return {"weight": data, suffix: store(scale)}, values


def _mxfp8(matrix, suffix="weight_scale"):
    data, scale, values = _fp8(matrix, (1, 32), _power_of_two)
    return {"weight": data, suffix: _exponents(scale)}, values


def _nvfp4(matrix):
    overall = matrix.abs().max() / (6 * 448)
    scale = (_largest(matrix, (1, 16)) / 6 / overall).clamp(max=448).to(E4M3)
    data, values = _fp4(matrix, scale.double() * overall)
    return {"weight": data, "weight_scale": scale, "weight_scale_2": overall, "input_scale": torch.tensor(0.01)}, values


def _gpt_oss(matrix):
    scale = _power_of_two(_largest(matrix, (1, 32)) / 6)
    data, values = _fp4(matrix, scale)
    return {"blocks": data.unflatten(1, (-1, 16)), "scales": _exponents(scale)}, values


def _deepseek_fp4(matrix):
    parts, values = _gpt_oss(matrix)
    return {"weight": parts["blocks"].flatten(1).view(torch.int8), "scale": parts["scales"].view(E8M0)}, values


@functools.cache
def _preset(name):
    """(the library, one of its schemes, that scheme's compressor)."""
    library = pytest.importorskip("compressed_tensors")
    scheme = library.quantization.preset_name_to_scheme(name, ["Linear"])
    scheme.format = library.compressors.format.infer_module_format(torch.nn.Linear, scheme).value
    return library, scheme, library.compressors.BaseCompressor.get_value_from_registry(scheme.format)


def _library_settings(preset):
    library, scheme, _ = _preset(preset)
    options = {"format": scheme.format, "quantization_status": "compressed", "ignore": ["lm_head", "re:.*gate$"]}
    config = library.quantization.QuantizationConfig(config_groups={"group_0": scheme}, **options)
    return json.loads(json.dumps(config.model_dump()))


def _library_tensors(preset, matrix):
    """Quantized as llm-compressor does it: the scales are in the model's dtype, here bf16."""
    library, scheme, compressor = _preset(preset)
    spec, utils, weight = scheme.weights, library.quantization.utils, matrix.bfloat16()
    by_strategy = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": spec.block_structure}
    largest = _largest(weight, by_strategy.get(spec.strategy, (1, spec.group_size)))
    state = {"weight": weight}
    if spec.strategy == "tensor":
        largest, state["input_scale"] = largest[0], torch.tensor([0.04]).bfloat16()
    if spec.strategy == "tensor_group":
        state["weight_global_scale"] = utils.generate_gparam(weight.min().float(), weight.max().float())
        state["input_global_scale"] = torch.tensor([100.0])
    global_scale = state.get("weight_global_scale")
    state["weight_scale"], _ = utils.calculate_qparams(-largest, largest, spec, global_scale)
    tensors = compressor.compress(state, scheme)

    # The library rounds what it decompresses to bf16, unless it is handed float32.
    scale = tensors["weight_scale"]
    if spec.strategy == "block":  # `decompress` can guess the blocks' size from the shapes, wrongly for a short one
        return tensors, library.quantization.dequantize(tensors["weight"], scale.float(), args=spec).double()
    if global_scale is None:
        wide = {**tensors, "weight_scale": scale.float() if scale.is_floating_point() else scale}
        return tensors, compressor.decompress(wide, scheme)["weight"].double()
    codes = library.compressors.unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
    return tensors, library.quantization.dequantize(codes, scale.float(), args=spec, global_scale=global_scale).double()


@dataclasses.dataclass(frozen=True)
class Writer:
    """`write` turns a float32 [N, K] matrix into its tensors by suffix, and the float64 values that they stand for."""

    format: str | None  # fp8moe's name for it
    settings: dict | Callable | None
    write: Callable

    def config(self, **others):
        """All of config.json. Skips the test if this writer needs a library that is missing."""
        settings = self.settings() if callable(self.settings) else copy.deepcopy(self.settings)
        return {"hidden_act": "silu", **({"quantization_config": settings} if settings else {}), **others}

    def module(self, name, matrix):
        """`write`, with the tensors' full names."""
        parts, values = self.write(matrix)
        return {f"{name}.{suffix}": tensor for suffix, tensor in parts.items()}, values


def with_inputs(writer, inputs):
    """One of compressed-tensors' writers, under a config that declares other activations."""

    def settings():
        stated = writer.config()["quantization_config"]
        stated["config_groups"]["group_0"]["input_activations"] = inputs
        return stated

    def write(matrix):
        parts, values = writer.write(matrix)
        return {suffix: part for suffix, part in parts.items() if not suffix.startswith("input")}, values

    return Writer(writer.format, settings, write)


def _block_writer(size=128, stated=None, **options):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [size, size]}
    return Writer("fp8_block", settings | (stated or {}), functools.partial(_blocks, size=size, **options))


def _library_writer(format, preset):
    return Writer(format, functools.partial(_library_settings, preset), functools.partial(_library_tensors, preset))


def _modelopt_writer(format, algorithm, write):
    return Writer(format, {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}, write)


_UE8M0 = {"stated": {"scale_fmt": "ue8m0"}, "round_scale": _power_of_two}
_IN_E8M0 = {**_UE8M0, "suffix": "scale", "store": lambda scale: _exponents(scale).view(E8M0)}
_AUTOFP8 = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
_GPT_OSS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
_FOUR_AXES = functools.partial(_blocks, suffix="weight_scale", store=lambda scale: scale[:, None, :, None])

BFLOAT16 = Writer(None, None, _bfloat16)
INT4 = _library_writer(None, "W4A16")
W4AFP8 = _library_writer(None, "W4AFP8")
WRITERS = {
    "autofp8": Writer("fp8_tensor", _AUTOFP8, _per_tensor),
    "block": _block_writer(),
    "block_bf16": _block_writer(round_scale=torch.Tensor.bfloat16),
    "block_ue8m0": _block_writer(**_UE8M0),
    "block64": _block_writer(64),
    "v4_block": _block_writer(**_IN_E8M0),
    "v4_block32": _block_writer(32, **_IN_E8M0),
    "v4_base": _block_writer(suffix="scale"),
    "v4_fp4": Writer("mxfp4", _block_writer(**_IN_E8M0).settings, _deepseek_fp4),
    "gpt_oss": Writer("mxfp4", _GPT_OSS, _gpt_oss),
    "minimax": Writer("mxfp8", {"quant_method": "mxfp8"}, functools.partial(_mxfp8, suffix="weight_scale_inv")),
    "modelopt_fp8": _modelopt_writer("fp8_tensor", "FP8", _per_tensor),
    "modelopt_channel": _modelopt_writer("fp8_channel", "FP8_PER_CHANNEL_PER_TOKEN", _per_channel),
    "modelopt_block": _modelopt_writer("fp8_block", "fp8_pb_wo", _FOUR_AXES),
    "modelopt_mxfp8": _modelopt_writer("mxfp8", "MXFP8", _mxfp8),
    "modelopt_nvfp4": _modelopt_writer("nvfp4", "NVFP4", _nvfp4),
    "ct_tensor": _library_writer("fp8_tensor", "FP8"),
    "ct_channel": _library_writer("fp8_channel", "FP8_DYNAMIC"),
    "ct_block": _library_writer("fp8_block", "FP8_BLOCK"),
    "ct_mxfp8": _library_writer("mxfp8", "MXFP8"),
    "ct_nvfp4": _library_writer("nvfp4", "NVFP4"),
    "ct_mxfp4": _library_writer("mxfp4", "MXFP4"),
}


@dataclasses.dataclass
class WrittenLayer:
    """A layer's tensors by name, and their values in float64."""

    tensors: dict
    w13: torch.Tensor  # the gate rows, then the up rows
    w2: torch.Tensor
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None

    @property
    def experts(self):
        return self.w2.shape[0]

    @property
    def hidden(self):
        return self.w2.shape[1]

    def output(self, x, topk_weights, topk_ids, activation):
        x, ids = x.double(), topk_ids.long()
        projected = x @ self.w13.mT + (0 if self.w13_bias is None else self.w13_bias[:, None])
        every = oracle.activate(projected, activation) @ self.w2.mT
        every += 0 if self.w2_bias is None else self.w2_bias[:, None]
        return (every[ids, torch.arange(len(x))[:, None]] * topk_weights[..., None]).sum(1)


def per_expert_layer(writer, experts=3, hidden=256, intermediate=128, *, name=EXPERTS, roles=PROJECTIONS, biases=False):
    """`roles` names gate, up and down, or only the last two. `writer` may be a list, with one for each."""
    writers = writer if isinstance(writer, list) else [writer] * len(roles)
    tensors, values, offsets = {}, [], []
    for role, each in zip(roles, writers, strict=True):
        shape = (hidden, intermediate) if role == roles[-1] else (intermediate, hidden)
        written = [each.module(f"{name}.{expert}.{role}", random_matrix(*shape)) for expert in range(experts)]
        values.append(torch.stack([matrix for _, matrix in written]))
        offsets.append(torch.randn(experts, shape[0]).bfloat16())
        for expert, (parts, _) in enumerate(written):
            tensors |= parts | ({f"{name}.{expert}.{role}.bias": offsets[-1][expert]} if biases else {})
    bias_values = (torch.cat(offsets[:-1], 1), offsets[-1]) if biases else ()
    return WrittenLayer(tensors, torch.cat(values[:-1], 1), values[-1], *bias_values)


def stack_experts(name, experts, transposed):
    """The tensors of a fused parameter, from each expert's by suffix. gpt-oss's blocks are never transposed."""
    tensors = {}
    for suffix in experts[0]:
        stacked = torch.stack([parts[suffix] for parts in experts])
        if name.endswith(".weight"):
            full_name = name.removesuffix("weight") + suffix
        else:
            full_name = name + {"weight": "", "weight_scale_inv": "_scale_inv"}.get(suffix, f"_{suffix}")
        turns = transposed and stacked.dim() == 3 and "blocks" not in experts[0]
        tensors[full_name] = stacked.mT if turns else stacked
    return tensors


def fused_layer(
    writer, experts=3, hidden=256, intermediate=128, *, name=EXPERTS, transposed=False, interleaved=False, biases=False
):
    """`gate_up_proj` and `down_proj` with all experts in each. `transposed` turns the scales with the data."""
    tensors, values, offsets = {}, [], []
    for role, shape in (("gate_up_proj", (2 * intermediate, hidden)), ("down_proj", (hidden, intermediate))):
        written = [writer.write(random_matrix(*shape)) for _ in range(experts)]
        tensors |= stack_experts(f"{name}.{role}", [parts for parts, _ in written], transposed)
        bias, rows = torch.randn(experts, shape[0]).bfloat16(), torch.arange(shape[0])
        if biases:
            tensors[f"{name}.{role}_bias"] = bias
        if interleaved and role == "gate_up_proj":
            rows = torch.cat([rows[0::2], rows[1::2]])
        values.append(torch.stack([matrix[rows] for _, matrix in written]))
        offsets.append(bias[:, rows])
    return WrittenLayer(tensors, *values, *(offsets if biases else ()))


def save(folder, tensors, config, shards=1, *, index=True):
    """Returns `folder`. `shards` is a count, to deal the tensors out in turn, or gives each name's shard from 0."""
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    places = {name: shards(name) if callable(shards) else i % shards for i, name in enumerate(tensors)}
    count = 1 + max(places.values())
    files = (
        [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)] if count > 1 else ["model.safetensors"]
    )
    for place, file in enumerate(files):
        held = {name: tensors[name].contiguous().clone() for name in tensors if places[name] == place}
        safetensors.torch.save_file(held, folder / file, {"format": "pt"})
    if count > 1 and index:
        weight_map = {name: files[place] for name, place in places.items()}
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder
