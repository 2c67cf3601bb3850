"""INT4 checkpoints as their writers pack them. Nothing here calls the package."""

import functools

import torch

from checkpoints import Writer

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
BY_GPTQMODEL = {"meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}}


def quantized(matrix, group_size, symmetric, dtype):
    """(codes, scales, zero points, values). A group size of -1 is the row, and the last group may be short."""
    columns = matrix.shape[1]
    size = columns if group_size < 0 else group_size
    groups = matrix.split(size, 1)
    least = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    most = torch.stack([group.amax(1) for group in groups], 1).clamp(min=0)
    scale = (torch.maximum(most, -least) / 7 if symmetric else (most - least) / 15).to(dtype)
    zero = torch.full(scale.shape, 8) if symmetric else (-least / scale).round().long().clamp(0, 15)
    each_scale, each_zero = (part.repeat_interleave(size, 1)[:, :columns] for part in (scale.double(), zero))
    codes = ((matrix / each_scale).round().long() + each_zero).clamp(0, 15)
    return codes, scale, zero, (codes - each_zero) * each_scale


def _shifted(nibbles, order=range(8)):
    """[..., words, 8], from the last axis."""
    padded = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[-1] % 8))
    return padded.unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)


def words(nibbles, order=range(8)):
    """A negative nibble borrows from the next."""
    return _shifted(nibbles, order).sum(-1).int()


# The ways in which GPTQ's writers store zero points. The last three differ only where one is 0.
ZERO_POINTS = {
    "v2": words,
    "masked": lambda zero: words((zero - 1) % 16),
    "borrowed": lambda zero: words(zero - 1),
    "overwritten": lambda zero: functools.reduce(torch.bitwise_or, _shifted(zero - 1).unbind(-1)).int(),
}


def pack_quantized(group_size=32, symmetric=True, **spec):
    def write(matrix):
        codes, scale, zero, values = quantized(matrix, group_size, symmetric, torch.bfloat16)
        parts = {"weight_packed": words(codes), "weight_scale": scale, "weight_shape": torch.tensor(matrix.shape)}
        return parts | ({} if symmetric else {"weight_zero_point": words(zero.T).T}), values

    groups = {"strategy": "channel"} if group_size < 0 else {"strategy": "group", "group_size": group_size}
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, **groups, **spec}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": ["lm_head", "re:.*gate$"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
    }
    return Writer("int4", settings, write)


def awq(group_size=128, **settings):
    def write(matrix):
        codes, scale, zero, values = quantized(matrix, group_size, False, torch.float16)
        return {"qweight": words(codes.T, AWQ_ORDER), "scales": scale.T, "qzeros": words(zero.T, AWQ_ORDER)}, values

    usual = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return Writer("int4", usual | {"modules_to_not_convert": None} | settings, write)


def gptq(group_size=128, symmetric=True, zero_points="masked", idle_biases=False, **settings):
    def write(matrix):
        rows, columns = matrix.shape
        codes, scale, zero, values = quantized(matrix, group_size, symmetric, torch.float16)
        parts = {"qweight": words(codes).T, "scales": scale.T, "qzeros": ZERO_POINTS[zero_points](zero.T)}
        parts["g_idx"] = torch.arange(columns, dtype=torch.int32) // (columns if group_size < 0 else group_size)
        return parts | ({"bias": torch.zeros(rows, dtype=torch.float16)} if idle_biases else {}), values

    usual = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": symmetric, "desc_act": False}
    return Writer("int4", usual | settings, write)


def _w4afp8(matrix):
    codes, scale, _, values = quantized(matrix, 128, True, torch.float32)
    signed = (codes - 8).to(torch.int8)
    return {"weight": signed[:, 1::2] * 16 + signed[:, 0::2] % 16, "weight_scale_inv": scale}, values


INT4_WRITERS = {
    "ct": pack_quantized(),
    "ct_asymmetric": pack_quantized(128, False, actorder="weight"),
    "ct_channel": pack_quantized(-1),
    "ct_channel_asymmetric": pack_quantized(-1, False),
    "awq": awq(),
    "awq_64": awq(64, version="GEMM"),
    "gptq": gptq(idle_biases=True),
    "gptq_channel": gptq(-1, False, desc_act=True),
    "gptqmodel": gptq(32, False, "borrowed", checkpoint_format="gptq", **BY_GPTQMODEL),
    "gptq_v2": gptq(64, False, "v2", checkpoint_format="gptq_v2"),
    "w4afp8": Writer("int4", {"quant_method": "w4afp8"}, _w4afp8),
}
