"""Cuts a stack of matrices into batches, so that measuring its values takes little scratch."""

from collections.abc import Iterator

from torch import Tensor


def batches(data: Tensor, elements: int) -> Iterator[tuple[slice, slice]]:
    """Several whole experts, or some rows of one, with about this many elements."""
    experts, rows, columns = data.shape
    row_step = max(1, elements // columns)
    expert_step = max(1, row_step // rows)
    for expert in range(0, experts, expert_step):
        for row in range(0, rows, row_step):
            yield slice(expert, expert + expert_step), slice(row, row + row_step)
