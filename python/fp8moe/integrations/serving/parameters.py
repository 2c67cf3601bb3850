"""The weights in the parameters that an engine's own loader has filled."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8moe.checkpoint.detection import detect
from fp8moe.checkpoint.int4.layouts import Layout
from fp8moe.formats import QTensor
from fp8moe.formats.quantization import quantize
from fp8moe.formats.slicing import take_columns, take_rows
from fp8moe.formats.table import INT4_GROUPS, WHOLE_ROW, ceil_div
from fp8moe.runtime.checks import either


@dataclass(frozen=True)
class Storage:
    """What the parameters' names and shapes do not show."""

    unit: int = 1  # a shard is a whole number of these channels, or lies inside one such run
    block: tuple[int, int] | None = None  # of block FP8
    integers: Layout | None = None

    @classmethod
    def of_fp8(cls, block: Sequence[int] | None) -> "Storage":
        return cls(max(block), (block[0], block[1])) if block else cls()

    @classmethod
    def of_integers(cls, layer: str, layout: Layout, bits: int, group_size: int) -> "Storage":
        if bits != 4 or group_size not in (*INT4_GROUPS, WHOLE_ROW):
            raise ValueError(
                f"fp8moe serves integer experts only as INT4 in groups of {either(INT4_GROUPS)}, and {layer} is "
                f"INT{bits} with {'a scale a channel' if group_size == WHOLE_ROW else f'groups of {group_size}'}"
            )
        return cls(max(group_size, 1), integers=layout)


class RowOrder(NamedTuple):
    """How w13 holds its projections."""

    parts: int
    is_interleaved: bool = False  # gate, up, gate, up, as in gpt-oss

    def spans(self, rows: int, width: int) -> list[range]:
        """Each projection's first `width` rows, among all `rows`."""
        if self.is_interleaved:
            return [range(part, self.parts * width, self.parts) for part in range(self.parts)]
        return [range(start, start + width) for start in range(0, rows, rows // self.parts)]


def read_experts(
    layer: torch.nn.Module, storage: Storage, order: RowOrder, allocated: int, width: int
) -> tuple[list[QTensor], QTensor]:
    """w13 and w2. The parameters have room for `allocated` channels of I, and those past `width` are padding."""
    if order.is_interleaved:
        [joined] = read_weights(layer, "w13_", storage)
        w13 = [take_rows(joined, rows) for rows in order.spans(joined.shape[-2], width)]
    else:
        parts = read_weights(layer, "w13_", storage, [allocated] * order.parts)
        w13 = [take_rows(part, range(width)) for part in parts]
    [w2] = read_weights(layer, "w2_", storage)
    return w13, w2 if width == allocated else take_columns(w2, range(width))


def read_w13_bias(bias: Tensor, order: RowOrder, width: int) -> Tensor:
    """The bias that goes with the w13 of `read_experts`."""
    return torch.cat([bias[:, rows.start : rows.stop : rows.step] for rows in order.spans(bias.shape[1], width)], 1)


def read_weights(
    layer: torch.nn.Module, prefix: str, storage: Storage, rows: Sequence[int] | None = None
) -> Iterator[QTensor]:
    """The matrices that the engine joined in the parameters named with `prefix`, each with its own scales.

    `rows` are their heights, if there are several. 16-bit ones are quantized as they are asked for.
    """

    def find(*suffixes: str | None) -> Any:
        found = (getattr(layer, prefix + suffix, None) for suffix in suffixes if suffix)
        return next((parameter.data for parameter in found if parameter is not None), None)

    if layout := storage.integers:
        joined = _integers(layout, find(layout.data), find(layout.scale), find(layout.zero_point))
        ends = [0, *itertools.accumulate(rows or [joined.shape[-2]])]
        return (take_rows(joined, range(*pair)) for pair in itertools.pairwise(ends))
    data, scale = find("weight", "weight_packed"), find("weight_scale", "weight_scale_inv")
    rows = rows or [data.shape[-2]]
    if scale is None:
        return map(_quantize, data.split(rows, -2))
    divisor = find("weight_global_scale")
    global_scale = find("weight_scale_2") if divisor is None else divisor.reciprocal()

    def split(scales: Any) -> Any:
        if scales is None or len(rows) == 1:
            return [scales] * len(rows)
        axis = data.dim() - 2  # from the front, since ModelOpt's scales have fewer or more axes after it
        if scales.shape[axis] == sum(rows):
            return scales.split(rows, axis)
        if scales.dim() < data.dim():
            return scales.unbind(-1)
        if storage.block is None:
            return scales.chunk(len(rows), axis)
        blocks = [ceil_div(height, storage.block[0]) for height in rows]
        if sum(blocks) != scales.shape[axis]:
            raise ValueError(f"its matrices of {list(rows)} rows share {scales.shape[axis]} rows of block scales")
        return scales.split(blocks, axis)

    pieces = zip(data.split(rows, -2), split(scale), split(global_scale), strict=True)
    return (detect(*parts, [storage.block] if storage.block else []) for parts in pieces)


def _integers(layout: Layout, data: Tensor, scale: Tensor, zero_words: Tensor | None) -> QTensor:
    def upright(tensor: Tensor) -> Tensor:
        return tensor.mT if layout.is_turned else tensor

    zero_point = None if zero_words is None else layout.zero_points(upright(zero_words))
    return QTensor(layout.codes(upright(data)), upright(scale), "int4", zero_point=zero_point)


def _quantize(weight: Tensor) -> QTensor:
    if not weight.any():  # which is how vLLM leaves one that it did not load
        raise ValueError("a matrix is missing or all zeros; to keep the layer in 16 bits, name it in `ignore`")
    return quantize(weight, "mxfp8")
