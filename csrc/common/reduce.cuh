// A maximum over all the threads of a CTA.
#pragma once

#include "common/math.h"

namespace fp8moe {

// A kernel may call this once.
FP8MOE_DEVICE uint32_t block_maximum(uint32_t largest) {
  __shared__ uint32_t of_warp[32];
  const uint32_t lane = threadIdx.x % 32;
  largest = __reduce_max_sync(~0u, largest);
  if (lane == 0) of_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  return __reduce_max_sync(~0u, lane < blockDim.x / 32 ? of_warp[lane] : 0);
}

}  // namespace fp8moe
