"""How each writer packs INT4 codes and zero points. Every function here takes tensors turned to [..., N, K]."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8moe.formats.integers import INT4_LAST_CODE, INT4_MIDPOINT
from fp8moe.formats.nibbles import pack_nibbles

WORD_BITS, NIBBLES_PER_WORD = 32, 8
_IN_ORDER = tuple(range(NIBBLES_PER_WORD))
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of a word's rows
_ONE_IN_EACH_NIBBLE = 0x11111111
_BOTH_SIGNS = 0x88


@dataclass(frozen=True)
class Layout:
    # The suffixes of a module's tensors.
    data: str
    scale: str
    zero_point: str | None
    group_index: str | None  # each column's group, which act-order shuffles

    dtype: torch.dtype  # of the data
    word: tuple[int, int]  # the rows and columns in one element of the data
    codes: Callable[[Tensor], Tensor]  # from the data to a QTensor's
    zero_points: Callable[[Tensor], Tensor]  # from words of 8 rows to uint8; a ValueError says that they are lost
    is_turned: bool = False  # every tensor is stored with K before N
    omits_zero_points: bool = False  # of symmetric weights
    symmetric_zero_points: tuple[int, ...] = (INT4_MIDPOINT,)  # as they may read, where the config says symmetric
    has_idle_biases: bool = False  # zeros, for layers that have none

    @property
    def suffixes(self) -> set[str]:
        return {suffix for suffix in (self.data, self.scale, self.zero_point, self.group_index) if suffix}


def _bytes_of(words: Tensor) -> Tensor:
    """A little-endian word of 8 consecutive columns is already 4 of our bytes."""
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def _rows_of(words: Tensor, places: tuple[int, ...] = _IN_ORDER) -> Tensor:
    """[..., N/8, C] words as [..., N, C] nibbles."""
    words = words.contiguous()
    return torch.stack([(words >> 4 * place).to(torch.uint8) & INT4_LAST_CODE for place in places], -2).flatten(-3, -2)


def _awq_codes(words: Tensor) -> Tensor:
    return pack_nibbles(_rows_of(words, _AWQ_PLACES))


def _from_twos_complement(data: Tensor) -> Tensor:
    return data.view(torch.uint8) ^ _BOTH_SIGNS


def _one_more_in_each_nibble(words: Tensor) -> Tensor:
    """Each nibble holds z - 1, and no quantizer gives a z of 16, so 15 stands for 0.

    AutoGPTQ ORs that -1 into the word unmasked, which sets all later nibbles too. A writer that masks it shows itself
    by a 15 with something else after it.
    """
    stored = _rows_of(words)
    is_full = (stored == INT4_LAST_CODE).unflatten(-2, (-1, NIBBLES_PER_WORD))
    earlier, later = is_full[..., :-1, :], is_full[..., 1:, :]
    if earlier.any() and not (earlier & ~later).any():
        raise ValueError(
            "its writer stored a zero point of 0 as -1, which overwrote those after it, as AutoGPTQ does with "
            "sym=False; quantize the model again, symmetrically or as gptq_v2"
        )
    return (stored + 1) & INT4_LAST_CODE


def _one_more_with_carries(words: Tensor) -> Tensor:
    """The writer subtracted from whole words, so that a zero point of 0 borrowed from the next one."""
    return _rows_of(words.long() + _ONE_IN_EACH_NIBBLE)


PACK_QUANTIZED = Layout(
    *("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
    dtype=torch.int32,
    word=(1, NIBBLES_PER_WORD),
    codes=_bytes_of,
    zero_points=_rows_of,
    omits_zero_points=True,
)
AWQ_GEMM = Layout(
    *("qweight", "scales", "qzeros", None),
    dtype=torch.int32,
    word=(NIBBLES_PER_WORD, 1),
    codes=_awq_codes,
    zero_points=functools.partial(_rows_of, places=_AWQ_PLACES),
    is_turned=True,
)
GPTQ_V2 = Layout(
    *("qweight", "scales", "qzeros", "g_idx"),
    dtype=torch.int32,
    word=(1, NIBBLES_PER_WORD),
    codes=_bytes_of,
    zero_points=_rows_of,
    is_turned=True,
    symmetric_zero_points=(7, 8, 9),  # engines never read them, so a config may name the wrong version unnoticed
    has_idle_biases=True,
)
GPTQ = replace(GPTQ_V2, zero_points=_one_more_in_each_nibble)
GPTQ_WITH_BORROWS = replace(GPTQ_V2, zero_points=_one_more_with_carries)
W4AFP8 = Layout(
    *("weight", "weight_scale_inv", None, None),
    dtype=torch.int8,
    word=(1, 2),
    codes=_from_twos_complement,
    zero_points=_rows_of,
    omits_zero_points=True,
)
