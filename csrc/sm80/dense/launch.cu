// Launches a decoder's dense kernel, and adds up the sums of CTAs that shared K.
#include "common/dense/results.cuh"
#include "common/launch.cuh"
#include "sm80/dense/arguments.h"

namespace fp8moe::sm80 {
namespace {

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

void launch_dense(const DenseParams& params, int device, Stream stream) {
  with_decoder(params.layer.gemms[1].weights.decoder,
               [&]<class Decoder>(Decoder) { launch_dense_kernel<Decoder>(params, device, stream); });
  const int splits = params.shape.splits;
  if (splits == 1) return;
  const uint32_t row_vectors = params.output.rows.width / kResultColumns, vectors = params.shape.tokens * row_vectors;
  launch<Overlap::kNone>(sum_splits_kernel, {ceil_div(vectors, kSumThreads)}, kSumThreads, 0, stream,
                         reinterpret_cast<const float4*>(params.partials), splits, vectors, Divisor(row_vectors),
                         params.output);
}

}  // namespace fp8moe::sm80
