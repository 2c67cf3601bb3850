// Both GEMMs of a layer on packed weights and 16-bit tokens (W8A16, W4A16), as one persistent kernel.
#pragma once

#include "common/launch.cuh"
#include "sm90/common/warp_roles.cuh"
#include "sm90/weight_only/consumer.cuh"
#include "sm90/weight_only/producer.cuh"

namespace fp8moe::sm90::weight_only {

// The consumers store their own results.
FP8MOE_DEVICE void run_store_warp(const LayerParams& params, Shared& shared) {
  announce_items(params, shared, [](const Work&) { return false; });
}

template <class Decoder, class Occupancy>
__global__ void __launch_bounds__(kThreads, Occupancy::kCtasPerSm)
    layer_kernel(const __grid_constant__ LayerParams params) {
  extern __shared__ Shared dynamic_shared[];
  take_roles<consume<Decoder, Occupancy>, produce_tokens<Decoder, Occupancy>, produce_weights<Decoder>, run_store_warp,
             Occupancy::kRegisters, Occupancy::kCtasPerSm>(params, dynamic_shared[0]);
}

template <class Decoder>
void launch_layer_kernel(LayerParams params, int device, Stream stream) {
  const auto launch_as = [&]<class Occupancy>(Occupancy) {
    constexpr auto kKernel = layer_kernel<Decoder, Occupancy>;
    lay_out_stages<Decoder, Occupancy>(params, TilingFor<Decoder>::stage_chunks(1));
    allow_shared_bytes<kKernel>(kSharedBytes<Occupancy>, device);
    launch<Overlap::kEarly>(kKernel, {params.schedule.ctas}, kThreads, kSharedBytes<Occupancy>, stream, params);
  };
  if constexpr (Decoder::Codes::kBits == 4) {
    if (params.schedule.ctas_per_sm == 2) return launch_as(TwoCtas{});
  }
  launch_as(OneCta{});
}

}  // namespace fp8moe::sm90::weight_only
