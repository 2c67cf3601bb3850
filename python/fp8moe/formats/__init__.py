"""Quantized tensors. QTensor is defined here, since users pickle it, and a pickle holds this module's name."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fp8moe.formats.minifloats import E4M3, CodeType
from fp8moe.formats.table import BLOCKS, DEFAULT_BLOCK, FORMATS, ScaleGrid, swizzled_bytes
from fp8moe.runtime import ops
from fp8moe.runtime.checks import check_choice, check_shape, check_tensor, check_value_dtype, either, shape_error


@dataclass(frozen=True, eq=False, repr=False)
class QTensor:
    """Quantized matrices [..., N, K] with the scales that multiply them. The tensors are held, not copied."""

    data: Tensor
    scale: Tensor
    format: str
    global_scale: Tensor | None = None
    zero_point: Tensor | None = None
    block: tuple[int, int] = field(default=DEFAULT_BLOCK, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("format", self.format, FORMATS)
        spec = FORMATS[self.format]
        if isinstance(self.block, list):  # as config files give it
            object.__setattr__(self, "block", tuple(self.block))
        check_choice(f"block of {self.format}", self.block, BLOCKS if self.format == "fp8_block" else (DEFAULT_BLOCK,))
        check_tensor(f"data of {self.format}", self.data, (spec.codes.dtype,), None)
        if self.data.dim() < 2:
            raise shape_error("data", "[..., N, K]", self.data.shape)
        is_bytes = isinstance(self.scale, Tensor) and self.is_swizzled and self.scale.dtype == torch.uint8
        check_tensor(
            f"scale of {self.format}", self.scale, (torch.uint8,) if is_bytes else spec.scale_dtypes, self.device
        )
        if spec.group_sizes:
            self._check_groups()
        else:
            self._check_scale_shape()
        if spec.has_global_scale:
            name = f"global_scale of {self.format}"
            if self.global_scale is None:
                raise ValueError(f"{name}: expected a float32 tensor of shape {list(self.shape[:-2])}, got None")
            check_tensor(name, self.global_scale, (torch.float32,), self.device)
            check_shape(name, self.global_scale, self.shape[:-2])
        elif self.global_scale is not None:
            got, hint = type(self.global_scale).__name__, "; pass zero_point by name" if spec.takes_zero_point else ""
            raise ValueError(f"global_scale of {self.format}: expected None, got {got}{hint}")
        if self.zero_point is not None:
            name = f"zero_point of {self.format}"
            if not spec.takes_zero_point:
                raise ValueError(f"{name}: expected None, got {type(self.zero_point).__name__}")
            check_tensor(name, self.zero_point, (torch.uint8,), self.device)
            check_shape(name, self.zero_point, self.scale.shape)

    def _check_groups(self) -> None:
        """Groups are whole: with a short last one, the shapes could not tell groups of 128 from groups of 96."""
        shape = self.shape
        if self.scale.shape[:-1] != shape[:-1]:
            expected = f"[{', '.join(map(str, shape[:-1]))}, K / group size] for {self.format} values {list(shape)}"
            raise shape_error("scale", expected, self.scale.shape)
        groups, columns = self.scale.shape[-1], shape[-1]
        if groups != 1 and self.group_size is None:
            sizes = either(FORMATS[self.format].group_sizes)
            got = f"a group size of {columns / groups:g}" if groups else "no groups"
            raise ValueError(
                f"scale of {self.format}: expected a group size of {sizes} that divides K, or one scale a row, "
                f"got {got}: shape {list(self.scale.shape)} for values {list(shape)}"
            )

    def _check_scale_shape(self) -> None:
        shape = self.shape
        allowed = [(*shape[:-2], *self.grid.stored_shape)]
        if self.format == "fp8_tensor" and len(shape) == 3 and shape[1] % 2 == 0:
            allowed.append((shape[0], 2))
        if FORMATS[self.format].can_swizzle:
            allowed.append((*shape[:-2], swizzled_bytes(*self.grid.shape)))
        if not any(self.scale.dim() == len(expected) and self.scale.shape == expected for expected in allowed):
            expected = either(list(choice) for choice in allowed)
            raise shape_error("scale", f"{expected} for {self.format} values {list(shape)}", self.scale.shape)

    @property
    def shape(self) -> torch.Size:
        """In values, not bytes."""
        return torch.Size((*self.data.shape[:-1], self.data.shape[-1] * FORMATS[self.format].values_per_byte))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def code_type(self) -> CodeType:
        return FORMATS[self.format].codes

    @property
    def group_size(self) -> int | None:
        """Which of its group sizes int4 has. None for a row of another length under one scale, and other formats."""
        for size in FORMATS[self.format].group_sizes:
            if size * self.scale.shape[-1] == self.shape[-1]:
                return size
        return None

    @property
    def grid(self) -> ScaleGrid:
        return ScaleGrid(self.format, self.shape[-2], self.shape[-1], self.block, self.group_size)

    @property
    def has_scale_per_half(self) -> bool:
        """Whether this is fp8_tensor with [E, 2] scales: one for the gate rows and one for the up rows."""
        return self.format == "fp8_tensor" and self.scale.dim() == self.data.dim() - 1

    @property
    def is_swizzled(self) -> bool:
        """Whether the scales are [..., bytes] in the 128x4 layout. Plain ones have one more dimension."""
        return FORMATS[self.format].can_swizzle and self.scale.dim() == self.data.dim() - 1

    def to(self, device: torch.device | str | int) -> "QTensor":
        target = torch.device(device)
        return self.map(lambda part: part.to(target))

    def map(self, function: Callable[[Tensor], Tensor]) -> "QTensor":
        """The same format, with `function` applied to each of `tensors()`."""
        global_scale = None if self.global_scale is None else function(self.global_scale)
        zero_point = None if self.zero_point is None else function(self.zero_point)
        data, scale = function(self.data), function(self.scale)
        return QTensor(data, scale, self.format, global_scale, zero_point, block=self.block)

    def unswizzled(self) -> "QTensor":
        """The same values with plain scales. The data is shared."""
        if not self.is_swizzled:
            return self
        scale = ops.unswizzle_scales(self.scale, *self.grid.shape).view(FORMATS[self.format].scale_dtypes[0])
        return QTensor(self.data, scale, self.format, self.global_scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float32 and rounded once to `dtype`."""
        check_value_dtype(dtype)
        stored = (self.data, self.scale, self.global_scale, self.format, self.block[0])
        values: Tensor = ops.dequantize(*stored, dtype, self.zero_point)
        return values

    def dequantize_matrix(self, index: tuple[int, ...]) -> Tensor:
        """The [N, K] matrix at `index` of the leading dimensions, in float32."""
        return self.stack_of_one(index).dequantize()[0]

    def stack_of_one(self, index: tuple[int, ...]) -> "QTensor":
        """A view of the matrix at `index` of the leading dimensions, as [1, N, K]."""
        return self.map(lambda part: part[index][None])

    def tensors(self) -> list[Tensor]:
        """The data, the scale, and the global scale or the zero points if there are any."""
        return [part for part in (self.data, self.scale, self.global_scale, self.zero_point) if part is not None]

    def __repr__(self) -> str:
        block = f", block={self.block}" if self.format == "fp8_block" else ""
        swizzled = ", swizzled" if self.is_swizzled else ""
        name = self.format if block else format_and_block(self)
        return f"QTensor({name}, shape={list(self.shape)}{block}{swizzled}, device={self.device})"


def format_and_block(weight: QTensor) -> str:
    """Such as "mxfp4", "fp8_block 128x128", "int4 g32" or "int4 per-row asymmetric", which has zero points."""
    if FORMATS[weight.format].group_sizes:
        groups = "per-row" if weight.group_size is None else f"g{weight.group_size}"
        return f"{weight.format} {groups}{'' if weight.zero_point is None else ' asymmetric'}"
    return f"{weight.format} {weight.block[0]}x{weight.block[1]}" if weight.format == "fp8_block" else weight.format


def from_storage(
    data: Tensor, scale: Tensor, format: str, global_scale: Tensor | None, block: int, zero_point: Tensor | None
) -> QTensor:
    """A QTensor whose e4m3 parts may arrive as plain bytes, which more of torch can handle."""
    check_choice("format", format, FORMATS)
    spec = FORMATS[format]
    if data.dtype == torch.uint8:
        data = data.view(spec.codes.dtype)
    if scale.dtype == torch.uint8 and E4M3 in spec.scale_dtypes:
        scale = scale.view(E4M3)
    return QTensor(data, scale, format, global_scale, zero_point, block=(block, block))
