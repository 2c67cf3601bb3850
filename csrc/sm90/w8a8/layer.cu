// Both GEMMs of a layer on FP8 weights and FP8 tokens (W8A8), as one persistent kernel.
#include "common/launch.cuh"
#include "sm90/common/warp_roles.cuh"
#include "sm90/w8a8/consumer.cuh"
#include "sm90/w8a8/producer.cuh"
#include "sm90/w8a8/store.cuh"

namespace fp8moe::sm90::w8a8 {
namespace {

template <LayerKind kKind>
__global__ void __launch_bounds__(kThreads, 1) layer_kernel(const __grid_constant__ LayerParams params) {
  extern __shared__ Shared dynamic_shared[];
  take_roles<consume<kKind>, produce_tokens, produce_weights<kKind>, run_store_warp>(params, dynamic_shared[0]);
}

template <LayerKind kKind>
void launch_as(const LayerParams& params, int device, Stream stream) {
  allow_shared_bytes<layer_kernel<kKind>>(sizeof(Shared), device);
  launch<Overlap::kEarly>(layer_kernel<kKind>, {params.schedule.ctas, params.schedule.cluster}, kThreads,
                          sizeof(Shared), stream, params);
}

}  // namespace

void launch_layer(const LayerParams& params, int device, Stream stream) {
  if (params.fine_scales) return launch_as<LayerKind::kFineScales>(params, device, stream);
  const WeightLayout& first = params.gemms[0].weights.layout;
  if (first.has_half_panels(first.tiles() - 1)) return launch_as<LayerKind::kHalfPanels>(params, device, stream);
  launch_as<LayerKind::kPlain>(params, device, stream);
}

}  // namespace fp8moe::sm90::w8a8
