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
  constexpr int kBatch = kLoadsInFlight / kVectors;  // of splits
  const int splits = warp_uniform(work.splits), first_item = work.item - work.split;
  float* partials = params.partials + work.gemm * kPartialFloats;
  const auto partial = [&](int split, int vector) {
    return reinterpret_cast<float4*>(partials + (first_item + split) * params.plan.tile_rows * kTileColumns) +
           vector * kConsumerThreads + thread;
  };
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    float* values = own(vector);
    __stcg(partial(work.split, vector),
           make_float4(values[0 ^ kSwap], values[1 ^ kSwap], values[2 ^ kSwap], values[3 ^ kSwap]));
    values[0] = values[1] = values[2] = values[3] = 0.0f;
  }
  ConsumerBarrier::sync();
  int* arrivals = params.plan.counters + kSplitCounters + work.gemm * kMaxSplitItems + first_item;
  const bool is_last = ptx::increment_acquire_release_if(thread == 0, arrivals) == splits - 1;
  if (!warp_uniform(ConsumerBarrier::sync_any(is_last))) return false;

#pragma unroll 1
  for (int first = 0; first < splits; first += kBatch) {
    float4 loaded[kBatch * kVectors];
#pragma unroll
    for (int i = 0; i < kBatch * kVectors; ++i) {
      const int split = first + i / kVectors;
      loaded[i] = split < splits ? __ldcg(partial(split, i % kVectors)) : float4{};
    }
#pragma unroll
    for (int i = 0; i < kBatch * kVectors; ++i) {
      float* values = own(i % kVectors);
      values[0 ^ kSwap] += loaded[i].x, values[1 ^ kSwap] += loaded[i].y, values[2 ^ kSwap] += loaded[i].z,
          values[3 ^ kSwap] += loaded[i].w;
    }
  }
  return true;
}

}  // namespace fp8moe::sm90
