// Keeps DRAM busy while the plan is being made, which takes about as long as reading 16 MB.
#pragma once

#include "common/routing.cuh"
#include "ptx/copy.cuh"
#include "sm90/common/arguments.h"

namespace fp8moe::sm90 {

// Each CTA brings its own piece of some expert in use into L2. Which piece hardly matters: all will be read.
FP8MOE_DEVICE void prefetch_weights(const Prefetch& prefetch) {
  constexpr int kBytes = 128 << 10;
  const int expert = some_expert_in_use(prefetch.routing, prefetch.counts, blockIdx.x);
  if (expert < 0) return;
  const int64_t start = blockIdx.x * prefetch.spacing;
  ptx::prefetch_bulk(prefetch.weights + expert * prefetch.expert_bytes + start,
                     min(prefetch.expert_bytes - start, int64_t{kBytes}));
}

}  // namespace fp8moe::sm90
