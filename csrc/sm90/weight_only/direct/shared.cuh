// The direct kernel's shared memory. Each warp has a ring of its own, which it fills itself.
#pragma once

#include "ptx/barrier.cuh"
#include "sm90/common/direct/teams.cuh"
#include "sm90/weight_only/chunk.cuh"
#include "sm90/weight_only/direct/arguments.h"
#include "sm90/weight_only/direct/walk.h"

namespace fp8moe::sm90::weight_only {

using direct::kMaxTokens;

constexpr int kDirectThreads = 32 * kDirectWarps;
constexpr int kTilePairs = kMaxTokens * kSlabRows / 2;  // of a tile's sums: [token][two neighbouring rows]

// The tables are there only in the first stage of a run.
template <class Decoder>
struct alignas(kChunkBytes) DirectStage {
  uint8_t tokens[kMaxTokens * kChunkBytes];
  uint8_t block[Decoder::kBlockBytes];
  float4 bias[dequant::kRowGroups];
  dequant::RowScales<Decoder> row_scales[dequant::kRowGroups];
};

template <class Decoder>
struct DirectShared {
  static constexpr int kStages = 92 * 1024 / kDirectWarps / sizeof(DirectStage<Decoder>);

  DirectStage<Decoder> stages[kDirectWarps][kStages];
  alignas(16) float2 warp_sums[2][kDirectWarps][kTilePairs];  // for tiles in turn
  float2 cta_sums[direct::kMaxCluster - 1][kTilePairs];
  direct::Teams teams;
  ptx::Mbarrier cta_sums_landed;
};

}  // namespace fp8moe::sm90::weight_only
