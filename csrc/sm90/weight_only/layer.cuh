// Both GEMMs of a layer on packed weights and 16-bit tokens (W8A16, W4A16), as one persistent kernel.
#pragma once

#include "common/launch.cuh"
#include "sm90/common/warp_roles.cuh"
#include "sm90/weight_only/consumer.cuh"
#include "sm90/weight_only/producer.cuh"

namespace fp8moe::sm90::weight_only {

// The consumers store their own results, and the store warp only tells other CTAs. That waits for the stores to reach
// L2, which would stall the consumers.
FP8MOE_DEVICE void run_store_warp(const LayerParams& params, Shared& shared) {
  if (threadIdx.x % 32 > 0) return;
  for (Cursor<kSlots> cursor;; cursor.advance()) {
    cursor.wait_this_lap(shared.slot_full);
    const Slot& slot = shared.slots[cursor.index()];
    const Work work = slot.work;
    if (work.gemm == kGemms) return;
    cursor.wait_this_lap(shared.slot_done);
    const bool has_results = slot.has_results;
    shared.slot_empty[cursor.index()].arrive();
    if (has_results) announce(params, work, false);
  }
}

template <class Decoder>
__global__ void __launch_bounds__(kThreads, 1) layer_kernel(const __grid_constant__ LayerParams params) {
  extern __shared__ Shared dynamic_shared[];
  take_roles<consume<Decoder>, produce_tokens, produce_weights<Decoder>, run_store_warp>(params, dynamic_shared[0]);
}

template <class Decoder>
void launch_layer_kernel(LayerParams params, int device, Stream stream) {
  params.stages = count_stages<Decoder>(params.schedule.tile_rows);
  allow_shared_bytes<layer_kernel<Decoder>>(sizeof(Shared), device);
  launch<Overlap::kEarly>(layer_kernel<Decoder>, {params.schedule.ctas}, kThreads, sizeof(Shared), stream, params);
}

}  // namespace fp8moe::sm90::weight_only
