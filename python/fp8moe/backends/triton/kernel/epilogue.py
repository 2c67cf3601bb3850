"""From a tile's accumulators to its stored results: scales, bias, activation, and quantizing for the next GEMM."""

import triton
import triton.language as tl

from fp8moe.backends.triton import arguments
from fp8moe.backends.triton.kernel.activations import INFINITY_BITS, activate
from fp8moe.backends.triton.kernel.mainloops import PANEL, VECTOR_BYTES, is_present, load_optional


@triton.jit
def finish_tile(
    first: tl.tensor,
    second: tl.tensor,
    tokens: arguments.Tokens,
    weights: arguments.Weights,
    results: arguments.Results,
    activation: arguments.Activation,
    expert: tl.tensor,
    column_tile: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    FORMAT: tl.constexpr,
    QUANTIZES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    columns = (expert.to(tl.int64) * weights.column_tiles + column_tile) * (2 * PANEL) + tl.arange(0, PANEL)
    if is_present(tokens.factors) | is_present(tokens.weight_of_row) | is_present(weights.row_scale):
        rows = first_row + tl.minimum(tl.arange(0, first.shape[0]), row_count - 1)
        factor = load_optional(tokens.factors, load_optional(tokens.token_of_row, rows, rows), 1.0)
        factor = (factor * load_optional(tokens.weight_of_row, rows, 1.0))[:, None]
        # The two scales meet first, as one may be huge and the other tiny.
        first *= factor * load_optional(weights.row_scale, columns, 1.0)
        second *= factor * load_optional(weights.row_scale, columns + PANEL, 1.0)
    if is_present(weights.bias):
        first += tl.load(weights.bias + columns)
        second += tl.load(weights.bias + columns + PANEL)

    panel = column_tile
    if GATED:
        first = activate(first, second, activation, ACTIVATION)
    else:
        if ACTIVATION is not None:
            first = activate(first, first, activation, ACTIVATION)
            second = activate(second, second, activation, ACTIVATION)
        panel = 2 * column_tile
        _store(second, results, first_row, row_count, panel + 1, FORMAT, QUANTIZES)
    _store(first, results, first_row, row_count, panel, FORMAT, QUANTIZES)


@triton.jit
def _store(
    values: tl.tensor,
    results: arguments.Results,
    first_row: tl.tensor,
    row_count: tl.tensor,
    panel: tl.tensor,
    FORMAT: tl.constexpr,
    QUANTIZES: tl.constexpr,
) -> None:
    token = tl.arange(0, values.shape[0])[:, None]
    rows = (first_row + token).to(tl.int64)
    VECTOR: tl.constexpr = VECTOR_BYTES if QUANTIZES else VECTOR_BYTES // 2
    if not QUANTIZES:
        if results.is_fp16 != 0:
            stored = values.to(tl.float16).to(tl.int16, bitcast=True)
        else:
            stored = values.to(tl.bfloat16).to(tl.int16, bitcast=True)
    else:
        if FORMAT == "fp8" or FORMAT == "fp8_fine":
            stored, scales = _quantize_groups(values)
        else:
            stored, scales = _quantize_mx(values)
        panels = results.width // (PANEL // VECTOR)
        places = (rows * panels + panel) * scales.shape[1] + tl.arange(0, scales.shape[1])
        tl.store(results.scales + places, scales, (token < row_count) & (panel < panels))
    columns = panel * PANEL + tl.arange(0, PANEL)
    is_inside = (token < row_count) & (columns < results.width * VECTOR)
    tl.store(results.data + rows * results.stride * VECTOR + columns, stored, is_inside)


@triton.jit
def _quantize_groups(values: tl.tensor) -> tl.tuple:
    scales = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) * (1.0 / 448.0), 2.0**-126)
    return (values * (1.0 / scales)).to(tl.float8e4nv), scales


@triton.jit
def _quantize_mx(values: tl.tensor) -> tl.tuple:
    """Rounds scales up, so that nothing is clipped: a mantissa above 448's carries into the exponent."""
    blocks = values.reshape(values.shape[0], PANEL // 32, 32)
    largest = tl.max(tl.abs(blocks), 2).to(tl.int32, bitcast=True)
    exponents = tl.maximum((largest + 0x1FFFFF >> 23) - 8, 1)
    # Conversion saturates, so an infinite value is made NaN.
    inverses = tl.where(largest < INFINITY_BITS, 254 - exponents << 23, 0).to(tl.float32, bitcast=True)
    return (blocks * inverses[:, :, None]).reshape(values.shape).to(tl.float8e4nv), exponents.to(tl.uint8)
