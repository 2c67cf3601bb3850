// Joins the parts of a tile whose K was split between CTAs.
#pragma once

#include "ptx/grid.cuh"
#include "sm90/common/pipeline.cuh"

namespace fp8moe::sm90 {

// Leaves this item's share of a split tile in the workspace. The last CTA to do so gets true and the whole sum, added
// in the order of K, so the bits do not depend on which CTA that is. `own(i)` points to the i-th four of this thread's
// accumulators.
//
// Storing them as vectors pins their registers. kSwap exchanges neighbours, for accumulators that would otherwise share
// a register bank with the products that are added to them.
template <int kVectors, bool kSwap = false, int kLoadsInFlight = 16, class Params, class Own>
FP8MOE_DEVICE bool join_splits(uint32_t thread, const Params& params, const Work& work, Own own) {
  constexpr int kBatch = std::max(kLoadsInFlight / kVectors, 1);  // of splits
  constexpr int kRun = std::min(kLoadsInFlight, kVectors);        // of one split's vectors
  const int splits = warp_uniform(work.splits), first_item = work.item - work.split;
  // Two parts give the same bits in either order, so where loading its own again takes time, a CTA keeps it.
  const int kept = kBatch == 1 && splits == 2 ? warp_uniform(work.split) : -1;
  float* partials = params.partials + (1 - work.gemm) * kPartialFloats;
  const auto partial = [&](int split, int vector) {
    return reinterpret_cast<float4*>(partials + (first_item + split) * work.split_rows * kTileColumns) +
           vector * kConsumerThreads + thread;
  };
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    float* values = own(vector);
    __stcg(partial(work.split, vector),
           make_float4(values[0 ^ kSwap], values[1 ^ kSwap], values[2 ^ kSwap], values[3 ^ kSwap]));
    if (kept < 0) values[0] = values[1] = values[2] = values[3] = 0.0f;
  }
  ConsumerBarrier::sync();
  int* arrivals = params.plan.counters + kSplitCounters + work.gemm * kMaxSplitItems + first_item;
  const bool is_last = ptx::increment_acquire_release_if(thread == 0, arrivals) == splits - 1;
  if (!warp_uniform(ConsumerBarrier::sync_any(is_last))) return false;

#pragma unroll 1
  for (int first = 0; first < splits; first += kBatch) {
    if (kBatch == 1 && first == kept) continue;
#pragma unroll
    for (int run = 0; run < kVectors; run += kRun) {
      float4 loaded[kBatch * kRun];
#pragma unroll
      for (int i = 0; i < kBatch * kRun; ++i) {
        const int split = first + i / kRun;
        const bool is_wanted = split < splits && run + i % kRun < kVectors;
        loaded[i] = is_wanted ? __ldcg(partial(split, run + i % kRun)) : float4{};
      }
#pragma unroll
      for (int i = 0; i < kBatch * kRun && run + i % kRun < kVectors; ++i) {
        float* values = own(run + i % kRun);
        values[0 ^ kSwap] += loaded[i].x, values[1 ^ kSwap] += loaded[i].y, values[2 ^ kSwap] += loaded[i].z,
            values[3 ^ kSwap] += loaded[i].w;
      }
    }
  }
  return true;
}

}  // namespace fp8moe::sm90
