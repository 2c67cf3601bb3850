"""Reading one module's packed integers as a QTensor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fp8moe.checkpoint.files import Files
from fp8moe.checkpoint.int4.headers import SHAPE, Int4Headers, Read
from fp8moe.checkpoint.int4.layouts import PACK_QUANTIZED
from fp8moe.checkpoint.int4.settings import IntegerSettings
from fp8moe.formats import QTensor, slicing
from fp8moe.formats.integers import INT4_MIDPOINT
from fp8moe.formats.table import ceil_div


def find(files: Files, parts: Mapping[str, str], settings: IntegerSettings) -> "Int4Matrices | None":
    """`parts` names a module's tensors by suffix. None if they are in no layout of integers that we know."""
    for layout in filter(None, (settings.layout, PACK_QUANTIZED)):
        if layout.data in parts and files.outline(parts[layout.data]).dtype == layout.dtype:
            return Int4Matrices(files, parts, layout, settings)
    return None


def without_idle_zero_points(weights: Sequence[QTensor]) -> list[QTensor]:
    """If all of them are 8, which the smaller and faster symmetric kernels assume."""
    if all(weight.zero_point is None or (weight.zero_point == INT4_MIDPOINT).all() for weight in weights):
        return [weight if weight.zero_point is None else replace(weight, zero_point=None) for weight in weights]
    return list(weights)


class Int4Matrices(Int4Headers):
    """Reading checks what headers cannot show: the recorded shape, the columns' order and the zero points."""

    def read(
        self,
        expert: int | None = None,
        rows: range | None = None,
        columns: range | None = None,
        device: torch.device | None = None,
    ) -> QTensor:
        """With any zero points that are stored. Only these rows and columns of the codes are read and unpacked.

        That happens on `device`. The result may be a view of the file.
        """
        *_, height, width = self.outline.shape
        rows, columns = rows or range(height), columns or range(width)

        def read(name: str) -> Tensor:
            stored = self._files.view(name)
            return stored if expert is None or stored.dim() < 3 else stored[expert]

        self._check_recorded_shape()
        self._check_order()
        scale = self._regrouped(self._scale(read))
        zero_point = self._regrouped(self._zero_points(read, self._zero_point)) if self._zero_point else None
        # Slicing decides the scales of a cut. It gets no real codes, so that only the cut is unpacked.
        no_codes = scale.new_zeros((), dtype=torch.uint8).expand(*scale.shape[:-1], width // 2)
        whole = QTensor(no_codes, scale, "int4", zero_point=zero_point)
        part = slicing.take_columns(slicing.take_rows(whole, rows), columns)
        codes = self._codes(self._data(read), rows, columns, device or part.device)
        zero_point = None if part.zero_point is None else part.zero_point.to(codes.device)
        return QTensor(codes, part.scale.to(codes.device), "int4", zero_point=zero_point)

    def _codes(self, words: Tensor, rows: range, columns: range, device: torch.device) -> Tensor:
        high, wide = self.layout.word
        top, left = rows.start // high, columns.start // wide
        words = words[..., top : ceil_div(rows.stop, high), left : ceil_div(columns.stop, wide)]
        codes = self.layout.codes(words.to(device))
        first_row, first_byte = rows.start - top * high, (columns.start - left * wide) // 2
        return codes[..., first_row :: rows.step, first_byte:][..., : len(rows), : len(columns) // 2]

    def _zero_points(self, read: Read, name: str) -> Tensor:
        stored = self._turned(read(name))
        try:
            if stored.dtype == torch.int8:  # compressed-tensors did not always pack them
                found = (stored + INT4_MIDPOINT).view(torch.uint8)
            else:
                found = self.layout.zero_points(stored)[..., : self.outline.shape[-2], :]
        except ValueError as error:
            raise self._files.error(name, str(error)) from None
        least, most = map(int, found.aminmax())
        if self._is_symmetric and least == most:
            if least not in self.layout.symmetric_zero_points:
                cause = f"the config says symmetric, which means zero points of 8, and all of these are {least}"
                raise self._files.error(name, cause)
            return torch.full_like(found, INT4_MIDPOINT)
        return found

    def _check_recorded_shape(self) -> None:
        if SHAPE in self._parts and (recorded := self._recorded_shape()) != list(self.outline.shape[-2:]):
            raise self._files.error(
                self._parts[SHAPE],
                f"it says {recorded}, and the words hold {list(self.outline.shape[-2:])} values of 4 bits; other bit "
                "widths, and rows that end inside a word, are not supported",
            )
