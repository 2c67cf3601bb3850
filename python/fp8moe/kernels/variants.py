"""Which GEMM kernels exist, and their tiles on each GPU."""

from dataclasses import dataclass
from typing import NamedTuple

from fp8moe.device import Gpu
from fp8moe.formats import GROUP


class Mainloop(NamedTuple):
    """One step along K reads `depth` values of each row."""

    name: str
    depth: int
    weight_bits: int
    token_bits: int
    scale_width: int  # values that share a one-byte scale, or 0 for float scales

    @property
    def step_bytes(self) -> int:
        return self.depth * self.weight_bits // 8


INVARIANT_TOKENS = 64

# The binary knows these by their positions.
FP8, FP8_FINE, MXFP8, MXFP4, NVFP4 = MAINLOOPS = (
    Mainloop("fp8", GROUP, 8, 8, 0),
    Mainloop("fp8_fine", 32, 8, 8, 0),
    Mainloop("mxfp8", GROUP, 8, 8, 32),
    Mainloop("mxfp4", GROUP, 4, 8, 32),
    Mainloop("nvfp4", GROUP, 4, 4, 16),
)


@dataclass(frozen=True)
class Tile:
    tokens: int
    warps: int
    stages: int
    residents: int  # programs on each SM
    splits: int
    lead: bool
    flatten: bool = False


@dataclass(frozen=True)
class Variant:
    mainloop: Mainloop
    tile: Tile
    quantizes: bool


def tiles(mainloop: Mainloop, gpu: Gpu) -> dict[int, Tile]:
    """By their tokens, which ascend."""
    found = {}
    for tokens in (16, 64, 128):
        stage = 256 * mainloop.step_bytes + tokens * mainloop.depth + 1024
        stages = min((gpu.shared_bytes - tokens * 128) // stage, 4)
        if gpu.arch == 90 and mainloop.scale_width:
            stages = 3
        if tokens < 128 or (mainloop != FP8_FINE and stages > 2):
            found[tokens] = Tile(tokens, 8, stages, 1, 4 if tokens == 16 else 1, tokens == 128)
    return found
