// Fits a call to the GPU, and launches each decoder's kernels. A small kernel of its own adds the partial sums of
// dense CTAs that shared K.
#include "common/dense/results.cuh"
#include "common/launch.cuh"
#include "sm80/arguments.h"
#include "sm80/dense/arguments.h"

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
  with_common_decoder(decoder,
                      [&]<class Decoder>(Decoder) { launch_layer_kernel<Decoder>(params, tile, gpu, stream); });
}

constexpr int kSumThreads = 128;

// A counter that let the last CTA do this would have to be zeroed by a launch of its own.
__global__ void __launch_bounds__(kSumThreads)
    sum_splits_kernel(const float4* partials, const int splits, const uint32_t vectors, const Divisor row_vectors,
                      const __grid_constant__ DenseOutput output) {
  constexpr int kLoadsInFlight = 8;
  const uint32_t vector = blockIdx.x * kSumThreads + threadIdx.x;
  if (vector >= vectors) return;
  const int row = vector / row_vectors, column = (vector - row * row_vectors.value()) * kResultColumns;
  const float4 bias = load_biases(output.bias, column);
  float4 sum{};
#pragma unroll 1
  for (int first = 0; first < splits; first += kLoadsInFlight) {
    float4 loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      loaded[i] = first + i < splits ? __ldcs(partials + (first + i) * vectors + vector) : float4{};
#pragma unroll
    for (const float4& part : loaded) sum = sum + part;
  }
  store_results(output.rows, row, column, sum + bias);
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

void launch_dense(const DenseParams& params, int device, Stream stream) {
  with_common_decoder(params.layer.gemms[1].weights.decoder,
                      [&]<class Decoder>(Decoder) { launch_dense_kernel<Decoder>(params, device, stream); });
  const int splits = params.shape.splits;
  if (splits == 1) return;
  const uint32_t row_vectors = params.output.rows.width / kResultColumns, vectors = params.shape.tokens * row_vectors;
  launch<Overlap::kNone>(sum_splits_kernel, {ceil_div(vectors, kSumThreads)}, kSumThreads, 0, stream,
                         reinterpret_cast<const float4*>(params.partials), splits, vectors, Divisor(row_vectors),
                         params.output);
}

}  // namespace fp8moe::sm80
