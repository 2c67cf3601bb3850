// How the CTAs of a dense kernel's cluster join their parts of K. Each leaves its partial sums in shared memory. It
// then adds up the whole cluster's for its share of the tokens, in the order of K.
#pragma once

#include "common/dense/results.cuh"
#include "common/dispatch.h"
#include "common/launch.cuh"
#include "ptx/cluster.cuh"
#include "sm90/common/dense/schedule.h"
#include "sm90/common/pipeline.cuh"

namespace fp8moe::sm90 {

// One token's sums over a tile's columns.
template <int kColumns>
struct alignas(16) TokenSums {
  float columns[kColumns + kResultColumns];  // the padding spreads a column over the banks
};

// A thread has four columns of some of the tokens. The more parts a token has, the fewer tokens a thread has, so
// its loads in flight are kParts parts of several tokens.
template <int kParts, int kColumns>
FP8MOE_DEVICE void add_parts(const TokenSums<kColumns>* sums, const Work& work, const float* biases,
                             const HalfRows& output) {
  constexpr int kLoadsInFlight = 8, kTokens = kLoadsInFlight / kParts, kRowThreads = kColumns / kResultColumns;
  const int in_tile = threadIdx.x % kRowThreads * kResultColumns, column = work.column_tile * kColumns + in_tile;
  if (column >= output.width) return;
  const float4 bias = *reinterpret_cast<const float4*>(biases + in_tile);
  const int splits = kParts == 1 ? 1 : work.splits, step = splits * (kConsumerThreads / kRowThreads);
#pragma unroll 1
  for (int first = work.split + threadIdx.x / kRowThreads * splits; first < work.rows; first += kTokens * step) {
    float4 totals[kTokens];
    const auto add_from = [&](int first_part) {
      float4 loaded[kTokens][kParts];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int token = first + i / kParts * step, part = first_part + i % kParts;
        const float* source = sums[token].columns + in_tile;
        if constexpr (kParts > 1) {
          loaded[i / kParts][i % kParts] = ptx::fetch_or_zero(token < work.rows && part < splits, part, source);
        } else if (token < work.rows) {
          loaded[i][0] = *reinterpret_cast<const float4*>(source);
        }
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        float4& total = totals[i / kParts];
        total = first_part + i % kParts == 0 ? loaded[i / kParts][0] : total + loaded[i / kParts][i % kParts];
      }
    };
    add_from(0);
    if (kParts == kLoadsInFlight && splits > kParts) add_from(kParts);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (const int token = first + i * step; token < work.rows)
        store_results(output, work.first_row + token, column, totals[i] + bias);
    }
  }
}

// For all consumer threads, once they have written their sums. `biases` are the tile's, in shared memory.
template <int kColumns>
FP8MOE_DEVICE void join(const TokenSums<kColumns>* sums, const Work& work, const float* biases,
                        const HalfRows& output) {
  if (work.splits == 1) {
    ConsumerBarrier::sync();
    return add_parts<1>(sums, work, biases, output);
  }
  ptx::share_with_cluster();
  with_first_to_hold<std::array{2, 4, kMaxSplits / 2}>(
      work.splits, [&]<int kParts>() { add_parts<kParts>(sums, work, biases, output); });
  // Shared memory must outlive the others' reads.
  ptx::cluster_arrive();
  ptx::cluster_wait();
}

// Asks the driver, of a dense kernel whose CTAs each take an SM and that may have large clusters.
ClusterRoom room_for(auto* kernel, int threads, size_t shared_bytes, int device) {
  cudaLaunchConfig_t config{dim3(kMaxSplits), dim3(threads), shared_bytes};
  int largest;  // a slice of a GPU may have no GPC large enough for kMaxSplits
  check_cuda(cudaOccupancyMaxPotentialClusterSize(&largest, kernel, &config));
  ClusterRoom room{0, count_multiprocessors(device)};
  for (int size = 2; size <= std::min(largest, kMaxSplits); ++size) {
    cudaLaunchAttribute cluster = cluster_attribute(size);
    config.gridDim = dim3(size), config.attrs = &cluster, config.numAttrs = 1;
    check_cuda(cudaOccupancyMaxActiveClusters(&room[size], kernel, &config));
  }
  return room;
}

}  // namespace fp8moe::sm90
