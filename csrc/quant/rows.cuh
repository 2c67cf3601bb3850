// Quantizes a call's tokens. A warp takes one span of one row.
#pragma once

#include "quant/group.cuh"

namespace fp8moe {

constexpr int kSpanVectors = 4;  // loads that a lane keeps in flight

FP8MOE_HOST_DEVICE int spans_per_row(const QuantizeRowsParams& params) {
  return ceil_div(params.input.width, kSpanVectors * kWarpValues);
}

FP8MOE_DEVICE void quantize_span(const QuantizeRowsParams& params, int64_t span) {
  const int spans = spans_per_row(params);
  if (span >= int64_t{params.rows} * spans) return;
  const int row = span / spans;
  if (params.counts && row % params.capacity >= params.counts[row / params.capacity]) return;

  const HalfRows& input = params.input;
  const int first_column = (span - int64_t{row} * spans) * kSpanVectors * kWarpValues + threadIdx.x % 32 * kLaneValues;
  const uint16_t* source = static_cast<const uint16_t*>(input.data) + row * input.stride;
  uint4 values[kSpanVectors];
#pragma unroll
  for (int i = 0; i < kSpanVectors; ++i) {
    const int column = first_column + i * kWarpValues;
    values[i] = column < input.width ? __ldcs(reinterpret_cast<const uint4*>(source + column)) : uint4{};
  }
#pragma unroll
  for (int i = 0; i < kSpanVectors; ++i) {
    const QuantizedLane lane = input.type == Scalar::kBf16 ? quantize_group<Scalar::kBf16>(values[i])
                                                           : quantize_group<Scalar::kFp16>(values[i]);
    store_lane(params.output, row, first_column + i * kWarpValues, lane);
  }
}

}  // namespace fp8moe
