"""The GEMM kernel's arguments. csrc/bindings/triton.cpp sends their values in this order, with 0 for an absent table.

Each field holds a Triton type when compiling, an integer when launching, and a value inside the kernel.
"""

from typing import Any, NamedTuple


class Plan(NamedTuple):
    raster_groups: Any  # for each token tile: its group's expert, first row, rows and first tile
    tile_count: Any
    arrivals: Any  # zeroed; one for each tile that is split along K
    partials: Any  # a tile of accumulators for each program
    most_splits: Any


class Tokens(NamedTuple):
    codes: Any
    scales: Any
    factors: Any  # optional: a further scale for each token
    token_of_row: Any  # optional
    weight_of_row: Any  # optional: the router's weight
    stride: Any  # in vectors of 16 bytes
    scale_row_stride: Any  # these two are for float scales; the others are contiguous
    scale_group_stride: Any


class Weights(NamedTuple):
    """The tables of `backends.panel_tables`."""

    block_scale: Any
    scale_row: Any
    row_scale: Any  # optional
    bias: Any  # optional
    scale_rows: Any
    rows: Any
    is_gated: Any
    column_tiles: Any
    groups: Any  # of 128 along K


class Results(NamedTuple):
    data: Any
    scales: Any  # if the kernel quantizes
    stride: Any  # these two count vectors of 16 bytes
    width: Any
    is_fp16: Any


class Activation(NamedTuple):
    kind: Any  # its position in `activation.KINDS`, or -1 for none
    limit: Any  # this and the rest are the bits of floats
    alpha: Any
    beta: Any
    gate_softcap: Any
    up_softcap: Any


GROUPS = (Plan, Tokens, Weights, Results, Activation)
