// Quantizes a call's tokens. A warp takes one span of one row.
#pragma once

#include <algorithm>

#include "quant/group.cuh"

namespace fp8moe {

constexpr int kSpanVectors = 4;  // loads that a lane keeps in flight

// Which span each warp takes, in blocks of kWarps.
template <int kWarps>
class RowSpans {
 public:
  struct Place {
    int row;  // -1 for none
    int first_column;
  };

  explicit RowSpans(const QuantizeRowsParams& params)
      : spans_(std::max(ceil_div(params.output.width, kSpanVectors * kWarpValues), 1)) {}

  int64_t blocks(const QuantizeRowsParams& params) const {
    return ceil_div(int64_t{params.rows} * spans_.value(), kWarps);
  }

  FP8MOE_DEVICE Place place(const QuantizeRowsParams& params, uint32_t block) const {
    const uint32_t span = block * kWarps + threadIdx.x / 32, row = span / spans_, in_row = span % spans_;
    if (row >= params.rows) return {-1};
    if (params.counts && int(row % params.capacity) >= params.counts[row / params.capacity]) return {-1};
    return {int(row), int(in_row * kSpanVectors * kWarpValues + threadIdx.x % 32 * kLaneValues)};
  }

 private:
  Divisor spans_;  // of a row
};

// Calls take(i, the lane's i-th eight codes).
template <Scalar kType>
FP8MOE_DEVICE void quantize_span(const HalfRows& input, uint32_t row, int first_column, auto take) {
  const uint16_t* source = static_cast<const uint16_t*>(input.data) + row * input.stride;
  uint4 values[kSpanVectors];
#pragma unroll
  for (int i = 0; i < kSpanVectors; ++i) {
    const int column = first_column + i * kWarpValues;
    values[i] = column < input.width ? __ldcs(reinterpret_cast<const uint4*>(source + column)) : uint4{};
  }
#pragma unroll
  for (int i = 0; i < kSpanVectors; ++i) take(i, quantize_group<kType>(values[i]));
}

// A side job of the planning kernel.
template <int kWarps>
class QuantizeRows {
 public:
  explicit QuantizeRows(const QuantizeRowsParams& params) : params_(params), spans_(params) {}

  int64_t blocks() const { return spans_.blocks(params_); }

  FP8MOE_DEVICE void run(uint32_t block) const {
    params_.input.type == Scalar::kBf16 ? run_as<Scalar::kBf16>(block) : run_as<Scalar::kFp16>(block);
  }

 private:
  template <Scalar kType>
  FP8MOE_DEVICE void run_as(uint32_t block) const {
    const auto place = spans_.place(params_, block);
    if (place.row < 0) return;
    quantize_span<kType>(params_.input, place.row, place.first_column, [&](int i, const QuantizedLane& lane) {
      store_lane(params_.output, place.row, place.first_column + i * kWarpValues, lane);
    });
  }

  QuantizeRowsParams params_;
  RowSpans<kWarps> spans_;
};

}  // namespace fp8moe
