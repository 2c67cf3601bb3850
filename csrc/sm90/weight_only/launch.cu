// Launches the kernel of each GEMM's decoder.
#include "common/launch.cuh"
#include "sm90/weight_only/dense/arguments.h"

namespace fp8moe::sm90::weight_only {

void launch_layer(const LayerParams& params, int device, Stream stream) {
  const auto launch_for = [&](int gemm, const LayerParams& own) {
    dequant::with_common_decoder(own.gemms[gemm].weights.decoder,
                                 [&]<class Decoder>(Decoder) { launch_layer_kernel<Decoder>(own, device, stream); });
  };
  if (!params.intermediate.data || params.gemms[0].weights.decoder == params.gemms[1].weights.decoder)
    return launch_for(1, params);
  LayerParams first = params, second = params;
  first.schedule.gemms[1] = second.schedule.gemms[0] = {};
  second.prefetch = {};
  launch_for(0, first);
  launch_for(1, second);
}

ClusterRoom cluster_room(dequant::DecoderId decoder, int device) {
  return dequant::with_decoder(decoder,
                               [&]<class Decoder>(Decoder) { return once_per_device<query_room<Decoder>>(device); });
}

void launch_dense(const DenseParams& params, int device, Stream stream) {
  dequant::with_decoder(params.layer.gemms[1].weights.decoder,
                        [&]<class Decoder>(Decoder) { launch_dense_kernel<Decoder>(params, device, stream); });
}

}  // namespace fp8moe::sm90::weight_only
