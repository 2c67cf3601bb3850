"""Cutting and stacking QTensors, with no value changed."""

import dataclasses
from collections.abc import Iterable

import torch

from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import decode_scale
from fp8moe.formats.table import BLOCKS, FORMATS, GROUP, ceil_div
from fp8moe.runtime.checks import shape_error


def take_rows(weight: QTensor, rows: range) -> QTensor:
    """A view of the data. Where `rows` leave the grid of a block format, the scales move to a finer one."""
    index = slice(rows.start, rows.stop, rows.step)
    data, scale = weight.data[..., index, :], weight.scale
    if weight.has_scale_per_half:
        half = _only_block(rows, weight.shape[-2] // 2)
        if half is None:
            raise ValueError(f"cannot take {rows} of {weight}: its halves have a scale each")
        scale = scale[..., half]
    elif weight.format == "fp8_block":
        return _take_block_rows(weight, data, rows)
    elif weight.format != "fp8_tensor":
        scale = scale[..., index, :]
    zero_point = None if weight.zero_point is None else weight.zero_point[..., index, :]
    return QTensor(data, scale, weight.format, weight.global_scale, zero_point)


def take_columns(weight: QTensor, columns: range) -> QTensor:
    """A view of the data. `columns` must start on the edge of a scale block, or lie inside one.

    Where they leave the groups of int4, the scales move to smaller groups.
    """
    spec, width = FORMATS[weight.format], weight.grid.width
    data = weight.data[..., columns.start // spec.values_per_byte : columns.stop // spec.values_per_byte]
    if spec.group_sizes:
        return _take_groups(weight, data, columns)
    scale = weight.scale
    if spec.columns is not None:
        scale = scale[..., columns.start // width : ceil_div(columns.stop, width)]
    return QTensor(data, scale, weight.format, weight.global_scale, block=weight.block)


def stack(matrices: Iterable[QTensor], count: int, device: torch.device) -> QTensor:
    """Copies `count` [N, K] matrices of one format into [count, N, K], holding one at a time."""
    stacked, done = None, 0
    for matrix in matrices:  # enumerate would hold each matrix while the next is made
        if done == count:
            raise ValueError(f"matrices: expected {count}, got more")
        if stacked is None:
            stacked = matrix.map(lambda part: part.new_empty((count, *part.shape), device=device))
        elif matrix.shape != stacked.shape[1:]:
            raise shape_error(f"matrices[{done}]", str(list(stacked.shape[1:])), matrix.shape)
        elif _kind(matrix) != _kind(stacked):  # copying would cast or broadcast the scales
            raise ValueError(f"matrices[{done}]: expected {_kind(stacked)} like the first, got {_kind(matrix)}")
        for i, target in enumerate(stacked.tensors()):
            target[done] = matrix.tensors()[i]
        done += 1
        del matrix
    if stacked is None or done < count:
        raise ValueError(f"matrices: expected {count}, got {done}")
    return stacked


def _kind(weight: QTensor) -> str:
    scales = f"{weight.scale.dtype} scales{'' if weight.zero_point is None else ' and zero points'}"
    return f"{weight.format} with {scales} for {weight.grid.height}x{weight.grid.width} values"


def _only_block(rows: range, height: int) -> int | None:
    """The block that holds all of `rows`, if one does."""
    return rows[0] // height if rows[0] // height == rows[-1] // height else None


def _take_groups(weight: QTensor, data: torch.Tensor, columns: range) -> QTensor:
    spec, width, start, stop = FORMATS[weight.format], weight.grid.width, columns.start, columns.stop
    if start % spec.values_per_byte or stop % spec.values_per_byte:
        raise ValueError(f"cannot take columns {start} to {stop} of {weight}: a cut would fall inside a byte")
    sizes = [size for size in spec.group_sizes if size <= width and start % size == 0 and stop % size == 0]
    groups: slice | list[int]
    if width in sizes or (columns and _only_block(columns, width) is not None):
        groups = slice(start // width, ceil_div(stop, width))
    elif sizes:
        groups = [column // width for column in columns[:: max(sizes)]]
    else:
        raise ValueError(
            f"cannot take columns {start} to {stop} of {weight}: they must lie inside one group, or start and end on "
            f"multiples of {min(spec.group_sizes)}"
        )
    zero_point = None if weight.zero_point is None else weight.zero_point[..., groups]
    return dataclasses.replace(weight, data=data, scale=weight.scale[..., groups], zero_point=zero_point)


def _take_block_rows(weight: QTensor, data: torch.Tensor, rows: range) -> QTensor:
    height, width = weight.block
    for size in (size for size, _ in BLOCKS if size <= height):
        blocks = [_only_block(rows[first : first + size], height) for first in range(0, len(rows), size)]
        if None in blocks:
            continue
        if size == height:
            scale = weight.scale[..., rows[0] // height : rows[-1] // height + 1, :]
        else:
            scale = decode_scale(weight.scale)[..., blocks, :].repeat_interleave(width // size, -1)
        return QTensor(data, scale[..., : ceil_div(data.shape[-1], size)], weight.format, block=(size, size))
    if width != GROUP:
        raise ValueError(
            f"cannot take {rows} of {weight}: no format holds blocks under {GROUP} wide that end off the 32-row grid; "
            "give gate and up a grid each"
        )
    return QTensor(data, decode_scale(weight.scale)[..., [row // height for row in rows], :], "fp8_group")
