"""A tensor-parallel rank's channels of I, and how a checkpoint's tensors are cut to them."""

from dataclasses import dataclass

from torch import Tensor

from fp8moe.api.sharding import share_of_blocks
from fp8moe.formats.table import ceil_div, round_up

_NARROWEST = 8  # AWQ packs this many channels in a word


@dataclass(frozen=True)
class Shard:
    """The rank's parameters have room for `allocated` channels, and hold `channels` of all `size` at their start."""

    channels: range
    size: int
    allocated: int

    @classmethod
    def along_blocks(cls, size: int, unit: int, rank: int, world_size: int) -> "Shard":
        """As `load_experts` cuts. An even cut would split blocks, and finer scales slow the kernels."""
        channels = share_of_blocks(size, unit, _NARROWEST, rank, world_size)
        return cls(channels, size, round_up(len(channels), unit))

    @classmethod
    def of_equal_room(cls, size: int, unit: int, rank: int, world_size: int) -> "Shard":
        """gpt-oss gives each rank as many whole blocks as the first needs, so the last ranks get fewer, or none."""
        each = round_up(ceil_div(size, world_size), unit)
        return cls(range(size)[rank * each : (rank + 1) * each], size, each)

    @property
    def width(self) -> int:
        """The channels to pack. A rank that got none runs on its padding, which is zeros."""
        return len(self.channels) or self.allocated

    def span(self, room: int) -> range:
        """The rank's elements of a whole tensor, along an axis on which its parameter has `room` for a projection."""
        step = self.allocated // room
        return range(self.channels.start // step, ceil_div(self.channels.stop, step))

    def copy(self, target: Tensor, whole: Tensor, axis: int) -> None:
        """From one projection's tensor to its place in a parameter, which can be padded on any axis."""
        span, expected = self.span(target.shape[axis]), ceil_div(self.size * target.shape[axis], self.allocated)
        if whole.dim() != target.dim() or whole.shape[axis] != expected:
            raise ValueError(
                f"expected a whole projection, with {expected} along axis {axis} for I = {self.size}, got shape "
                f"{list(whole.shape)}"
            )
        piece = whole.narrow(axis, span.start, len(span))
        target[tuple(map(slice, piece.shape))].copy_(piece)
