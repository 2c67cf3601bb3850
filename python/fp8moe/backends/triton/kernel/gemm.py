"""The persistent grouped GEMM. A tile is some of one expert's tokens times two panels of 128 weight rows."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp8moe.backends.triton import arguments
from fp8moe.backends.triton.kernel.epilogue import finish_tile
from fp8moe.backends.triton.kernel.mainloops import PANEL, block_scaled_mainloop, float_scaled_mainloop, load_optional

_GROUP_FIELDS = tl.constexpr(len(arguments.RASTER_GROUP))
_EXPERT, _FIRST_ROW, _ROWS, _FIRST_TILE = (
    tl.constexpr(arguments.RASTER_GROUP.index(field)) for field in ("expert", "first_row", "rows", "first_tile")
)


@triton.jit
def grouped_gemm(
    codes: tl.tensor_descriptor,
    swizzled_scales: tl.tensor_descriptor,
    plan: arguments.Plan,
    tokens: arguments.Tokens,
    weights: arguments.Weights,
    results: arguments.Results,
    activation: arguments.Activation,
    FORMAT: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    QUANTIZES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ARCH: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    if ARCH >= 90:
        gdc_wait()
        gdc_launch_dependents()  # only now, because the combine reads the plan before its own wait

    # The tiles that do not fill a last round are split along K, to give every program a share.
    programs = tl.num_programs(0)
    tiles = tl.load(plan.tile_count) * weights.column_tiles
    unsplit, splits = tiles, 1
    if SPLITS > 1:
        left_over = tiles % programs
        splits = max(min(programs // max(left_over, 1), min(plan.most_splits, SPLITS)), 1)
        unsplit = tiles - left_over

    for item in tl.range(
        tl.program_id(0), unsplit + (tiles - unsplit) * splits, programs, flatten=FLATTEN, disable_licm=True
    ):
        tile, first_group, end_group = item, 0, weights.groups
        if SPLITS > 1:  # noqa: SIM102 (only the outer test is made when compiling)
            if item >= unsplit:
                tile, share = unsplit + (item - unsplit) // splits, (item - unsplit) % splits
                first_group, end_group = weights.groups * share // splits, weights.groups * (share + 1) // splits
        expert, column_tile, first_row, row_count = _locate(plan, tile, weights.column_tiles, TOKENS)

        # Rows past the end repeat the last, so that no load in the loop needs a mask.
        rows = first_row + tl.minimum(tl.arange(0, TOKENS), row_count - 1)
        sources = load_optional(tokens.token_of_row, rows, rows)
        if FORMAT == "fp8" or FORMAT == "fp8_fine":
            first, second = float_scaled_mainloop(
                codes, tokens, weights, sources, expert, column_tile, first_group, end_group, FORMAT, STAGES, ARCH
            )
        else:
            first, second = block_scaled_mainloop(
                codes, swizzled_scales, tokens, weights, sources, expert, column_tile, first_group, end_group,
                FORMAT, STAGES, ARCH,
            )  # fmt: skip

        is_complete = True
        if SPLITS > 1:  # noqa: SIM102
            if item >= unsplit and splits > 1:
                first, second, is_complete = _join(plan, first, second, tile - unsplit, splits, row_count, SPLITS)
        if is_complete:
            finish_tile(
                first, second, tokens, weights, results, activation, expert, column_tile, first_row, row_count,
                FORMAT, QUANTIZES, ACTIVATION, GATED,
            )  # fmt: skip


@triton.jit
def _locate(plan: arguments.Plan, tile: tl.tensor, column_tiles: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """Neighbouring tiles share their weights, so that these leave memory once for a whole raster group."""
    entry = plan.raster_groups + _GROUP_FIELDS * (tile // column_tiles).to(tl.int64)
    expert, first_row = tl.load(entry + _EXPERT), tl.load(entry + _FIRST_ROW)
    rows, first_tile = tl.load(entry + _ROWS), tl.load(entry + _FIRST_TILE)
    in_group, token_tiles = tile - first_tile * column_tiles, tl.cdiv(rows, TOKENS)
    skipped = in_group % token_tiles * TOKENS
    return expert, in_group // token_tiles, first_row + skipped, min(rows - skipped, TOKENS)


@triton.jit
def _join(
    plan: arguments.Plan,
    first: tl.tensor,
    second: tl.tensor,
    split_tile: tl.tensor,
    splits: tl.tensor,
    row_count: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tuple:
    """The last program to arrive adds up all the shares, in a fixed order. None waits for another."""
    TOKENS: tl.constexpr = first.shape[0]
    token = tl.arange(0, TOKENS)[:, None]
    in_slot, is_live = token * 2 * PANEL + tl.arange(0, PANEL), token < row_count
    own = plan.partials + tl.program_id(0) * (TOKENS * 2 * PANEL) + in_slot
    tl.store(own, first, is_live)
    tl.store(own + PANEL, second, is_live)
    tl.debug_barrier()  # one thread makes the release for all
    is_last = tl.atomic_add(plan.arrivals + split_tile, 1, sem="acq_rel") == splits - 1
    if is_last:
        first, second = tl.zeros_like(first), tl.zeros_like(second)
        for share in tl.static_range(SPLITS):
            slot = plan.partials + (split_tile * splits + share) * (TOKENS * 2 * PANEL) + in_slot
            first += tl.load(slot, is_live & (share < splits), 0.0, cache_modifier=".cg")
            second += tl.load(slot + PANEL, is_live & (share < splits), 0.0, cache_modifier=".cg")
    return first, second, is_last
