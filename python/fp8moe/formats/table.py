"""The table of formats, and how each cuts a matrix into blocks that share a scale."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8moe.formats.integers import INT4_CODES
from fp8moe.formats.minifloats import CODE_TYPES, E2M1_CODES, E4M3, E4M3_CODES, E8M0, CodeType
from fp8moe.runtime.checks import FLOAT_DTYPES, either

DEFAULT_BLOCK = (128, 128)
BLOCKS = (DEFAULT_BLOCK, (64, 64), (32, 32))
GROUP, MX_GROUP, NVFP4_GROUP = 128, 32, 16  # values along K that share a scale; FP8 tokens have GROUP
INT4_GROUPS = (32, 64, 128)
WHOLE_ROW = -1  # as a group size, which is how GPTQ and AWQ spell it
ROUNDINGS = (None, "up", "floor")
SWIZZLE_ROWS, SWIZZLE_COLUMNS = 128, 4


@dataclass(frozen=True)
class Format:
    """How values and scales are stored. One scale covers `rows` x `columns` values; None is the whole axis."""

    codes: CodeType
    scale_dtypes: tuple[torch.dtype, ...]  # quantize produces the first
    rows: int | None
    columns: int | None
    has_global_scale: bool = False
    group_sizes: tuple[int, ...] = ()  # each tensor has one of these in place of `columns`, or one scale a row
    takes_zero_point: bool = False
    has_signed_scales: bool = False

    @property
    def can_swizzle(self) -> bool:
        return self.scale_dtypes[0] != torch.float32

    @property
    def values_per_byte(self) -> int:
        return 8 // self.codes.bits

    @property
    def has_exponent_scales(self) -> bool:
        """Whether `quantize` makes e8m0 scales."""
        return self.scale_dtypes[0] == torch.uint8

    @property
    def has_matrix_scale(self) -> bool:
        return self.rows is None or self.has_global_scale

    def choose_group_size(self, asked: int | None, columns: int) -> int | None:
        """From the `group_size` of `quantize` to that of `ScaleGrid`."""
        sizes = self.group_sizes
        if asked is None:
            return sizes[0] if sizes and columns % sizes[0] == 0 else None
        if asked in (WHOLE_ROW, columns):
            return None
        if asked not in sizes or columns % asked:
            raise ValueError(
                f"group_size: expected {either(sizes)} that divides K = {columns}, or {WHOLE_ROW} for one scale a "
                f"row, got {asked}"
            )
        return asked


FORMATS = {
    "fp8_tensor": Format(E4M3_CODES, FLOAT_DTYPES, None, None),
    "fp8_channel": Format(E4M3_CODES, FLOAT_DTYPES, 1, None),
    "fp8_group": Format(E4M3_CODES, FLOAT_DTYPES, 1, GROUP),
    "fp8_block": Format(E4M3_CODES, (*FLOAT_DTYPES, E8M0), *DEFAULT_BLOCK),
    "mxfp8": Format(E4M3_CODES, (torch.uint8, E8M0), 1, MX_GROUP),
    "nvfp4": Format(E2M1_CODES, (E4M3,), 1, NVFP4_GROUP, has_global_scale=True),
    "mxfp4": Format(E2M1_CODES, (torch.uint8, E8M0), 1, MX_GROUP),
    "int4": Format(
        INT4_CODES, FLOAT_DTYPES, 1, None, group_sizes=INT4_GROUPS, takes_zero_point=True, has_signed_scales=True
    ),
}
# Those that the binary quantizes and dequantizes.
KERNEL_FORMATS = {name: spec for name, spec in FORMATS.items() if spec.codes in CODE_TYPES}


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def swizzled_bytes(rows: int, columns: int) -> int:
    return round_up(rows, SWIZZLE_ROWS) * round_up(columns, SWIZZLE_COLUMNS)


def matrix_indices(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The index of every matrix in a [..., N, K] tensor."""
    return itertools.product(*(range(size) for size in shape[:-2]))


class ScaleGrid:
    """How a format cuts an N x K matrix into blocks that share a scale. The last block of an axis may be short.

    `group_size` is for a format that has a choice of them, where None is the whole row.
    """

    def __init__(
        self,
        format: str,
        rows: int,
        columns: int,
        block: tuple[int, int] = DEFAULT_BLOCK,
        group_size: int | None = None,
    ) -> None:
        spec = FORMATS[format]
        height, width = block if format == "fp8_block" else (spec.rows, group_size or spec.columns)
        self.rows, self.columns = rows, columns
        self.height, self.width = height or max(rows, 1), width or max(columns, 1)
        self.shape = (ceil_div(rows, height) if height else 1, ceil_div(columns, width) if width else 1)
        self.stored_shape: tuple[int, ...] = self.shape if height else ()

    def split(self, matrix: Tensor) -> Tensor:
        """[N, K] as [grid rows, height, grid columns, width], padded with zeros."""
        extra_rows = self.shape[0] * self.height - self.rows
        extra_columns = self.shape[1] * self.width - self.columns
        if extra_rows or extra_columns:
            matrix = torch.nn.functional.pad(matrix, (0, extra_columns, 0, extra_rows))
        return matrix.reshape(self.shape[0], self.height, self.shape[1], self.width)

    def join(self, blocks: Tensor) -> Tensor:
        """The inverse of `split`."""
        return blocks.flatten(2).flatten(0, 1)[: self.rows, : self.columns]

    def spread(self, scale: Tensor) -> Tensor:
        """One matrix's scales, shaped to broadcast over the result of `split`."""
        return scale.reshape(self.shape[0], 1, self.shape[1], 1)
