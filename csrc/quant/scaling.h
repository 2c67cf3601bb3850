// From the largest magnitude of a block to its scale. python/fp8moe/reference/quantizers.py is the twin of this file.
//
// A maximum travels as a float's bits, which order as integers with Inf and NaN on top.
#pragma once

#include <cfloat>

#include "quant/minifloats.h"

namespace fp8moe::quant {

template <class Stored>
struct Scale {
  Stored stored;
  float inverse;  // multiplies the values
};

// NaN stays NaN.
FP8MOE_HOST_DEVICE float at_least_normal(float scale) { return scale < FLT_MIN ? FLT_MIN : scale; }

FP8MOE_HOST_DEVICE float inverse_of(float scale) { return reciprocal(at_least_normal(scale)); }

// To round up, a mantissa above that of the largest code is made to carry into the exponent.
template <class Codes>
FP8MOE_HOST_DEVICE uint32_t e8m0_scale(uint32_t maximum, Rounding rounding) {
  constexpr uint32_t kLargest = bits_of(Codes::kLargest);
  constexpr int kLargestExponent = (kLargest >> kMantissaBits) - 127;
  const uint32_t carry = rounding == Rounding::kFloor ? 0 : ~kLargest & kMantissaMask;
  const int byte = int((maximum + carry) >> kMantissaBits) - kLargestExponent;
  return maximum >= kInfinityBits ? kE8m0Nan : byte < 0 ? 0 : byte;
}

FP8MOE_HOST_DEVICE float proportional_scale(uint32_t maximum, float factor) {
  return maximum >= kInfinityBits ? not_a_number() : at_least_normal(multiply(float_of(maximum), factor));
}

// The fp8_* formats.
struct FloatScaling {
  using Codes = Fp8;
  using Stored = float;
  static constexpr int kWidth = kGroup;

  Rounding rounding;

  FP8MOE_HOST_DEVICE float stored(uint32_t maximum) const {
    if (rounding == Rounding::kNone) return proportional_scale(maximum, 1.0f / Fp8::kLargest);
    return at_least_normal(decode_e8m0(e8m0_scale<Fp8>(maximum, rounding)));
  }

  FP8MOE_HOST_DEVICE Scale<float> operator()(uint32_t maximum) const {
    const float scale = stored(maximum);
    return {scale, reciprocal(scale)};
  }
};

template <class BlockCodes>
struct MxScaling {
  using Codes = BlockCodes;
  using Stored = uint8_t;
  static constexpr int kWidth = kMxWidth;

  Rounding rounding;

  // Byte 0 is a subnormal scale. As in torchao, its block is flushed when rounding up, and else scaled as for byte 1.
  FP8MOE_HOST_DEVICE Scale<uint8_t> operator()(uint32_t maximum) const {
    const uint32_t byte = e8m0_scale<Codes>(maximum, rounding);
    const float of_zero = rounding == Rounding::kFloor ? 0x1p126f : 0.0f;
    const float inverse = byte == 0 ? of_zero : float_of((254 - byte) << kMantissaBits);
    return {uint8_t(byte), byte == kE8m0Nan ? not_a_number() : inverse};
  }
};

class Nvfp4Scaling {
 public:
  using Codes = Fp4;
  using Stored = uint8_t;
  static constexpr int kWidth = kNvfp4Width;

  static FP8MOE_HOST_DEVICE float global_scale(uint32_t maximum) {
    return proportional_scale(maximum, 1.0f / (Fp4::kLargest * Fp8::kLargest));
  }

  FP8MOE_HOST_DEVICE explicit Nvfp4Scaling(float global_scale)
      : global_scale_(global_scale), factor_(multiply(inverse_of(global_scale), 1.0f / Fp4::kLargest)) {}

  FP8MOE_HOST_DEVICE Scale<uint8_t> operator()(uint32_t maximum) const {
    const uint8_t code = Fp8::encode_four(multiply(float_of(maximum), factor_), 0.0f, 0.0f, 0.0f);
    const float inverse = inverse_of(multiply(Fp8::decode(code), global_scale_));
    return {code, code == 0 ? 0.0f : inverse};
  }

 private:
  float global_scale_;
  float factor_;
};

}  // namespace fp8moe::quant
