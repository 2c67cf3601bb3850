"""Calls that reach each path through sm80's kernels. tests/native/test_sm80_paths.py checks that they do."""

from typing import NamedTuple


class Case(NamedTuple):
    """Calls of one layer, each given as the rows of every expert."""

    hidden: int
    intermediate: int
    calls: list[list[int]]


# Mean rows of an expert that lie well inside each tile's range. 4-bit weights get the wide tile only with 99 KB, and
# fp8_group never does.
MEANS = {"narrow": 0, "medium": 40, "wide": 100}
LONG_K = 2136  # 33 chunks and a part, which no split divides evenly

# Each side of every multiple of 8. An expert whose last tile would be half empty has its last two evened.
EDGES = [1, *(rows + extra for rows in range(8, 137, 8) for extra in (0, 1))]
# Each pair holds about 145 rows, so empty experts beside it set the mean.
PAIRS = list(zip(EDGES[:18], EDGES[:-19:-1], strict=True))
BLOCK_COUNTS = {
    "narrow": Case(136, 40, [[0, few, *[0] * 29, many] for few, many in PAIRS]),
    "medium": Case(136, 40, [[many, 0, few] for few, many in PAIRS]),
    "wide": Case(136, 40, [[*EDGES[:20], 1300, 192, 193, *EDGES[20:]]]),
}
# Each side of the row counts at which warps split K 8, 4 and 2 ways, with the rows on one expert and on several.
FEW_ROWS = [
    *([0, 0, rows, 0] for rows in (1, 4, 5, 8, 9, 16, 17)),
    *([rows - 3, 1, 0, 2] for rows in (4, 8, 16)),
    *([rows, 1, rows - 1, rows] for rows in (4, 8, 16, 17)),
]
SPLITS = {"first": Case(LONG_K, 40, FEW_ROWS), "second": Case(72, LONG_K, FEW_ROWS)}
# Dropped ids make the host pick a large tile for these.
SPARSE = Case(584, 40, [[0, 0, 0, 0], [0, 1, 0, 0], [8, 1, 0, 7], [9, 0, 17, 16], [33, 1, 0, 65]])
# An item has several rounds if K is short and there are still items for every CTA. The last items are ragged.
ROUNDS = {
    "long": Case(2390, 24, [[1, 9, 3, 20] * 34]),
    "tail": Case(1096, 424, [[1, 16, 3, 7] * 23]),
    "split-tail": Case(584, 776, [[1, 16, 3, 7] * 34]),
    "look-ahead": Case(840, 40, [[1, 70, 3, 150] * 68]),
}
ROUNDS_ON_TILES = [
    *((name, tile) for name in ("long", "tail") for tile in MEANS),
    ("split-tail", "narrow"),
    ("look-ahead", "wide"),
]
# For racecheck, with 99 KB: every decoder then has its wide tile, and there are fewer CTAs to keep busy.
SHORT_CALLS = {
    "narrow": ("narrow", Case(584, 40, [[0, 33, 0, 0, 2, 0, 0, 0]])),
    "medium": ("medium", Case(584, 40, [[70, 0, 9]])),
    "wide": ("wide", Case(584, 40, [[150, 20]])),
    "split8": ("narrow", Case(LONG_K, 40, [[0, 3, 0, 1]])),
    "split4": ("narrow", Case(LONG_K, 40, [[0, 7, 0, 1]])),
    "split2": ("narrow", Case(LONG_K, 40, [[0, 15, 0, 1]])),
}
SHORT_RUNS = {
    "narrow": ("nvfp4", Case(296, 24, [[1, 9, 3, 2] * 36])),
    "medium": ("mxfp4", Case(296, 24, [[1, 9, 3, 2] * 36])),
    "wide": ("fp8_block", Case(264, 24, [[1, 9, 3, 2] * 85])),
}


def dropped_ids(tile, counts):
    """How many raise the mean enough for this tile."""
    return max(MEANS[tile] * len(counts) - sum(counts), 0)
