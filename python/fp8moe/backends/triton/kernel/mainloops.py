"""The loops along K. Each returns [tokens, 128] accumulators for both of a tile's panels.

An MMA's left operand needs 64 or 128 rows. Tokens LEAD, and take that side, if there are enough; else the weights do.
"""

import triton
import triton.language as tl

from fp8moe.backends import panel_tables
from fp8moe.backends.triton import arguments
from fp8moe.formats import table

PANEL = tl.constexpr(panel_tables.PANEL_ROWS)
GROUP = tl.constexpr(table.GROUP)
VECTOR_BYTES = tl.constexpr(16)
_ENTRY = tl.constexpr(panel_tables.COARSE_ENTRY)


@triton.jit
def is_present(table: tl.tensor) -> tl.tensor:
    return table.to(tl.int64) != 0


@triton.jit
def load_optional(table: tl.tensor, indices: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.load(table + indices, is_present(table), otherwise)


@triton.jit
def float_scaled_mainloop(
    codes: tl.tensor_descriptor,
    tokens: arguments.Tokens,
    weights: arguments.Weights,
    sources: tl.tensor,
    expert: tl.tensor,
    column_tile: tl.tensor,
    first_group: tl.tensor,
    end_group: tl.tensor,
    FORMAT: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Each step's products leave the tensor cores and are scaled in fp32, which also keeps their sum accurate."""
    TOKENS: tl.constexpr = sources.shape[0]
    IS_FINE: tl.constexpr = FORMAT == "fp8_fine"
    LEAD: tl.constexpr = TOKENS >= 64 and not IS_FINE  # a thread holds few of the left side's scales
    STEPS: tl.constexpr = 4 if IS_FINE else 1  # in a group
    DEPTH: tl.constexpr = GROUP // STEPS
    token_codes = _token_codes(tokens, sources, DEPTH)
    token_scales = tokens.scales + sources.to(tl.int64) * tokens.scale_row_stride
    if IS_FINE:
        columns = (expert.to(tl.int64) * weights.column_tiles + column_tile) * (2 * PANEL) + tl.arange(0, PANEL)
        grid = weights.block_scale + expert.to(tl.int64) * weights.scale_rows * weights.groups * STEPS
        first_scales = grid + tl.load(weights.scale_row + columns).to(tl.int64) * weights.groups * STEPS
        second_scales = grid + tl.load(weights.scale_row + columns + PANEL).to(tl.int64) * weights.groups * STEPS
    else:
        # As a vector, since Triton loads only those ahead of their use.
        entry = (expert.to(tl.int64) * weights.column_tiles + column_tile) * weights.groups * _ENTRY
        first_scales = weights.block_scale + entry + tl.zeros((TOKENS if LEAD else PANEL,), tl.int32)
        second_scales = first_scales + 1

    first, second = _zero_accumulators(TOKENS, LEAD), _zero_accumulators(TOKENS, LEAD)
    first_step, end_step = first_group * STEPS, end_group * STEPS
    tl.assume(end_step > first_step)  # or flattening copies the epilogue for an empty loop, and registers spill
    # Without the last option, Triton 3.6 lets sm_100's next MMA overwrite products that other warps are still reading.
    for step in tl.range(first_step, end_step, num_stages=STAGES, disallow_acc_multi_buffer=True):
        x = tl.load(token_codes + step * DEPTH)
        x_scale = tl.load(token_scales + (step // STEPS).to(tl.int64) * tokens.scale_group_stride)
        slab, first_row = expert * weights.groups * STEPS + step, column_tile * 2 * PANEL
        first_codes = _load_panel(codes, slab, first_row, weights.rows, DEPTH, ARCH)
        second_codes = _load_panel(codes, slab, first_row + PANEL, weights.rows, DEPTH, ARCH)
        offset = step if IS_FINE else step * _ENTRY
        first = _add_scaled(first, x, x_scale, first_codes, tl.load(first_scales + offset), LEAD)
        second = _add_scaled(second, x, x_scale, second_codes, tl.load(second_scales + offset), LEAD)
    return _by_token(first, LEAD), _by_token(second, LEAD)


@triton.jit
def block_scaled_mainloop(
    codes: tl.tensor_descriptor,
    swizzled_scales: tl.tensor_descriptor,
    tokens: arguments.Tokens,
    weights: arguments.Weights,
    sources: tl.tensor,
    expert: tl.tensor,
    column_tile: tl.tensor,
    first_group: tl.tensor,
    end_group: tl.tensor,
    FORMAT: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """The tensor cores apply both operands' one-byte scales."""
    TOKENS: tl.constexpr = sources.shape[0]
    LEAD: tl.constexpr = TOKENS >= 128  # with fewer rows on the left, sm_100 silently gets 16-bit MMAs
    WEIGHT_BYTES: tl.constexpr = GROUP if FORMAT == "mxfp8" else GROUP // 2
    TOKEN_BYTES: tl.constexpr = GROUP // 2 if FORMAT == "nvfp4" else GROUP
    SCALES: tl.constexpr = 8 if FORMAT == "nvfp4" else 4
    token_codes = _token_codes(tokens, sources, TOKEN_BYTES)
    # A token's scales for a step are one word: Triton does not load single bytes ahead of their use.
    WORD: tl.constexpr = tl.uint64 if SCALES == 8 else tl.uint32
    token_scales = tokens.scales.to(tl.pointer_type(WORD)) + sources.to(tl.int64) * weights.groups
    panel = (expert * weights.column_tiles + column_tile) * 2

    W_TYPE: tl.constexpr = "e4m3" if FORMAT == "mxfp8" else "e2m1"
    X_TYPE: tl.constexpr = "e2m1" if FORMAT == "nvfp4" else "e4m3"
    EXPANDS: tl.constexpr = FORMAT == "nvfp4" and ARCH == 90
    accumulators = tl.zeros((TOKENS, 2 * PANEL) if LEAD else (2 * PANEL, TOKENS), tl.float32)
    for group in tl.range(first_group, end_group, num_stages=STAGES):
        x = tl.load(token_codes + group * TOKEN_BYTES)
        x_scales = (tl.load(token_scales + group)[:, None] >> 8 * tl.arange(0, SCALES).to(WORD)).to(tl.uint8)
        x_scales = x_scales.to(tokens.scales.dtype.element_ty, bitcast=True)
        w = codes.load([expert * weights.groups + group, column_tile * 2 * PANEL, 0]).reshape(2 * PANEL, WEIGHT_BYTES)
        # Triton knows this unswizzling, and on sm_100 copies the tiles to tensor memory as they are.
        w_scales = swizzled_scales.load([0, panel, group * (SCALES // 4), 0, 0])
        w_scales = w_scales.reshape(2, SCALES // 4, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(2 * PANEL, SCALES)
        if LEAD:
            accumulators = _mma(x, x_scales, X_TYPE, w, w_scales, W_TYPE, accumulators, EXPANDS)
        else:
            accumulators = _mma(w, w_scales, W_TYPE, x, x_scales, X_TYPE, accumulators, EXPANDS)
    return _by_token(accumulators, LEAD).reshape(TOKENS, 2, PANEL).trans(0, 2, 1).split()


@triton.jit
def _zero_accumulators(TOKENS: tl.constexpr, LEAD: tl.constexpr) -> tl.tensor:
    return tl.zeros((TOKENS, PANEL) if LEAD else (PANEL, TOKENS), tl.float32)


@triton.jit
def _by_token(accumulators: tl.tensor, LEAD: tl.constexpr) -> tl.tensor:
    return accumulators if LEAD else accumulators.T


@triton.jit
def _token_codes(tokens: arguments.Tokens, sources: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    return tokens.codes + sources.to(tl.int64)[:, None] * tokens.stride * VECTOR_BYTES + tl.arange(0, BYTES)


@triton.jit
def _load_panel(
    codes: tl.tensor_descriptor,
    slab: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    BYTES: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Rows past the end read as zeros. Ada has no TMA, and gets a pointer for a descriptor."""
    if ARCH >= 90:
        panel = codes.load([slab, first_row, 0]).reshape(PANEL, BYTES)
    else:
        row = first_row + tl.arange(0, PANEL)[:, None]
        panel = tl.load(codes + slab.to(tl.int64) * rows * BYTES + (row * BYTES + tl.arange(0, BYTES)), row < rows, 0.0)
    return panel


@triton.jit
def _add_scaled(
    accumulators: tl.tensor, x: tl.tensor, x_scale: tl.tensor, w: tl.tensor, w_scale: tl.tensor, LEAD: tl.constexpr
) -> tl.tensor:
    if LEAD:
        accumulators += tl.dot(x, w.T) * (x_scale * w_scale)[:, None]
    else:
        accumulators += tl.dot(w, x.T) * (x_scale[None, :] * w_scale[:, None])
    return accumulators


@triton.jit
def _mma(
    left: tl.tensor,
    left_scales: tl.tensor,
    LEFT_TYPE: tl.constexpr,
    right: tl.tensor,
    right_scales: tl.tensor,
    RIGHT_TYPE: tl.constexpr,
    accumulators: tl.tensor,
    EXPANDS_NVFP4: tl.constexpr,
) -> tl.tensor:
    """For Hopper, Triton itself expands MX operands to bf16, but cannot compile NVFP4."""
    if EXPANDS_NVFP4:
        accumulators = tl.dot(_expand_nvfp4(left, left_scales), _expand_nvfp4(right, right_scales).T, accumulators)
    else:
        accumulators = tl.dot_scaled(left, left_scales, LEFT_TYPE, right.T, right_scales, RIGHT_TYPE, accumulators)
    return accumulators


@triton.jit
def _expand_nvfp4(packed: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Exact. A code's bits, moved to a half's sign and the foot of its exponent, are its value times 2^-14."""
    ROWS: tl.constexpr = packed.shape[0]
    codes = tl.join(packed & 15, packed >> 4).reshape(ROWS, GROUP // 16, 16).to(tl.uint16)
    halves = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.float16, bitcast=True)
    return (halves * 16384.0 * scales.to(tl.float16)[:, :, None]).reshape(ROWS, GROUP)
