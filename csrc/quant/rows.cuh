// Quantizes a call's tokens. A warp takes one span of one row.
#pragma once

#include <algorithm>

#include "common/reduce.cuh"
#include "quant/group.cuh"

namespace fp8moe {

constexpr int kSpanVectors = 4;  // loads that a lane keeps in flight

static_assert(kMaxSharedScaleWidth == 16 * kSpanVectors * kWarpValues);

// A side job of the planning kernel, whose blocks have kWarps warps.
template <int kWarps>
class QuantizeRows {
 public:
  // A row that shares one scale must lie within a block.
  explicit QuantizeRows(const QuantizeRowsParams& params)
      : params_(params), spans_(std::max(ceil_div(params.input.width, kSpanVectors * kWarpValues), 1)) {
    block_spans_ = params.shares_scale ? kWarps - kWarps % spans_ : kWarps;
  }

  int64_t blocks() const { return ceil_div(int64_t{params_.rows} * spans_.value(), block_spans_); }

  FP8MOE_DEVICE void run(uint32_t block) const {
    params_.input.type == Scalar::kBf16 ? run_as<Scalar::kBf16>(block) : run_as<Scalar::kFp16>(block);
  }

 private:
  template <Scalar kType>
  FP8MOE_DEVICE void run_as(uint32_t block) const {
    const uint32_t warp = threadIdx.x / 32, span = block * block_spans_ + warp, row = span / spans_,
                   in_row = span % spans_;
    const bool is_used = warp < block_spans_ && row < params_.rows &&
                         (!params_.counts || int(row % params_.capacity) < params_.counts[row / params_.capacity]);
    const HalfRows& input = params_.input;
    const int first_column = in_row * kSpanVectors * kWarpValues + threadIdx.x % 32 * kLaneValues;
    const uint16_t* source = static_cast<const uint16_t*>(input.data) + row * input.stride;
    uint4 values[kSpanVectors];
#pragma unroll
    for (int i = 0; i < kSpanVectors; ++i) {
      const int column = first_column + i * kWarpValues;
      values[i] = is_used && column < input.width ? __ldcs(reinterpret_cast<const uint4*>(source + column)) : uint4{};
    }
    const float scale = params_.shares_scale ? scale_for<kType>(largest_of_row(values, warp - in_row)) : 0.0f;
    if (!is_used) return;
#pragma unroll
    for (int i = 0; i < kSpanVectors; ++i) {
      const QuantizedLane lane =
          params_.shares_scale ? quantize_lane<kType>(values[i], scale) : quantize_group<kType>(values[i]);
      store_lane(params_.output, row, first_column + i * kWarpValues, lane);
    }
  }

  FP8MOE_DEVICE uint32_t largest_of_row(const uint4 (&values)[kSpanVectors], uint32_t first_warp) const {
    uint32_t largest = 0;
#pragma unroll
    for (const uint4& vector : values)
      largest = max(largest, largest_magnitude({vector.x, vector.y, vector.z, vector.w}));
    return team_maximum<kWarps>(largest, first_warp, spans_.value());
  }

  QuantizeRowsParams params_;
  Divisor spans_;  // of a row
  int block_spans_;
};

}  // namespace fp8moe
