// The weight-only small-batch kernel's shared memory.
#pragma once

#include "sm90/common/small_batch/cluster_sums.cuh"
#include "sm90/common/small_batch/expert_groups.cuh"
#include "sm90/weight_only/small_batch/arguments.h"
#include "sm90/weight_only/tiles.cuh"

namespace fp8moe::sm90::weight_only {

using small_batch::ExpertGroups, small_batch::kMembers;

constexpr int kSmallBatchThreads = 32 * kSmallBatchWarps;
constexpr int kRowPairs = kSlabRows / 2;

static_assert(kSmallBatchThreads == small_batch::kSeats);

using Sums = float2[kSumColumns][kRowPairs];

// The tables are there only in the first stage of a run.
template <class Decoder>
struct alignas(kChunkBytes) SmallBatchStage {
  uint8_t tokens[kMembers * kChunkBytes];
  uint8_t block[Decoder::kBlockBytes];
  float4 bias[dequant::kRowGroups];
  dequant::RowScales<Decoder> row_scales[dequant::kRowGroups];
};

template <class Decoder>
struct SmallBatchShared {
  static constexpr int kStages = 92 * 1024 / kSmallBatchWarps / sizeof(SmallBatchStage<Decoder>);

  union {
    SmallBatchStage<Decoder> stages[kSmallBatchWarps][kStages];
    small_batch::GroupingScratch grouping;
  };
  alignas(16) Sums sums;
  small_batch::ClusterSums<kRowPairs> cluster_sums;
  ExpertGroups expert_groups;
};

}  // namespace fp8moe::sm90::weight_only
