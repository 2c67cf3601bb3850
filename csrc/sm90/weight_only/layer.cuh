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

template <class Decoder>
__global__ void __launch_bounds__(kThreads, 1) layer_kernel(const __grid_constant__ LayerParams params) {
  extern __shared__ Shared dynamic_shared[];
  take_roles<consume<Decoder>, produce_tokens<Decoder>, produce_weights<Decoder>, run_store_warp>(params,
                                                                                                  dynamic_shared[0]);
}

template <class Decoder>
void launch_layer_kernel(LayerParams params, int device, Stream stream) {
  lay_out_stages<Decoder>(params, TilingFor<Decoder>::stage_chunks(1));
  allow_shared_bytes<layer_kernel<Decoder>>(sizeof(Shared), device);
  launch<Overlap::kEarly>(layer_kernel<Decoder>, {params.schedule.ctas}, kThreads, sizeof(Shared), stream, params);
}

}  // namespace fp8moe::sm90::weight_only
