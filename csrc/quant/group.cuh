// Dynamic e4m3 quantization of 1x128 groups. Tokens and the experts' hidden values both go through here.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "common/convert.cuh"
#include "ptx/arithmetic.cuh"

namespace fp8moe {

constexpr int kGroupLanes = kGroup / kLaneValues;

struct QuantizedLane {
  uint2 codes;
  float scale;
};

// Each half of the warp holds one group. A NaN or Inf in a group makes its scale NaN or Inf.
template <Scalar kType>
FP8MOE_DEVICE QuantizedLane quantize_group(uint4 values) {
  // Magnitudes order as integers, with NaN on top.
  constexpr uint32_t kMagnitudes = 0x7fff7fff;
  const uint32_t pair = __vmaxu2(__vmaxu2(values.x & kMagnitudes, values.y & kMagnitudes),
                                 __vmaxu2(values.z & kMagnitudes, values.w & kMagnitudes));
  uint32_t largest = max(pair >> 16, pair & 0xffff);
#pragma unroll
  for (int distance = 1; distance < kGroupLanes; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
  }
  const float scale = ptx::max_or_nan(unpack_pair<kType>(largest).x * (1.0f / 448.0f), FLT_MIN);
  const float inverse = ptx::reciprocal(scale);
  const auto encode = [&](uint32_t first, uint32_t second) {
    const float2 low = unpack_pair<kType>(first), high = unpack_pair<kType>(second);
    return __nv_fp8x4_e4m3(make_float4(low.x * inverse, low.y * inverse, high.x * inverse, high.y * inverse)).__x;
  };
  return {{encode(values.x, values.y), encode(values.z, values.w)}, scale};
}

// `column` is that of the lane's first value.
FP8MOE_DEVICE void store_lane(const Fp8Rows& output, int row, int column, const QuantizedLane& lane) {
  if (column >= output.width) return;
  *reinterpret_cast<uint2*>(output.data + int64_t{row} * output.stride + column) = lane.codes;
  if (column % kGroup == 0) {
    output.scale[row * output.scale_row_stride + uint32_t(column) / kGroup * output.scale_group_stride] = lane.scale;
  }
}

}  // namespace fp8moe
