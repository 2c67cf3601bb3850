// The W8A8 small-batch kernel's warps and shared memory.
#pragma once

#include "ptx/barrier.cuh"
#include "sm90/common/small_batch/cluster_sums.cuh"
#include "sm90/common/small_batch/expert_groups.cuh"
#include "sm90/w8a8/small_batch/arguments.h"

namespace fp8moe::sm90::w8a8::few_tokens {

using small_batch::Block, small_batch::Schedule, small_batch::ScheduleShape, small_batch::ExpertGroups,
    small_batch::Tile;
using small_batch::kMaxTokens, small_batch::kMembers, small_batch::kStepBlocks;

constexpr int kConsumerThreads = 128;
constexpr int kStages = 5;  // a sixth gains at most 1% on an H100
constexpr int kThreads = kConsumerThreads + 32 * kStages;
constexpr int kTileRows = kHalves * kHalfRows;

static_assert(kStepBlocks * kMembers == kSwizzleRows && kThreads >= small_batch::kSeats);

// One step. The rows of absent members keep stale bytes, which reach only products that are dropped.
struct alignas(1024) Stage {
  uint8_t weights[kStepBlocks][kTileRows * kBlockK];
  uint8_t tokens[kStepBlocks * kMembers * kBlockK];  // both blocks' rows, as the 8 columns of one wgmma
};

struct alignas(8) Member {
  float factor;
  int column;  // of the sums, or -1 for an absent member
};

// A block's product is multiplied by its row's factor and its member's. Plain weights need nothing else.
struct alignas(16) BlockFactors {
  float rows[kTileRows];
  float bias[kTileRows];  // zeros, except with a group's first block
  Member members[kMembers];
  float bias_factors[kMembers];
  int row_bytes;
};

// A tile's sums, apart for each block of a step. The first GEMM's tiles take turns at two sets of columns, so one
// barrier a tile is enough.
struct alignas(16) Sums {
  float values[kMaxTokens][kStepBlocks][kTileRows + 8];  // the padding spreads a warp's lanes over the banks

  static constexpr int kColumnFloats = sizeof(values[0]) / sizeof(float);

  static FP8MOE_DEVICE int first_column(int gemm, int turn) { return gemm == 0 ? (turn & 1) * kMembers : 0; }
};

struct Shared {
  union {
    Stage stages[kStages];
    small_batch::GroupingScratch grouping;
  };
  BlockFactors factors[kStages][kStepBlocks];
  Sums sums;
  small_batch::ClusterSums<kHalfRows> cluster_sums;
  ExpertGroups expert_groups;
  ptx::Mbarrier full[kStages], empty[kStages];

  FP8MOE_DEVICE void init_barriers() {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(32);
      empty[i].init(kConsumerThreads);
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
};

static_assert(2 * (sizeof(Shared) + 1024) <= 228 * 1024, "an SM must hold a CTA of each GEMM");

}  // namespace fp8moe::sm90::w8a8::few_tokens
