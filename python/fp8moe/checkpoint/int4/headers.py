"""The shape, bit width and groups of one module's packed integers, checked against each other and the config."""

import functools
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fp8moe.checkpoint.files import CheckpointError, Files
from fp8moe.checkpoint.int4.layouts import NIBBLES_PER_WORD, WORD_BITS, Layout
from fp8moe.checkpoint.int4.settings import IntegerSettings
from fp8moe.formats import QTensor
from fp8moe.formats.table import INT4_GROUPS, WHOLE_ROW, ceil_div
from fp8moe.runtime.checks import FLOAT_DTYPES, either

Read = Callable[[str], Tensor]
SHAPE = "weight_shape"
_ACT_ORDER = "grouped act-order (desc_act, or actorder: group)"


class Int4Headers:
    """Of a matrix, or of one for each expert. Small tensors are read only where the config leaves a doubt."""

    def __init__(self, files: Files, parts: Mapping[str, str], layout: Layout, settings: IntegerSettings) -> None:
        self.layout = layout
        self._files, self._parts, self._stated = files, parts, settings.schemes
        self._schemes = [scheme for scheme in settings.schemes if scheme.bits == 4]
        self._is_symmetric = bool(self._schemes) and all(scheme.is_symmetric for scheme in self._schemes)
        self._zero_point = parts.get(layout.zero_point) if layout.zero_point else None
        self._group_index = parts.get(layout.group_index) if layout.group_index else None

    @functools.cached_property
    def outline(self) -> QTensor:
        """On the meta device, with zero points unless the config says symmetric. Raises what the headers show."""
        self._check_parts()
        self._check_bits()
        self._check_shapes()
        self._check_stated_order()
        scale = self._regrouped(self._scale(self._files.outline))
        zero_point = None if self._is_symmetric or not self._zero_point else scale.to(torch.uint8)
        data = torch.empty((*scale.shape[:-1], self._columns // 2), dtype=torch.uint8, device="meta")
        return QTensor(data, scale, "int4", zero_point=zero_point)

    def _turned(self, stored: Tensor) -> Tensor:
        return stored.mT if self.layout.is_turned and stored.dim() > 1 else stored

    def _data(self, read: Read) -> Tensor:
        return self._turned(read(self._parts[self.layout.data]))

    def _scale(self, read: Read) -> Tensor:
        return self._turned(read(self._parts[self.layout.scale]))

    def _regrouped(self, by_group: Tensor) -> Tensor:
        """`int4` has no short last group, so such a matrix gets smaller groups that repeat their scales."""
        size = math.gcd(self._group_size, self._columns)
        if size == self._group_size:
            return by_group
        return by_group.repeat_interleave(self._group_size // size, -1)[..., : self._columns // size]

    @functools.cached_property
    def _columns(self) -> int:
        return self._data(self._files.outline).shape[-1] * self.layout.word[1]

    @functools.cached_property
    def _group_size(self) -> int:
        """The config's where it fits, since two groups of 192 columns could be 128 + 64 or 96 + 96."""
        columns, count = self._columns, self._scale(self._files.outline).shape[-1]
        if count == 1:
            return columns
        stated = sorted({scheme.group_size for scheme in self._schemes} - {WHOLE_ROW})
        sizes = [size for size in stated if ceil_div(columns, size) == count]
        sizes = sizes or [size for size in stated if size not in INT4_GROUPS]
        if not sizes and columns % count:
            raise self._error(f"its {columns} columns have {count} scales a row, which fits no group size")
        for size in sizes or [columns // count]:
            if size not in INT4_GROUPS:
                raise self._error(
                    f"INT4 with a group size of {size} is not supported, only {either([*INT4_GROUPS, 'the whole row'])}"
                )
        if columns % min(INT4_GROUPS):
            raise self._error(f"groups need a multiple of {min(INT4_GROUPS)} columns, and it has {columns}")
        return size

    def _check_parts(self) -> None:
        layout, outline = self.layout, self._files.outline
        is_asymmetric = bool(self._schemes) and not any(scheme.is_symmetric for scheme in self._schemes)
        needs_zero_point = is_asymmetric or not layout.omits_zero_points
        for suffix in (layout.scale, layout.zero_point if needs_zero_point else None):
            if suffix and suffix not in self._parts:
                raise self._error(f"it is packed INT4, and its {suffix} is missing")
        data, scale = outline(self._parts[layout.data]), outline(self._parts[layout.scale])
        if data.dim() not in (2, 3) or not data.numel():
            raise self._error(f"expected a packed matrix, or one for each expert, got shape {list(data.shape)}")
        if scale.dtype not in FLOAT_DTYPES or scale.dim() != data.dim() or not scale.numel():
            raise self._scale_error()

    def _check_bits(self) -> None:
        stated = {scheme.bits for scheme in self._stated}
        widths = stated if stated and 4 not in stated else {self._shown_bits(stated)}
        if widths != {4}:
            found = either(f"{bits}-bit integers (INT{bits})" for bits in sorted(widths))
            raise self._error(f"it holds {found}, which are not supported; 4 bits are")

    def _shown_bits(self, stated: set[int]) -> int:
        """A config may give each module its own width, and twice the bits look like twice the columns."""
        outline = self._files.outline
        words, (*_, rows, groups) = self._data(outline).shape[-1], self._scale(outline).shape
        if self._zero_point and rows % WORD_BITS == 0:
            packed = self._turned(outline(self._zero_point))
            if packed.dtype == torch.int32 and packed.dim() > 1 and packed.shape[-1] == groups:
                return round(WORD_BITS * packed.shape[-2] / rows)
        if stated == {4}:
            return 4
        fitting = {
            scheme.bits
            for scheme in self._stated
            if groups == (1 if scheme.group_size < 1 else ceil_div(words * WORD_BITS // scheme.bits, scheme.group_size))
        }
        if len(fitting) == 1:
            return fitting.pop()
        if self._group_index or SHAPE in self._parts:
            columns = outline(self._group_index).numel() if self._group_index else self._recorded_shape()[-1]
            return round(WORD_BITS * words / max(columns, 1))
        raise self._error(f"neither the config nor a {SHAPE} says how many bits its integers have")

    def _check_shapes(self) -> None:
        outline = self._files.outline
        data, scale = self._data(outline), self._scale(outline)
        *experts, rows, groups = scale.shape
        if (*experts, ceil_div(rows, self.layout.word[0])) != data.shape[:-1]:
            raise self._scale_error()
        if self._zero_point:
            stored = self._turned(outline(self._zero_point))
            packed = (*experts, ceil_div(rows, NIBBLES_PER_WORD), groups)
            allowed = [(torch.int32, packed), *([] if self.layout.is_turned else [(torch.int8, scale.shape)])]
            if (stored.dtype, stored.shape) not in allowed:
                expected = list(self._turned(torch.empty(packed, device="meta")).shape)
                got = f"{stored.dtype} {list(outline(self._zero_point).shape)}"
                raise self._files.error(self._zero_point, f"expected INT4 packed in torch.int32 {expected}, got {got}")
        if self._group_index and (shape := outline(self._group_index).shape)[-1:] != (self._columns,):
            cause = f"expected a group for each of {self._columns} columns of INT4, got shape {list(shape)}"
            raise self._files.error(self._group_index, cause)

    def _check_stated_order(self) -> None:
        """A config may say act-order of columns that are in order. No shard is downloaded to find that out."""
        stated = [scheme.has_act_order for scheme in self._schemes]
        if not any(stated) or self._group_size == self._columns:
            return
        if self._group_index and self._files.is_at_hand(self._group_index):
            self._check_order()
        elif self._group_index or all(stated):
            raise self._error(f"the config says {_ACT_ORDER}, which is not supported")

    def _check_order(self) -> None:
        if self._group_index and self._group_size != self._columns:
            groups = self._files.view(self._group_index)
            is_unset = bool((groups == -1).all())  # as compressed-tensors leaves it
            if not is_unset and (groups != torch.arange(self._columns, device="cpu") // self._group_size).any():
                cause = f"it shuffles columns among groups, and {_ACT_ORDER} is not supported"
                raise self._files.error(self._group_index, cause)

    def _recorded_shape(self) -> list[int]:
        recorded = self._files.view(self._parts[SHAPE])
        if recorded.numel() < 2:
            raise self._files.error(self._parts[SHAPE], f"expected the weight's shape, got {recorded.tolist()}")
        return [int(size) for size in recorded.flatten()[-2:]]

    def _scale_error(self) -> CheckpointError:
        name = self._parts[self.layout.scale]
        data, scale = self._files.outline(self._parts[self.layout.data]), self._files.outline(name)
        return self._error(
            f"with {name}, its scales are {scale.dtype} {list(scale.shape)}, and INT4 packed as {list(data.shape)} "
            "needs floats, one for each row or group"
        )

    def _error(self, cause: str) -> CheckpointError:
        return self._files.error(self._parts[self.layout.data], cause)
