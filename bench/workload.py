"""What is timed: model shapes, random weights and routing, and the float32 answer."""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor

import fp8moe
from fp8moe import QTensor


class Shape(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int


class Checkpoint(NamedTuple):
    """Gate and up each have their own scales, as models store them."""

    gate: QTensor
    up: QTensor
    down: QTensor

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for weight in self for tensor in stored_tensors(weight).values())


class Batch(NamedTuple):
    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor


FORMATS = ("fp8_block", "fp8_channel", "fp8_tensor", "mxfp8", "nvfp4", "mxfp4")
MODEL_SHAPES = (
    Shape("dsv2-lite", 64, 6, 2048, 1408),
    Shape("dsv2-tp8", 160, 6, 5120, 192),
    Shape("dsv3-tp8", 256, 8, 7168, 256),
    Shape("dsv3-ep8", 32, 2, 7168, 2048),
    Shape("qwen3-30b", 128, 8, 2048, 768),
    Shape("mixtral", 8, 2, 4096, 14336),
)
# One GPU's share of other models, for checking that tuning carries over.
OTHER_SHAPES = (
    Shape("qwen3-235b-tp4", 128, 8, 4096, 384),
    Shape("qwen3-next", 512, 10, 2048, 512),
    Shape("dsv4-flash-tp4", 256, 6, 4096, 512),
    Shape("kimi-k2-tp8", 384, 8, 7168, 256),
    Shape("glm-air-ep4", 32, 2, 4096, 1408),
    Shape("gpt-oss-20b", 32, 4, 2880, 2880),
    Shape("llama4-scout-tp2", 16, 1, 5120, 4096),
)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer; got {text!r}")
    return int(text)


def parse_shape(text: str) -> Shape:
    """A model's name, or `E,k,H,I`."""
    models = {shape.name: shape for shape in (*MODEL_SHAPES, *OTHER_SHAPES)}
    if text in models:
        return models[text]
    sizes = [int(size) if size.isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != 4 or min(sizes) < 1 or sizes[1] > sizes[0]:
        raise argparse.ArgumentTypeError(f"expected {', '.join(models)} or positive E,k,H,I with k <= E; got {text!r}")
    return Shape("custom", *sizes)


def stored_tensors(weight: QTensor) -> dict[str, Tensor]:
    fields = {"data": weight.data, "scale": weight.scale, "global_scale": weight.global_scale}
    return {name: tensor for name, tensor in fields.items() if tensor is not None}


def from_stored_tensors(tensors: dict[str, Tensor], format: str) -> QTensor:
    return QTensor(tensors["data"], tensors["scale"], format, tensors.get("global_scale"))


def expert_values(weight: QTensor, expert: int) -> Tensor:
    tensors = {name: tensor[expert] for name, tensor in stored_tensors(weight).items()}
    return from_stored_tensors(tensors, weight.format).dequantize(torch.float32)


def random_weight(experts: int, rows: int, cols: int, format: str, device: torch.device) -> QTensor:
    """Quantized an expert at a time, so that the whole weight never exists in float32."""
    parts = [
        stored_tensors(fp8moe.quantize(torch.randn(1, rows, cols, device=device) * cols**-0.5, format))
        for _ in range(experts)
    ]
    return from_stored_tensors({name: torch.cat([part[name] for part in parts]) for name in parts[0]}, format)


def random_checkpoint(shape: Shape, format: str, device: torch.device) -> Checkpoint:
    return Checkpoint(
        gate=random_weight(shape.experts, shape.intermediate, shape.hidden, format, device),
        up=random_weight(shape.experts, shape.intermediate, shape.hidden, format, device),
        down=random_weight(shape.experts, shape.hidden, shape.intermediate, format, device),
    )


def random_batch(shape: Shape, tokens: int, popularity: Tensor) -> Batch:
    """`popularity` [E] is added to standard normal router logits."""
    device = popularity.device
    logits, ids = (torch.randn(tokens, shape.experts, device=device) + popularity).topk(shape.top_k)
    x = torch.randn(tokens, shape.hidden, device=device, dtype=torch.bfloat16)
    return Batch(x, logits.softmax(-1), ids.to(torch.int32))


def float32_layer(checkpoint: Checkpoint, batch: Batch) -> Tensor:
    """The SwiGLU layer on the dequantized weights, with no activation rounded."""
    x = batch.x.float()
    y = torch.zeros_like(x)
    for expert in sorted(set(batch.topk_ids.flatten().tolist())):
        gate, up, down = (expert_values(weight, expert) for weight in checkpoint)
        # Every row goes through every expert, most with weight 0: for a few rows that is cheaper than a host sync.
        share = (batch.topk_weights * (batch.topk_ids == expert)).sum(-1, keepdim=True)
        y += share * ((torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T)
    return y
