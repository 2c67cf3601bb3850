// MXFP4 to e4m3. A span's scale, relative to its row's largest, goes into a table of the eight magnitudes.
#pragma once

#include "sm90/w4a8/layout.h"

namespace fp8moe::sm90::w4a8 {

struct Decoder : dequant::Mxfp4Indexed {
  // The largest code, 6, becomes 384. The smallest, 0.5, is then exact down to kFoldedOctaves below that.
  static constexpr int kTopPower = 6;
  static_assert(kTopPower - dequant::kFoldedOctaves - 1 == -9, "the smallest e4m3 number is 2^-9");

  // Token scales are stored this much smaller, so that a sum overflows no sooner than with weights near 1.
  static constexpr int kHeadroom = 8;
  static constexpr float kTokenFactor = 1.0f / (1 << kHeadroom);

  static constexpr int gain_exponent(Scalar) { return kHeadroom - kTopPower; }

  // For any stored byte. Only zero codes and stale bytes meet one outside the exact range, so those need only be
  // finite.
  static FP8MOE_HOST_DEVICE constexpr uint64_t table(int stored_scale) {
    const int depth = std::clamp(kTop - stored_scale, 0, +dequant::kFoldedOctaves);
    uint64_t entries = 0;
    for (int code = 1; code < 8; ++code) {
      const int exponent = code / 2 + 6 + kTopPower - depth, mantissa = code > 1 ? code % 2 * 4 : 0;
      entries |= uint64_t(exponent > 0 ? exponent << 3 | mantissa : (8 + mantissa) >> (1 - exponent)) << 8 * code;
    }
    return entries;
  }
};

}  // namespace fp8moe::sm90::w4a8
