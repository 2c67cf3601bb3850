// A call's tokens, for kernels that take them whether or not the caller has quantized them.
#pragma once

#include "quant/group.cuh"
#include "sm90/w8a8/arguments.h"

namespace fp8moe::sm90::w8a8 {

// Eight 16-bit values, or eight codes and their scale. `values` is left as it is past the end of a row.
template <bool kReadOnce = false>
FP8MOE_DEVICE void load_lane(const TokenSource& source, int row, int group, int column, uint4& values) {
  if (const Fp8Rows& input = source.quantized; input.data) [[unlikely]] {
    const uint2 codes = *reinterpret_cast<const uint2*>(input.data + int64_t{row} * input.stride + column);
    values = {codes.x, codes.y,
              __float_as_uint(input.scale[row * input.scale_row_stride + group * input.scale_group_stride])};
  } else if (const HalfRows& input = source.halves; column < input.width) {
    const auto* own =
        reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(input.data) + row * input.stride + column);
    values = kReadOnce ? __ldcs(own) : *own;
  }
}

// Each half of the warp holds one group of each. One branch serves them all, so that their steps interleave.
template <int kCount>
FP8MOE_DEVICE void quantize_loaded(const TokenSource& source, const uint4* values, QuantizedLane* lanes) {
  const auto for_each = [&](auto quantize) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) lanes[i] = quantize(values[i]);
  };
  if (source.quantized.data)
    return for_each([](uint4 own) { return QuantizedLane{{own.x, own.y}, __uint_as_float(own.z)}; });
  source.halves.type == Scalar::kBf16 ? for_each(quantize_group<Scalar::kBf16>)
                                      : for_each(quantize_group<Scalar::kFp16>);
}

// Where a lane's codes lie among a block's token rows.
FP8MOE_DEVICE uint2& codes_of_lane(uint8_t* rows, int row, int lane) {
  return *reinterpret_cast<uint2*>(rows + swizzled_offset(row, lane / 2, kBlockK) + lane % 2 * 8);
}

}  // namespace fp8moe::sm90::w8a8
