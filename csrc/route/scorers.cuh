// From a sanitized logit to its score. Every scorer is monotonic, finite, and 0 at -Inf.
#pragma once

#include "ptx/arithmetic.cuh"
#include "route/tile.cuh"

namespace fp8moe::route {

constexpr float kLog2E = 1.44269504f;

struct Sigmoid {
  FP8MOE_DEVICE float operator()(float logit) const { return ptx::reciprocal(1.0f + ptx::exp2(-kLog2E * logit)); }
};

struct SqrtSoftplus {
  // Below this, softplus is exp to float's precision. Its root is taken in the exponent, as exp would underflow first.
  static constexpr float kExponentialBelow = -20.0f;

  FP8MOE_DEVICE float operator()(float logit) const {
    const float root_of_tail = ptx::exp2(-0.5f * kLog2E * fabsf(logit));
    const float softplus = fmaxf(logit, 0.0f) + log_one_plus(root_of_tail * root_of_tail);
    return logit < kExponentialBelow ? root_of_tail : softplus * rsqrtf(softplus);
  }

  // For 0 to 1, as the series of 2 atanh(x / (2 + x)). log1pf branches, so a thread's values would run one by one.
  static FP8MOE_DEVICE float log_one_plus(float x) {
    const float ratio = x * ptx::reciprocal(2.0f + x);
    float series = 0.0f;
#pragma unroll
    for (int power = 13; power > 0; power -= 2) series = fmaf(series, ratio * ratio, 2.0f / power);
    return ratio * series;
  }
};

struct Softmax {
  float largest;
  float inverse_total;

  FP8MOE_DEVICE float operator()(float logit) const { return ptx::exp2(kLog2E * (logit - largest)) * inverse_total; }

  // Without `needs_total`, the scores are right up to a factor that the row shares.
  template <class Tile>
  static FP8MOE_DEVICE Softmax of_row(const float (&logits)[Tile::kValues], bool needs_total,
                                      typename Tile::Shared& shared) {
    float largest = -FLT_MAX;  // not -Inf, which a row of -Inf would turn into NaN
#pragma unroll
    for (const float logit : logits) largest = fmaxf(largest, logit);
    const Key of_warp = __reduce_max_sync(~0u, key_of(largest));
    const Softmax unscaled{value_of(across_warps(of_warp, shared.warp_maxima, [](Key a, Key b) { return max(a, b); })),
                           1.0f};
    if (!needs_total) return unscaled;
    float total = 0.0f;
#pragma unroll
    for (const float logit : logits) total += unscaled(logit);
    total = across_warps(warp_sum(total), shared.warp_sums, [](float a, float b) { return a + b; });
    return {unscaled.largest, ptx::reciprocal(fmaxf(total, 1.0f))};  // only a row of -Inf sums to less
  }
};

}  // namespace fp8moe::route
