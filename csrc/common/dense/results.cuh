// A dense kernel's last step, for four neighbouring columns.
#pragma once

#include "common/convert.cuh"
#include "common/dense/arguments.h"

namespace fp8moe {

constexpr int kResultColumns = 4;

FP8MOE_DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

FP8MOE_DEVICE float4 load_biases(const Bias& bias, int column) {
  return {load_bias(bias, column), load_bias(bias, column + 1), load_bias(bias, column + 2),
          load_bias(bias, column + 3)};
}

FP8MOE_DEVICE void store_results(const HalfRows& output, int row, int column, float4 sums) {
  const auto pack = [&]<Scalar kType>() {
    return uint2{pack_pair<kType>(sums.x, sums.y), pack_pair<kType>(sums.z, sums.w)};
  };
  *reinterpret_cast<uint2*>(static_cast<uint16_t*>(output.data) + row * output.stride + column) =
      output.type == Scalar::kBf16 ? pack.operator()<Scalar::kBf16>() : pack.operator()<Scalar::kFp16>();
}

}  // namespace fp8moe
