"""What any serving engine's plugin needs, with no engine imported: its options, and a layer's loaded weights."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8moe.checkpoint.detection import detect
from fp8moe.checkpoint.int4.layouts import PACK_QUANTIZED
from fp8moe.formats import QTensor
from fp8moe.formats.quantization import quantize
from fp8moe.formats.slicing import take_rows
from fp8moe.prepare import selection
from fp8moe.spec.problem import Options, weight_problem


def _quantize(weight: Tensor) -> QTensor:
    if not weight.any():  # which is how vLLM leaves one that it did not load
        raise ValueError("a matrix is missing or all zeros; to keep the layer in 16 bits, name it in `ignore`")
    return quantize(weight, "mxfp8")


def read_weights(
    layer: torch.nn.Module, prefix: str, rows: Sequence[int] | None = None, block: Sequence[int] | None = None
) -> Iterator[QTensor]:
    """The matrices that vLLM joined in the parameters named with `prefix`, each with its own scales.

    `rows` are their heights, if there are several. 16-bit ones are quantized as they are asked for.
    """

    def find(*suffixes: str) -> Any:
        found = (getattr(layer, prefix + suffix, None) for suffix in suffixes)
        return next((parameter.data for parameter in found if parameter is not None), None)

    data, scale = find("weight", "weight_packed"), find("weight_scale", "weight_scale_inv")
    rows = rows or [data.shape[-2]]
    if scale is None:
        return map(_quantize, data.split(rows, -2))
    if data.dtype == PACK_QUANTIZED.dtype:
        words = find("weight_zero_point")
        zero_point = None if words is None else PACK_QUANTIZED.zero_points(words)
        joined = QTensor(PACK_QUANTIZED.codes(data), scale, "int4", zero_point=zero_point)
        return (take_rows(joined, range(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(rows)]))
    divisor = find("weight_global_scale")
    global_scale = find("weight_scale_2") if divisor is None else divisor.reciprocal()

    def split(scales: Tensor | None) -> Sequence[Any]:
        if scales is None or len(rows) == 1:
            return [scales] * len(rows)
        if scales.dim() < data.dim():
            return scales.unbind(-1)
        return scales.split(rows, -2) if scales.shape[-2] == sum(rows) else scales.chunk(len(rows), -2)

    pieces = zip(data.split(rows, -2), split(scale), split(global_scale), strict=True)
    return (detect(*parts, [(block[0], block[1])] if block else []) for parts in pieces)


def with_one_layout(weight: QTensor, *, backend: str = "auto", **options: Any) -> dict[str, Any]:
    """The options, changed so that no value decides the layout. Ranks that trade experts need the same one."""
    problem = weight_problem(weight, Options(**options))
    values_choose = selection.choose(problem, backend).values_choose_layout(problem)
    return {"backend": backend, **options} | ({"weight_only": True} if values_choose else {})
