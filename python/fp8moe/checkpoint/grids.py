"""Block scales that are not one grid over a matrix's rows, since its writer quantized runs of rows on their own.

A *reading* gives, for each row of values, the row of scales that multiplies it.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import E4M3, decode_scale
from fp8moe.formats.table import GROUP, ceil_div

if TYPE_CHECKING:
    from fp8moe.checkpoint.reader import Checkpoint, StoredModule

Reading = tuple[int, ...]

_LARGEST_CODE, _MAGNITUDE = 0x7E, 0x7F  # of e4m3: 448
_EXPERTS_SAMPLED = 8


class Regridding(NamedTuple):
    sources: list["StoredModule"]  # whose scales lie end to end
    reading: Reading

    def apply(self, data: Tensor, read: Callable[[str], Tensor]) -> QTensor:
        """No block format has such edges, so each row gets its own copy of its scales."""
        scales = (source.turned(read).scale for source in self.sources)
        grid = torch.cat([decode_scale(scale) for scale in scales if scale is not None], -2)
        return QTensor(data, grid[..., list(self.reading), :], "fp8_group")


class _Candidate(NamedTuple):
    """Another way in which a writer may have quantized a module."""

    sources: list["StoredModule"]
    reading_for: Callable[[int], Reading]  # a block's height, over all the sources' rows
    description: str
    is_expected: bool  # of this writer


def find(module: "StoredModule", checkpoint: "Checkpoint") -> Regridding | None:
    """None for one grid. The number of scales tells where it can, then the codes, and then the writer."""
    candidate = _candidate(module, checkpoint)
    if candidate is None:
        return None
    height, width = next(block for block in checkpoint.quant_config.blocks if block[0] > 1)
    rows, scale_rows = [], []
    for data, scale, _ in (source.turned(checkpoint.files.outline) for source in candidate.sources):
        if scale is None or data.dtype != E4M3 or scale.dim() != data.dim():
            return None
        if scale.shape[-1] != ceil_div(data.shape[-1], width) or scale.shape[:-2] != data.shape[:-2]:
            return None
        rows.append(data.shape[-2])
        scale_rows.append(scale.shape[-2])
    ends = list(itertools.accumulate(rows))

    def fits(reading: Reading) -> bool:
        counts = [max(reading[:end], default=-1) + 1 for end in ends]
        return len(reading) == ends[-1] and counts == list(itertools.accumulate(scale_rows))

    other, usual = candidate.reading_for(height), _by_runs(tuple(rows), height)
    if other == usual or not fits(other):
        return None
    if fits(usual) or not candidate.is_expected:
        shown = _shown_by_codes(candidate.sources, checkpoint, [other, usual], width)
        if shown == usual:
            return None
        if shown is None and fits(usual) and not candidate.is_expected:
            cause = f"neither its shape nor its codes show if it has one grid of scales, or one {candidate.description}"
            raise module.error(cause)
    if width != GROUP:
        raise module.error(f"it has a grid of scales {candidate.description}, which only blocks of {GROUP} may have")
    place = candidate.sources.index(module)
    return Regridding(candidate.sources, other[ends[place] - rows[place] : ends[place]])


def _candidate(module: "StoredModule", checkpoint: "Checkpoint") -> _Candidate | None:
    def rows_of(module: "StoredModule") -> int:
        return module.turned(checkpoint.files.outline).data.shape[-2]

    def in_runs(count: int) -> Callable[[int], Reading]:
        return functools.partial(_by_runs, (rows_of(module) // count,) * count)

    if module.role == "gate_up" and not module.is_interleaved:
        return _Candidate([module], in_runs(2), "for gate and one for up", module.is_from_the_packer)
    config, is_expected = checkpoint.text_config, checkpoint.family.quantized_by_kv_head
    if module.leaf == "qkv_proj" and is_expected:
        return _Candidate([module], in_runs(config.get("num_key_value_heads") or 1), "for each KV head", True)
    k, v = module.sibling("k_proj"), module.sibling("v_proj")
    if k and v and module in (k, v) and (is_expected or config.get("v_head_dim")):
        k_rows, v_rows = config.get("head_dim") or 192, config.get("v_head_dim") or 128
        heads = rows_of(k) // k_rows  # with several, K has more scales than one grid would give it
        reading_for = functools.partial(_by_kv_heads, heads, k_rows, v_rows)
        if is_expected or heads > 1:
            return _Candidate([k, v], reading_for, "for each head's K and V together", is_expected and heads > 1)
    return None


@functools.lru_cache(maxsize=64)
def _by_runs(runs: tuple[int, ...], height: int) -> Reading:
    """Each run of rows has a grid, and those lie end to end."""
    firsts = itertools.accumulate((ceil_div(rows, height) for rows in runs), initial=0)
    return tuple(first + row // height for first, rows in zip(firsts, runs, strict=False) for row in range(rows))


def _by_kv_heads(heads: int, k_rows: int, v_rows: int, height: int) -> Reading:
    """For K's rows and then V's, if one grid covered each head's K and V, and K got the blocks that it reaches."""
    in_k, in_all = ceil_div(k_rows, height), ceil_div(k_rows + v_rows, height)

    def place(head: int, row: int) -> int:
        block = row // height
        return head * in_k + block if block < in_k else heads * in_k + head * (in_all - in_k) + block - in_k

    spans = range(k_rows), range(k_rows, k_rows + v_rows)
    return tuple(place(head, row) for span in spans for head in range(heads) for row in span)


def _shown_by_codes(
    sources: list["StoredModule"], checkpoint: "Checkpoint", readings: list[Reading], width: int
) -> Reading | None:
    """A quantizer scales a block so that its largest code is 448. Blocks cut elsewhere all have one only by chance."""
    stacks = (source.turned(checkpoint.files.view).data.view(torch.uint8) for source in sources)
    for matrices in zip(*(each[:_EXPERTS_SAMPLED] if each.dim() == 3 else [each] for each in stacks), strict=True):
        sizes = torch.cat(matrices) & _MAGNITUDE
        by_row = torch.nn.functional.pad(sizes, (0, -sizes.shape[1] % width)).unflatten(1, (-1, width)).amax(2)
        readings = [reading for reading in readings if _are_blocks_full(by_row, reading)]
    return readings[0] if len(readings) == 1 else None


def _are_blocks_full(largest_by_row: Tensor, reading: Reading) -> bool:
    rows = torch.tensor(reading, device=largest_by_row.device)[:, None].expand_as(largest_by_row)
    largest = torch.zeros_like(largest_by_row).scatter_reduce_(0, rows, largest_by_row, "amax")
    return bool(((largest == _LARGEST_CODE) | (largest == 0)).all())
