"""Which GEMM kernels exist, and their tiles on each GPU."""

from dataclasses import dataclass
from typing import NamedTuple

from fp8moe.backends.panel_tables import PANEL_ROWS, PANELS
from fp8moe.formats.table import GROUP, MX_GROUP, NVFP4_GROUP
from fp8moe.runtime.device import Gpu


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


FP8, FP8_FINE, MXFP8, MXFP4, NVFP4 = MAINLOOPS = (
    Mainloop("fp8", GROUP, 8, 8, 0),
    Mainloop("fp8_fine", 32, 8, 8, 0),
    Mainloop("mxfp8", GROUP, 8, 8, MX_GROUP),
    Mainloop("mxfp4", GROUP, 4, 8, MX_GROUP),
    Mainloop("nvfp4", GROUP, 4, 4, NVFP4_GROUP),
)


SMALL, MEDIUM, LARGE = 16, 64, 128  # tokens in a tile. Only the small one splits K
_WEIGHT_ROWS = PANELS * PANEL_ROWS
_SCALE_BYTES = 2048  # room for a step's scales
_EPILOGUE_BYTES = 512  # for each token
_MOST_STAGES = 5
_ROOMY_BYTES = 200 * 1024


@dataclass(frozen=True)
class Tile:
    tokens: int
    stages: int
    residents: int  # programs on each SM
    splits: int  # the most programs that share one tile's K
    flatten: bool  # the next tile's loads start during the epilogue, which then needs shared memory of its own


@dataclass(frozen=True)
class Variant:
    mainloop: Mainloop
    tile: Tile
    quantizes: bool
    activation: str | None = None  # its kind


def tiles(mainloop: Mainloop, gpu: Gpu) -> dict[int, Tile]:
    """By their tokens, which ascend."""
    is_roomy = gpu.shared_bytes >= _ROOMY_BYTES
    # The GPUs with less shared memory keep both operands in registers, and fine scales fill those too.
    is_wide = is_roomy and mainloop != FP8_FINE

    def fitted(tokens: int, residents: int = 1, splits: int = 1, flatten: bool = is_wide) -> Tile:
        room = gpu.shared_bytes // residents - (tokens * _EPILOGUE_BYTES if flatten else 0)
        # Beside 8-bit tokens, 4-bit weights are padded to a byte.
        stage = (_WEIGHT_ROWS + tokens) * mainloop.depth * mainloop.token_bits // 8 + _SCALE_BYTES
        in_registers = 0 if gpu.arch // 10 in (9, 10) else 1  # mma.sync's operands have left their buffer
        return Tile(tokens, min(room // stage + in_registers, _MOST_STAGES), residents, splits, flatten)

    # Decoding waits for memory, and a second program keeps it busy while the first changes tiles.
    small = fitted(SMALL, residents=2 if is_roomy else 1, splits=4, flatten=False)
    return {SMALL: small, MEDIUM: fitted(MEDIUM)} | ({LARGE: fitted(LARGE)} if is_wide else {})
