"""A rank's share of a layer: a slice of I under tensor parallelism, and a run of experts under expert parallelism."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fp8moe.formats import QTensor
from fp8moe.formats.slicing import take_columns, take_rows
from fp8moe.formats.table import FORMATS
from fp8moe.runtime.checks import check_size
from fp8moe.spec.activation import Activation
from fp8moe.spec.problem import Options, Problem, Weights, experts_problem


def shard_experts(w13: Weights, w2: QTensor, rank: int, world_size: int) -> tuple[Weights, QTensor]:
    """One rank's slice of I, with no value changed. The outputs of all ranks sum to the whole layer's.

    Cuts follow the scale blocks, so ranks can differ in size. `w13` comes back as the pair (gate, up) if it was one, or
    if one grid of scales cannot cover the slices of both. The results may share memory with the arguments.
    """
    problem = checked_layer(w13, w2, None, None)
    share = _share(problem, rank, world_size)
    first, (down,) = problem.matrices[0], problem.matrices[1].pieces
    offsets = [part * first.part_rows for part in range(first.parts)] if len(first.pieces) == 1 else [0]
    parts = tuple(take_rows(piece, shifted(share, offset)) for piece in first.pieces for offset in offsets)
    if isinstance(w13, QTensor) and _can_join(parts):
        return _join(parts, w13.has_scale_per_half), take_columns(down, share)
    return parts, take_columns(down, share)


def shard_biases(
    w13: Weights,
    w2: QTensor,
    rank: int,
    world_size: int,
    *,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """The biases that go with `shard_experts` of the same whole weights. Only rank 0 gets `w2_bias`."""
    problem = checked_layer(w13, w2, w13_bias, w2_bias)
    share = _share(problem, rank, world_size)
    if w13_bias is not None:
        w13_bias = w13_bias.unflatten(1, (problem.matrices[0].parts, -1))[..., share.start : share.stop].flatten(1)
    return w13_bias, w2_bias if rank == 0 else None


def check_rank(name: str, rank: int, world_size: int) -> None:
    check_size(f"size of {name}", world_size, least=1)
    check_size(f"rank of {name}", rank)
    if rank >= world_size:
        raise ValueError(f"rank of {name}: expected less than its size, {world_size}, got {rank}")


def even_share(count: int, rank: int, world_size: int) -> range:
    """The first ranks take what is left over, as in vLLM."""
    each, extra = divmod(count, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def expert_map(count: int, share: range, device: torch.device) -> Tensor:
    """From each of `count` global ids to its place in `share`, or to -1."""
    local = torch.arange(count, dtype=torch.int32, device=device) - share.start
    return local.masked_fill((local < 0) | (local >= len(share)), -1)


def intermediate_share(w13: Iterable[QTensor], w2: QTensor, rank: int, world_size: int) -> range:
    spec = FORMATS[w2.format]
    heights = (piece.block[0] for piece in w13 if piece.format == "fp8_block")
    unit = max([w2.grid.width if spec.columns or w2.group_size else spec.values_per_byte, *heights])
    return share_of_blocks(w2.shape[-1], unit, spec.values_per_byte, rank, world_size)


def share_of_blocks(size: int, unit: int, narrowest: int, rank: int, world_size: int) -> range:
    """Whole scale blocks, as evenly as they go. With more ranks than blocks, a rank gets part of one."""
    blocks = [range(start, min(start + unit, size)) for start in range(0, size, unit)]
    while len(blocks) < world_size:
        widest = max(blocks, key=len)
        if len(widest) <= narrowest:
            raise ValueError(f"tensor-parallel size: expected at most {len(blocks)} for I = {size}, got {world_size}")
        # A power of two keeps each part on the grid of any smaller block in the layer, or inside one such block.
        cut, place = 1 << ((len(widest) - 1).bit_length() - 1), blocks.index(widest)
        blocks[place : place + 1] = widest[:cut], widest[cut:]
    mine = even_share(len(blocks), rank, world_size)
    return range(blocks[mine[0]].start, blocks[mine[-1]].stop)


def shifted(share: range, offset: int) -> range:
    return range(share.start + offset, share.stop + offset)


def checked_layer(w13: Weights, w2: QTensor, w13_bias: Tensor | None, w2_bias: Tensor | None) -> Problem:
    """Checks the weights as `prepare_experts` would. Only the shapes say whether there is a gate."""
    has_no_gate = isinstance(w13, QTensor) and isinstance(w2, QTensor) and w13.shape[-2] == w2.shape[-1]
    return experts_problem(w13, w2, w13_bias, w2_bias, Options(Activation("relu2" if has_no_gate else "silu")))


def _share(problem: Problem, rank: int, world_size: int) -> range:
    check_rank("the group", rank, world_size)
    return intermediate_share(problem.matrices[0].pieces, problem.matrices[1].pieces[0], rank, world_size)


def _can_join(parts: tuple[QTensor, ...]) -> bool:
    gate, up = parts[0], parts[-1]
    if gate is up or gate.format != "fp8_block":
        return True
    return (gate.format, gate.block) == (up.format, up.block) and gate.shape[1] % gate.block[0] == 0


def _join(parts: tuple[QTensor, ...], has_scale_per_half: bool) -> QTensor:
    gate, scales = parts[0], [part.scale for part in parts]
    if gate.format == "fp8_tensor":
        scale = torch.stack(scales, 1) if has_scale_per_half else gate.scale
    else:
        scale = torch.cat(scales, 1)
    data = torch.cat([part.data for part in parts], 1)
    zero_points = [part.zero_point for part in parts if part.zero_point is not None]
    zero_point = torch.cat(zero_points, 1) if zero_points else None
    return QTensor(data, scale, gate.format, gate.global_scale, zero_point, block=gate.block)
