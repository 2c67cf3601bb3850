// Fits a call to the GPU, and launches each decoder's kernel.
#include "common/launch.cuh"
#include "sm80/arguments.h"

namespace fp8moe::sm80 {
namespace {

// mma.sync's 16-bit operations for each SM and clock. Parts with less shared memory have half-size tensor cores.
int tensor_operations(int shared_bytes) { return shared_bytes >= kA100SharedBytes ? 2048 : 1024; }

Gpu query_gpu(int device) {
  const auto attribute = [&](cudaDeviceAttr name) { return device_attribute(name, device); };
  const int multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  const float operations = float(attribute(cudaDevAttrClockRate)) * multiprocessors * tensor_operations(shared_bytes);
  const float bytes = 2.0f * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  return {multiprocessors, std::min(shared_bytes, kA100SharedBytes), operations / std::max(bytes, 1.0f), device};
}

void launch_decoder(const LayerParams& params, DecoderId decoder, TileId tile, const Gpu& gpu, Stream stream) {
  with_decoder(decoder, [&]<class Decoder>(Decoder) { launch_layer_kernel<Decoder>(params, tile, gpu, stream); });
}

}  // namespace

// Asking for a clock takes the driver about a millisecond.
Gpu describe_gpu(int device) { return once_per_device<query_gpu>(device); }

void launch_layer(const LayerParams& params, TileId tile, const Gpu& gpu, Stream stream) {
  const DecoderId first = params.gemms[0].weights.decoder, second = params.gemms[1].weights.decoder;
  if (params.schedule.gemms[0].slabs == 0 || first == second) return launch_decoder(params, second, tile, gpu, stream);
  for (int gemm = 0; gemm < kGemms; ++gemm) {
    LayerParams alone = params;
    alone.schedule.gemms[1 - gemm] = {};
    launch_decoder(alone, gemm == 0 ? first : second, tile, gpu, stream);
  }
}

}  // namespace fp8moe::sm80
