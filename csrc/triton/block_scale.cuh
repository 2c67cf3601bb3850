// Quantizes rows to MXFP8 or NVFP4. A thread group, of one or more warps, takes one row.
#pragma once

#include "quant/rows.cuh"
#include "quant/scaling.h"
#include "triton/arguments.h"

namespace fp8moe::triton {

// A side job of the planning kernel, whose blocks have kWarps warps.
template <int kWarps>
class BlockScaleRows {
 public:
  explicit BlockScaleRows(const BlockScaleParams& params)
      : params_(params), thread_group_warps_(std::clamp(ceil_div(params.output.width, kSpanValues), 1, kWarps)) {}

  int64_t blocks() const { return ceil_div(params_.rows, kWarps / thread_group_warps_); }

  FP8MOE_DEVICE void run(uint32_t block) const {
    const uint32_t warp = threadIdx.x / 32, thread_group = warp / thread_group_warps_,
                   thread_groups = kWarps / thread_group_warps_;
    const uint32_t row = block * thread_groups + thread_group;
    const int end = thread_group < thread_groups && is_used(row) ? params_.output.width : 0;
    const int first = warp % thread_group_warps_ * kSpanValues;
    if (params_.is_nvfp4) {
      const float factor = quant::Nvfp4Scaling::global_scale(largest_of_row(row, first, end, thread_group));
      if (end > 0) write_row(row, first, factor, 1.0f, quant::Nvfp4Scaling(factor));
    } else if (end > 0) {
      const float factor = params_.quantized.data ? mantissa_of(input_scale(row, 0)) : 1.0f;
      write_row(row, first, factor, factor, quant::MxScaling<quant::Fp8>{quant::Rounding::kUp});
    }
  }

 private:
  static constexpr int kSpanValues = kSpanVectors * kWarpValues;

  FP8MOE_DEVICE bool is_used(uint32_t row) const {
    if (row >= params_.rows) return false;
    if (params_.counts) return int(row % params_.capacity) < params_.counts[row / params_.capacity];
    if (!params_.raster_groups) return true;
    const int tiles = *params_.tile_count;
    return tiles > 0 && row < params_.raster_groups[tiles - 1].first_row + params_.raster_groups[tiles - 1].rows;
  }

  // With this taken out of a row, the groups whose scales share it become MXFP8 with no value changed.
  static FP8MOE_DEVICE float mantissa_of(float scale) {
    return quant::float_of((quant::bits_of(scale) & quant::kMantissaMask) | quant::bits_of(1.0f));
  }

  FP8MOE_DEVICE float input_scale(uint32_t row, uint32_t column) const {
    const Fp8Rows& input = params_.quantized;
    return input.scale[row * input.scale_row_stride + column / kGroup * input.scale_group_stride];
  }

  // The lane's piece as 16-bit values, or as codes and their scale.
  FP8MOE_DEVICE uint4 load(uint32_t row, int column) const {
    if (const Fp8Rows& input = params_.quantized; input.data) {
      if (column >= input.width) return {};
      const uint2 codes = *reinterpret_cast<const uint2*>(input.data + int64_t{row} * input.stride + column);
      return {codes.x, codes.y, quant::bits_of(input_scale(row, column)), 0};
    }
    const HalfRows& input = params_.input;
    if (column >= input.width) return {};
    return *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(input.data) + row * input.stride + column);
  }

  // A quantized piece's scale is divided by `divisor`.
  FP8MOE_DEVICE quant::Floats decode(uint4 piece, float divisor) const {
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
    quant::Floats values;
    if (params_.quantized.data) {
      const float scale = quant::float_of(piece.z) / divisor;
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) values[i] = quant::Fp8::decode(words[i / 4] >> i % 4 * 8) * scale;
      return values;
    }
#pragma unroll
    for (int i = 0; i < kLaneValues / 2; ++i) {
      const float2 pair = params_.input.type == Scalar::kBf16 ? unpack_pair<Scalar::kBf16>(words[i])
                                                              : unpack_pair<Scalar::kFp16>(words[i]);
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
    return values;
  }

  // Calls `visit(column, values, their largest magnitude)` in all lanes together, also past the row's end.
  FP8MOE_DEVICE void for_each_piece(uint32_t row, int first, int end, float divisor, auto visit) const {
    for (int span = first; span < end; span += thread_group_warps_ * kSpanValues) {
      const int column = span + threadIdx.x % 32 * kLaneValues;
      uint4 pieces[kSpanVectors];
#pragma unroll
      for (int i = 0; i < kSpanVectors; ++i) pieces[i] = load(row, column + i * kWarpValues);
#pragma unroll
      for (int i = 0; i < kSpanVectors; ++i) {
        const quant::Floats values = decode(pieces[i], divisor);
        uint32_t largest = 0;
#pragma unroll
        for (float value : values) largest = max(largest, quant::bits_of(value) & quant::kMagnitudeMask);
        visit(column + i * kWarpValues, values, largest);
      }
    }
  }

  FP8MOE_DEVICE uint32_t largest_of_row(uint32_t row, int first, int end, uint32_t thread_group) const {
    uint32_t largest = 0;
    for_each_piece(row, first, end, 1.0f, [&](int, const auto&, uint32_t own) { largest = max(largest, own); });
    return thread_group_maximum<kWarps>(largest, thread_group * thread_group_warps_, thread_group_warps_);
  }

  template <class Scaling>
  FP8MOE_DEVICE void write_row(uint32_t row, int first, float factor, float divisor, const Scaling& scaling) const {
    using Codes = typename Scaling::Codes;
    const BlockScaledRows& output = params_.output;
    if (first == 0 && threadIdx.x % 32 == 0) output.factors[row] = factor;
    for_each_piece(row, first, output.width, divisor, [&](int column, quant::Floats values, uint32_t largest) {
#pragma unroll
      for (int distance = 1; distance < Scaling::kWidth / kLaneValues; distance *= 2) {
        largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
      }
      if (column >= output.width) return;
      const auto [stored, inverse] = scaling(largest);
#pragma unroll
      for (float& value : values) value = quant::multiply(value, inverse);
      const uint64_t place = uint64_t{row} * output.width + column;
      reinterpret_cast<typename Codes::Word*>(output.codes)[place / kLaneValues] = Codes::encode(values);
      if (column % Scaling::kWidth == 0) output.scales[place / Scaling::kWidth] = stored;
    });
  }

  BlockScaleParams params_;
  int thread_group_warps_;
};

}  // namespace fp8moe::triton
