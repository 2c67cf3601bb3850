// Float operations that give the same bits on the host and on every GPU. None is fused with its neighbours.
#pragma once

#include <bit>
#include <cmath>

#include "common/math.h"

namespace fp8moe::quant {

constexpr int kMantissaBits = 23;
constexpr uint32_t kMantissaMask = (1 << kMantissaBits) - 1;
constexpr uint32_t kMagnitudeMask = 0x7fffffff;
constexpr uint32_t kInfinityBits = 0x7f800000;

FP8MOE_HOST_DEVICE constexpr uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
FP8MOE_HOST_DEVICE constexpr float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// The only NaN that a GPU's arithmetic produces.
FP8MOE_HOST_DEVICE float not_a_number() { return float_of(kMagnitudeMask); }

FP8MOE_HOST_DEVICE float multiply(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return std::isnan(a * b) ? not_a_number() : a * b;
#endif
}

FP8MOE_HOST_DEVICE float reciprocal(float value) {
#ifdef __CUDA_ARCH__
  return __frcp_rn(value);
#else
  return 1.0f / value;
#endif
}

// NaN becomes 0. On a GPU this is a modifier of the instruction before it.
FP8MOE_HOST_DEVICE float clamp_to_unit(float value) {
#ifdef __CUDA_ARCH__
  return __saturatef(value);
#else
  return value > 0.0f ? std::fmin(value, 1.0f) : 0.0f;
#endif
}

}  // namespace fp8moe::quant
