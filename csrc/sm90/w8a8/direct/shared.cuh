// The direct kernel's shared memory.
#pragma once

#include "ptx/barrier.cuh"
#include "sm90/common/direct/teams.cuh"
#include "sm90/w8a8/direct/arguments.h"

namespace fp8moe::sm90::w8a8 {

using direct::Block, direct::Member, direct::Schedule, direct::ScheduleShape, direct::Teams, direct::Tile;
using direct::kMaxCluster, direct::kMaxTokens, direct::kStepBlocks;

constexpr int kMathThreads = 128;
constexpr int kStages = 5;
constexpr int kThreads = kMathThreads + 32 * kStages;
constexpr int kTileRows = kHalves * kHalfRows;

static_assert(kStepBlocks * kMaxTokens == kSwizzleRows);

// One step.
struct alignas(1024) Stage {
  uint8_t weights[kStepBlocks][kTileRows * kBlockK];
  uint8_t tokens[kStepBlocks * kMaxTokens * kBlockK];  // both blocks' rows, as the 8 columns of one wgmma
};

// A block's product is multiplied by its row's factor and its token's.
struct alignas(16) BlockFactors {
  float rows[kTileRows];
  float tokens[kMaxTokens];
  int row_bytes;
};

struct Shared {
  Stage stages[kStages];
  BlockFactors factors[kStages][kStepBlocks];
  float2 handed_over[kMaxCluster - 1][kMathThreads];  // sums from other threads or CTAs
  Teams teams;
  ptx::Mbarrier full[kStages], empty[kStages], all_handed_over;

  FP8MOE_DEVICE void init_barriers() {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(32);
      empty[i].init(kMathThreads);
    }
    all_handed_over.init(1);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
};

static_assert(2 * (sizeof(Shared) + 1024) <= 228 * 1024, "an SM must hold a CTA of each GEMM");

}  // namespace fp8moe::sm90::w8a8
