// The counters by which a CTA learns that others have stored what it needs.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/common/arguments.h"

namespace fp8moe::sm90 {

// `by_tma` says that this thread has stored the item's results, with bulk copies.
template <class Params>
FP8MOE_DEVICE void announce(const Params& params, const Work& work, bool by_tma) {
  if (work.gemm == 1 && !params.strips_done) return;
  if (by_tma) {
    ptx::wait_for_stores();
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
  }
  if (work.gemm == 1) return ptx::increment_release(params.strips_done + work.column_tile);
  ptx::increment_release(params.plan.counters + kReadyCounters + work.token_tile);
  ptx::increment_release(params.plan.counters + kFinishedCounter);
}

// A warp waits until TMA can load an item's hidden rows. Returns whether all of the first GEMM is over, since then no
// later item has to ask.
FP8MOE_DEVICE bool wait_for_hidden(const Plan& plan, const Work& work, uint32_t lane) {
  const bool asks_all = lane == 0;
  const int* counter = plan.counters + (asks_all ? kFinishedCounter : kReadyCounters + work.token_tile);
  const int wanted = work.prerequisites * (asks_all ? *plan.tile_count : 1);
  uint32_t ready;
  ptx::spin_until([&] { return (ready = __ballot_sync(~0u, ptx::load_acquire(counter) >= wanted)) >> 1 == ~0u >> 1; });
  cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
  return ready & 1;
}

}  // namespace fp8moe::sm90
