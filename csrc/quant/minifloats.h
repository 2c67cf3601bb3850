// Between float and e4m3, e2m1 and e8m0. Encoding rounds to nearest even, saturates, and keeps the sign of a zero.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

#include <array>

#include "quant/arguments.h"
#include "quant/exact.h"

namespace fp8moe::quant {

using Floats = std::array<float, kPieceValues>;

constexpr uint32_t kE8m0Nan = 255;

FP8MOE_HOST_DEVICE float decode_e8m0(uint32_t byte) {
  if (byte == kE8m0Nan) return not_a_number();
  return byte == 0 ? 0x1p-127f : float_of(byte << kMantissaBits);
}

// Moves the low kBits of `code` to a float's sign and to the foot of its exponent, which is exact for subnormals too.
// The result is too small by the difference of the two biases.
template <int kBits, int kExponentBits>
FP8MOE_HOST_DEVICE float widen(uint32_t code) {
  constexpr int kGap = 8 - kExponentBits;
  constexpr uint32_t kKept = ~kMagnitudeMask | ((1u << (kBits - 1)) - 1) << (32 - kBits - kGap);
  return float_of(int32_t(code << (32 - kBits)) >> kGap & kKept);
}

struct Fp8 {
  using Word = uint64_t;  // a piece's codes, the first in the lowest bits
  static constexpr int kBits = 8;
  static constexpr float kLargest = 448.0f;
  static constexpr uint32_t kNan = 0x7f;

  static FP8MOE_HOST_DEVICE float decode(uint32_t code) {
    const float value = widen<kBits, 4>(code) * 0x1p120f;
    return fabsf(value) > kLargest ? not_a_number() : value;
  }

  static FP8MOE_HOST_DEVICE uint32_t encode_four(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
    return __nv_fp8x4_e4m3(float4{a, b, c, d}).__x;
#else
    return encode_one(a) | encode_one(b) << 8 | encode_one(c) << 16 | encode_one(d) << 24;
#endif
  }

  static FP8MOE_HOST_DEVICE Word encode(const Floats& values) {
    const auto four = [&](int i) { return encode_four(values[i], values[i + 1], values[i + 2], values[i + 3]); };
    return Word{four(4)} << 32 | four(0);
  }

 private:
  // For GPUs with no FP8 conversion. Adding 2^20 times the value's binade rounds it to three bits, and leaves the
  // count of steps in the low byte.
  static FP8MOE_HOST_DEVICE uint32_t encode_one(float value) {
    constexpr float kSmallestNormal = 0x1p-6f;
    const float size = fminf(fabsf(value), kLargest);
    const uint32_t binade = bits_of(fmaxf(size, kSmallestNormal)) & kInfinityBits;
    const uint32_t steps = bits_of(fmaf(float_of(binade), 0x1p20f, size));
    const uint32_t code = (steps + ((binade - bits_of(kSmallestNormal)) >> 20)) & 0x7f;
    return value != value ? kNan : code | (bits_of(value) >> 24 & 0x80);
  }
};

struct Fp4 {
  using Word = uint32_t;
  static constexpr int kBits = 4;
  static constexpr float kLargest = 6.0f;

  static FP8MOE_HOST_DEVICE float decode(uint32_t code) { return widen<kBits, 2>(code) * 0x1p126f; }

  // There is no code for NaN, and not_a_number() becomes 0.
  static FP8MOE_HOST_DEVICE Word encode(const Floats& values) {
    Word word = 0;
    for (int i = kPieceValues - 1; i >= 0; --i) {
      word = (word << 1 | bits_of(values[i]) >> 31) * 8 + encode_size(fabsf(values[i]));
    }
    return word;
  }

 private:
  // There are four steps from 0 to 2, two from 2 to 4, and one from 4 to 6. Counted in units of the smallest float,
  // the sum rounds itself and its bits are the code. All of it runs on the float pipe, at twice the integer rate.
  static FP8MOE_HOST_DEVICE uint32_t encode_size(float size) {
    constexpr float kUnit = 0x1p-149f;
    const float low = clamp_to_unit(size * 0.5f);
    const float middle = clamp_to_unit(fmaf(size, 0.5f, -1.0f));
    const float high = clamp_to_unit(fmaf(size, 0.5f, -2.0f));
    return bits_of(fmaf(high, kUnit, fmaf(middle, 2 * kUnit, multiply(low, 4 * kUnit))));
  }
};

}  // namespace fp8moe::quant
