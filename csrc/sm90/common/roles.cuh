// How a layer kernel starts. Two warpgroups compute. In the third, two warps load tokens, one draws the work and loads
// weights, and one publishes results.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/common/prefetch.cuh"
#include "sm90/common/rings.cuh"

namespace fp8moe::sm90 {

constexpr int kMathRegisters = 224;
constexpr int kProducerRegisters = 56;

template <auto kCompute, auto kLoadTokens, auto kLoadWeights, auto kPublish, class Params, class Shared>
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
  if (warpgroup < kMathThreads / kWarpgroupThreads) {
    ptx::grow_registers<kMathRegisters>();
    kCompute(params, warpgroup, shared);
  } else {
    ptx::shrink_registers<kProducerRegisters>();
    const int thread = threadIdx.x - kMathThreads;
    const int warp = warp_uniform(thread / 32);
    if (warp < kTokenThreads / 32) {
      kLoadTokens(params, thread, shared);
    } else if (warp == kTokenThreads / 32) {
      kLoadWeights(params, shared);
    } else {
      kPublish(params, shared);
    }
  }
}

}  // namespace fp8moe::sm90
