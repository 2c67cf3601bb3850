// Both GEMMs of a layer on FP8 weights and FP8 tokens (W8A8), as one persistent kernel.
#include "common/launch.cuh"
#include "sm90/common/warp_roles.cuh"
#include "sm90/w8a8/consumer.cuh"
#include "sm90/w8a8/producer.cuh"
#include "sm90/w8a8/store.cuh"

namespace fp8moe::sm90::w8a8 {
namespace {

template <bool kFine>
__global__ void __launch_bounds__(kThreads, 1) layer_kernel(const __grid_constant__ LayerParams params) {
  extern __shared__ Shared dynamic_shared[];
  take_roles<consume<kFine>, produce_tokens, produce_weights<kFine>, run_store_warp>(params, dynamic_shared[0]);
}

template <bool kFine>
void launch_as(const LayerParams& params, int device, Stream stream) {
  allow_shared_bytes<layer_kernel<kFine>>(sizeof(Shared), device);
  launch<Overlap::kEarly>(layer_kernel<kFine>, {params.schedule.ctas, params.schedule.cluster}, kThreads,
                          sizeof(Shared), stream, params);
}

}  // namespace

void launch_layer(const LayerParams& params, int device, Stream stream) {
  params.fine_scales ? launch_as<true>(params, device, stream) : launch_as<false>(params, device, stream);
}

}  // namespace fp8moe::sm90::w8a8
