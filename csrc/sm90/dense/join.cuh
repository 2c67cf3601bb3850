// The end of both dense kernels. Each CTA leaves its sums in shared memory. It then adds up the whole cluster's for its
// share of the tokens, in the order of K.
#pragma once

#include "dense/results.cuh"
#include "ptx/cluster.cuh"
#include "sm90/rings.cuh"

namespace fp8moe::sm90 {

template <int kTokens, int kColumns>
struct alignas(16) TileSums {
  float rows[kTokens][kColumns + kResultColumns];  // the padding spreads a column over the banks

  // For all math threads, once they have written their sums. `biases` are the tile's, in shared memory.
  FP8MOE_DEVICE void join(const Work& work, const float* biases, const HalfRows& output) const {
    if (work.splits > 1) {
      ptx::cluster_arrive_releasing();
      ptx::cluster_wait();
    } else {
      MathBarrier::sync();
    }
    const int in_tile = threadIdx.x % kRowThreads * kResultColumns, column = work.column_tile * kColumns + in_tile;
    const int step = work.splits * (kMathThreads / kRowThreads), end = column < output.width ? work.rows : 0;
    const float4 bias = *reinterpret_cast<const float4*>(biases + in_tile);
#pragma unroll 1
    for (int first = work.split + threadIdx.x / kRowThreads * work.splits; first < end; first += kTokenBatch * step) {
      float4 sums[kTokenBatch] = {};
      add_splits(work, first, step, in_tile, sums);
#pragma unroll
      for (int i = 0; i < kTokenBatch; ++i) {
        if (first + i * step < end) store_results(output, work.first_row + first + i * step, column, sums[i] + bias);
      }
    }
    // Shared memory must outlive the others' reads.
    if (work.splits > 1) {
      ptx::cluster_arrive();
      ptx::cluster_wait();
    }
  }

 private:
  static constexpr int kRowThreads = kColumns / kResultColumns;
  static constexpr int kLoadsInFlight = 8;
  static constexpr int kTokenBatch = kTokens <= 16 ? 1 : kTokens <= 32 ? 2 : 4;

  FP8MOE_DEVICE void add_splits(const Work& work, int first_token, int step, int in_tile,
                                float4 (&sums)[kTokenBatch]) const {
#pragma unroll 1
    for (int first_split = 0; first_split < work.splits; first_split += kLoadsInFlight / kTokenBatch) {
      float4 loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int split = first_split + i / kTokenBatch, token = first_token + i % kTokenBatch * step;
        loaded[i] = ptx::fetch_or_zero(split < work.splits && token < work.rows, split, &rows[token][in_tile]);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) sums[i % kTokenBatch] = sums[i % kTokenBatch] + loaded[i];
    }
  }
};

}  // namespace fp8moe::sm90
