// A maximum over the threads of a CTA.
#pragma once

#include "common/math.h"

namespace fp8moe {

// Over `warps` consecutive warps of the CTA's kWarps or fewer. Every thread calls this, and only once.
template <int kWarps>
FP8MOE_DEVICE uint32_t thread_group_maximum(uint32_t largest, uint32_t first_warp, uint32_t warps) {
  __shared__ uint32_t of_warp[kWarps];
  const uint32_t lane = threadIdx.x % 32;
  largest = __reduce_max_sync(~0u, largest);
  if (lane == 0) of_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  return __reduce_max_sync(~0u, lane < kWarps && lane - first_warp < warps ? of_warp[lane] : 0);
}

FP8MOE_DEVICE uint32_t block_maximum(uint32_t largest) { return thread_group_maximum<32>(largest, 0, blockDim.x / 32); }

}  // namespace fp8moe
