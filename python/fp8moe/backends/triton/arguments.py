"""The GEMM kernel's arguments, each with its Triton type. The binary sends their values, with 0 for an absent table.

A field holds its type when compiling, an integer when launching, and a value inside the kernel.
"""

from typing import Annotated, Any, NamedTuple, get_type_hints

Int = Annotated[Any, "i32"]
Long = Annotated[Any, "i64"]
Ints = Annotated[Any, "*i32"]
Floats = Annotated[Any, "*fp32"]
# The variant decides these.
TokenCodes = Annotated[Any, "*{token}"]
Scales = Annotated[Any, "*{scale}"]
Values = Annotated[Any, "*{result}"]

NO_ACTIVATION = -1
RASTER_GROUP = ("expert", "first_row", "rows", "first_tile")  # as the plan writes it


class Plan(NamedTuple):
    raster_groups: Ints  # a RASTER_GROUP for each token tile
    tile_count: Ints
    arrivals: Ints  # zeroed; one for each tile that is split along K
    partials: Floats  # a tile of accumulators for each program
    most_splits: Int


class Tokens(NamedTuple):
    codes: TokenCodes
    scales: Scales
    factors: Floats  # optional: a further scale for each token
    token_of_row: Ints  # optional
    weight_of_row: Floats  # optional: the router's weight
    stride: Int  # in vectors of 16 bytes
    scale_row_stride: Long  # these two are for float scales; the others are contiguous
    scale_group_stride: Long


class Weights(NamedTuple):
    """The tables of `backends.panel_tables`."""

    block_scale: Floats
    scale_row: Ints
    row_scale: Floats  # optional
    bias: Floats  # optional
    scale_rows: Int
    rows: Int
    column_tiles: Int
    groups: Int  # of 128 along K


class Results(NamedTuple):
    data: Values
    scales: Scales  # if the kernel quantizes
    stride: Int  # these two count vectors of 16 bytes
    width: Int
    is_fp16: Int


class Activation(NamedTuple):
    kind: Int  # its position in `activation.KINDS`, or NO_ACTIVATION. It selects the kernel
    limit: Int  # this and the rest are the bits of floats
    alpha: Int
    beta: Int
    gate_softcap: Int
    up_softcap: Int


GROUPS = (Plan, Tokens, Weights, Results, Activation)


def field_types(group: type) -> dict[str, str]:
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(group, include_extras=True).items()}
