// How a layer kernel starts. Two warpgroups are the consumers. The third has the producers, two warps for tokens and
// one that is the tile scheduler and loads weights, and the store warp.
#pragma once

#include "common/routing.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/common/arguments.h"
#include "sm90/common/pipeline.cuh"

namespace fp8moe::sm90 {

// Keeps DRAM busy while the plan is being made, which takes about as long as reading 16 MB. Each CTA brings its own
// piece of some expert in use into L2. Which piece hardly matters: all will be read. Time this with several copies of
// the weights: with one, prefetched lines survive until the next call and look like a gain.
FP8MOE_DEVICE void prefetch_weights(const Prefetch& prefetch) {
  constexpr int kBytes = 128 << 10;
  const int expert = some_expert_in_use(prefetch.routing, prefetch.counts, blockIdx.x);
  const int64_t start = blockIdx.x * prefetch.spacing;
  if (expert < 0 || start >= prefetch.expert_bytes) return;  // the pieces are one for each SM
  ptx::prefetch_bulk(prefetch.weights + expert * prefetch.expert_bytes + start,
                     min(prefetch.expert_bytes - start, int64_t{kBytes}));
}

constexpr int kConsumerRegisters = 224;

// What the consumers leave of those that the threads start with.
constexpr int producer_registers(int consumer_registers, int ctas_per_sm = 1) {
  return 3 * (65536 / ctas_per_sm / kThreads / 8 * 8) - 2 * consumer_registers;
}

template <auto kConsume, auto kProduceTokens, auto kProduceWeights, auto kRunStoreWarp,
          int kRegisters = kConsumerRegisters, int kCtasPerSm = 1, class Params, class Shared>
FP8MOE_DEVICE void take_roles(const Params& params, Shared& shared) {
  if (threadIdx.x == 32 && params.prefetch.weights) prefetch_weights(params.prefetch);
  if (threadIdx.x == 0) {
    shared.init_barriers();
    ptx::publish_barriers_to_cluster();
  }
  __syncthreads();
  if (params.schedule.cluster > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // only now, because the combine reads the plan before its own wait

  const int warpgroup = warp_uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup < kConsumerThreads / kWarpgroupThreads) {
    ptx::grow_registers<kRegisters>();
    kConsume(params, warpgroup, shared);
  } else {
    ptx::shrink_registers<producer_registers(kRegisters, kCtasPerSm)>();
    const int thread = threadIdx.x - kConsumerThreads;
    const int warp = warp_uniform(thread / 32);
    if (warp < kTokenThreads / 32) {
      kProduceTokens(params, thread, shared);
    } else if (warp == kTokenThreads / 32) {
      kProduceWeights(params, shared);
    } else {
      kRunStoreWarp(params, shared);
    }
  }
}

}  // namespace fp8moe::sm90
