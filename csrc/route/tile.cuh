// How a CTA holds one token's experts, and its reductions over them.
#pragma once

#include "route/keys.cuh"

namespace fp8moe::route {

template <int kValuesOfThread, int kWarpCount>
struct Tile {
  static constexpr int kValues = kValuesOfThread;
  static constexpr int kWarps = kWarpCount;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kExperts = kThreads * kValues;

  struct Shared {
    alignas(16) Key keys[kExperts + kKeyBatch];  // a batch may run past the last expert
    alignas(16) Key group_keys[kExperts];
    alignas(16) Key finalist_keys[kThreads];
    int finalists[kThreads];
    int chosen[32];
    float logits[kExperts];
    Key warp_maxima[kWarps];
    float warp_sums[kWarps];
  };
};

FP8MOE_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// From each warp's result to the CTA's, in a fixed order.
template <class T, int kWarps, class Combine>
FP8MOE_DEVICE T across_warps(T value, T (&of_warp)[kWarps], Combine combine) {
  if constexpr (kWarps > 1) {
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) value = combine(value, of_warp[warp]);
  }
  return value;
}

}  // namespace fp8moe::route
