// Dynamic e4m3 quantization of 1x128 groups. Tokens and the experts' intermediate values both go through here.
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

// As the bits of a 16-bit value. Magnitudes order as integers, with NaN on top.
template <int kPairs>
FP8MOE_DEVICE uint32_t largest_magnitude(const uint32_t (&pairs)[kPairs]) {
  uint32_t both = 0;
#pragma unroll
  for (uint32_t pair : pairs) both = __vmaxu2(both, pair & 0x7fff7fff);
  return max(both >> 16, both & 0xffff);
}

template <Scalar kType>
FP8MOE_DEVICE float scale_for(uint32_t largest) {
  return ptx::max_or_nan(unpack_pair<kType>(largest).x * (1.0f / 448.0f), FLT_MIN);
}

// The scale of a group that kLanes neighbouring lanes hold. A NaN or Inf in the group makes it NaN or Inf.
template <Scalar kType, int kLanes, int kPairs>
FP8MOE_DEVICE float group_scale(const uint32_t (&pairs)[kPairs]) {
  uint32_t largest = largest_magnitude(pairs);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
  }
  return scale_for<kType>(largest);
}

template <Scalar kType>
FP8MOE_DEVICE uint16_t encode_pair(uint32_t pair, float inverse_scale) {
  const float2 values = unpack_pair<kType>(pair);
  return __nv_fp8x2_e4m3(make_float2(values.x * inverse_scale, values.y * inverse_scale)).__x;
}

template <Scalar kType>
FP8MOE_DEVICE QuantizedLane quantize_lane(uint4 values, float scale) {
  const float inverse = ptx::reciprocal(scale);
  const auto encode = [&](uint32_t first, uint32_t second) {
    return uint32_t{encode_pair<kType>(second, inverse)} << 16 | encode_pair<kType>(first, inverse);
  };
  return {{encode(values.x, values.y), encode(values.z, values.w)}, scale};
}

// Each half of the warp holds one group.
template <Scalar kType>
FP8MOE_DEVICE QuantizedLane quantize_group(uint4 values) {
  return quantize_lane<kType>(values, group_scale<kType, kGroupLanes>({values.x, values.y, values.z, values.w}));
}

// In these two, `column` is that of the lane's first value.
FP8MOE_DEVICE QuantizedLane load_lane(const Fp8Rows& input, int row, int column) {
  return {*reinterpret_cast<const uint2*>(input.data + int64_t{row} * input.stride + column),
          input.scale[row * input.scale_row_stride + uint32_t(column) / kGroup * input.scale_group_stride]};
}

FP8MOE_DEVICE void store_lane(const Fp8Rows& output, int row, int column, const QuantizedLane& lane) {
  if (column >= output.width) return;
  *reinterpret_cast<uint2*>(output.data + int64_t{row} * output.stride + column) = lane.codes;
  if (column % kGroup == 0) {
    output.scale[row * output.scale_row_stride + uint32_t(column) / kGroup * output.scale_group_stride] = lane.scale;
  }
}

}  // namespace fp8moe
