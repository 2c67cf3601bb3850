"""The tensors in which each kind of checkpoint stores a matrix."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8moe.checkpoint.int4.headers import SHAPE
from fp8moe.checkpoint.int4.layouts import NIBBLES_PER_WORD, PACK_QUANTIZED, Layout
from fp8moe.formats.minifloats import E4M3, E8M0, E8M0_BIAS, E8M0_NAN
from fp8moe.formats.table import BLOCKS, MX_GROUP, NVFP4_GROUP, WHOLE_ROW, ceil_div
from fp8moe.integrations.serving.parameters import Storage
from fp8moe.runtime.checks import FLOAT_DTYPES, either

ADA, BLACKWELL, NO_GPU = 89, 100, math.inf
DUMMY_EXPONENT = -9  # of scales under --load-format dummy, which SGLang would draw from a range with negative values


@dataclass(frozen=True)
class Stored:
    """One tensor of an [N, K] matrix. An element covers `rows` x `columns` values, and None is the whole axis."""

    suffix: str
    dtype: torch.dtype | None  # None is the model's
    rows: int | None = 1
    columns: int | None = 1
    is_turned: bool = False  # K comes before N
    other_suffix: str | None = None  # to which Kimi K3's loader renames it

    @property
    def is_scale(self) -> bool:
        return "scale" in self.suffix

    @property
    def is_scalar(self) -> bool:
        return self.rows is None

    def shape(self, rows: int, columns: int) -> tuple[int, ...]:
        if self.rows is None:
            return ()
        shape = ceil_div(rows, self.rows), ceil_div(columns, self.columns) if self.columns else 1
        return shape[::-1] if self.is_turned else shape

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        """Scales start as NaN, so that preparing refuses one that nothing loaded."""
        dtype = self.dtype or dtype
        blank = 0 if not self.is_scale else E8M0_NAN if dtype == torch.uint8 else math.nan
        return torch.full(tuple(shape), blank, dtype=dtype, device=device)

    def fill_scale(self, scale: Tensor, exponent: int) -> None:
        scale.fill_(E8M0_BIAS + exponent if scale.dtype == torch.uint8 else 2.0**exponent)

    def for_copying(self, tensor: Tensor) -> Tensor:
        """A checkpoint's tensor, in a dtype that a copy will not misread."""
        if self.dtype == torch.uint8 and tensor.dtype in (torch.int8, E8M0, torch.float4_e2m1fn_x2):
            return tensor.view(torch.uint8)
        is_float = self.dtype is None or self.dtype in FLOAT_DTYPES
        if tensor.dtype not in ((*FLOAT_DTYPES, E8M0) if is_float else (self.dtype,)):
            raise ValueError(f"expected {'floats' if is_float else self.dtype}, got {tensor.dtype}")
        return tensor


@dataclass(frozen=True)
class Scheme:
    """It has no tensor that the checkpoint lacks, since some models check that they have loaded every parameter."""

    format: str
    tensors: tuple[Stored, ...]  # the values come first
    storage: Storage = dataclasses.field(default_factory=Storage)
    unused: tuple[str, ...] = ()  # suffixes that are loaded and dropped
    dense_from: float = 0  # the capability from which SGLang has a kernel for such dense layers
    is_cut_by_model: bool = False  # for tensor parallelism, as gpt-oss cuts its stacks of experts

    def with_unused(self, *suffixes: str) -> "Scheme":
        return dataclasses.replace(self, unused=suffixes)

    @property
    def is_16_bit(self) -> bool:
        return self.tensors[0].dtype is None

    @property
    def unit(self) -> int:
        """The fewest channels that fill whole elements of every tensor."""
        return max(self.storage.unit, *(size or 1 for each in self.tensors for size in (each.rows, each.columns)))


BIAS = Stored("weight_bias", torch.float32, columns=None)
_FP8, _FP4 = Stored("weight", E4M3), Stored("weight", torch.uint8, columns=2)
_SCALE = Stored("weight_scale", torch.float32, None, None)
_EXPONENTS = Stored("weight_scale", torch.uint8, columns=MX_GROUP)
_EXPONENTS_AS_INV = dataclasses.replace(_EXPONENTS, suffix="weight_scale_inv")
_NVFP4_SCALES = Stored("weight_scale", E4M3, columns=NVFP4_GROUP)
_PACKED_FP4 = dataclasses.replace(_FP4, suffix="weight_packed")

FP8_TENSOR = Scheme("fp8_tensor", (_FP8, _SCALE))
FP8_CHANNEL = Scheme("fp8_channel", (_FP8, dataclasses.replace(_SCALE, rows=1)))
MXFP8 = Scheme("mxfp8", (_FP8, _EXPONENTS), dense_from=NO_GPU)
MXFP8_AS_BLOCKS = Scheme("mxfp8", (_FP8, _EXPONENTS_AS_INV), dense_from=BLACKWELL)
MXFP8_ON_ARRIVAL = Scheme("mxfp8", (Stored("weight", None),), Storage(MX_GROUP), dense_from=BLACKWELL)
MODELOPT_NVFP4 = Scheme(
    "nvfp4", (_FP4, _NVFP4_SCALES, dataclasses.replace(_SCALE, suffix="weight_scale_2")), dense_from=BLACKWELL
).with_unused("input_scale")
PACKED_NVFP4 = Scheme(
    "nvfp4",
    (_PACKED_FP4, _NVFP4_SCALES, dataclasses.replace(_SCALE, suffix="weight_global_scale")),
    dense_from=BLACKWELL,
)
PACKED_MXFP4 = Scheme("mxfp4", (dataclasses.replace(_PACKED_FP4, other_suffix="weight"), _EXPONENTS), dense_from=NO_GPU)
DEEPSEEK_MXFP4 = Scheme("mxfp4", (_FP4, _EXPONENTS_AS_INV))
GPT_OSS_MXFP4 = Scheme("mxfp4", (_FP4, _EXPONENTS), is_cut_by_model=True)


def fp8_blocks(layer: str, block: Sequence[int], suffix: str = "weight_scale_inv", dense_from: float = 0) -> Scheme:
    if tuple(block) not in BLOCKS:
        known = either(f"{rows}x{columns}" for rows, columns in BLOCKS)
        raise ValueError(f"fp8moe serves block FP8 with blocks of {known}, and {layer} has {block[0]}x{block[1]}")
    scale = Stored(suffix, torch.float32, block[0], block[1])
    return Scheme("fp8_block", (_FP8, scale), Storage.of_fp8(block), dense_from=dense_from)


def integers(layer: str, layout: Layout, bits: int, group_size: int, is_symmetric: bool) -> Scheme:
    storage = Storage.of_integers(layer, layout, bits, group_size)
    group, is_turned = None if group_size == WHOLE_ROW else group_size, layout.is_turned
    scale_dtype = torch.float16 if is_turned else None  # AWQ and GPTQ keep theirs whatever the model runs in
    tensors = [Stored(layout.data, layout.dtype, *layout.word, is_turned)]
    tensors.append(Stored(layout.scale, scale_dtype, 1, group, is_turned))
    if layout.zero_point and not is_symmetric:
        tensors.append(Stored(layout.zero_point, layout.dtype, NIBBLES_PER_WORD, group, is_turned))
    unused = {SHAPE} if layout is PACK_QUANTIZED else layout.suffixes - {each.suffix for each in tensors}
    return Scheme("int4", tuple(tensors), storage, tuple(sorted(unused)))
