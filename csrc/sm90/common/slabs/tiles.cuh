// A warp's tile, which is one slab times all of an item's tokens.
#pragma once

#include "dequant/accumulators.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/common/pipeline.cuh"
#include "sm90/common/slabs/arguments.h"

namespace fp8moe::sm90::slabs {

static_assert(kTileSlabs == kConsumerWarps);

using dequant::kFragments;
using dequant::kGroupRows;
using dequant::kTokenBlock;

template <int kTokens>
struct WarpTile {
  static constexpr int kWarpBlocks = kTokens / kTokenBlock;
  static constexpr int kWarpSlabs = 1;
};

template <int kTokens>
using Accumulators = dequant::Accumulators<WarpTile<kTokens>>;

template <int kTokens>
FP8MOE_DEVICE void pin_accumulators(Accumulators<kTokens>& accum) {
#pragma unroll
  for (int i = 0; i < kTokens / kTokenBlock * kFragments; ++i) ptx::pin(accum[i / kFragments][0][i % kFragments]);
}

template <int kMostTokens, int kTokens>
FP8MOE_DEVICE void with_tile_of(uint32_t tokens, auto visit) {
  if constexpr (kTokens < kMostTokens) {
    if (tokens != kTokens) [[likely]]
      return with_tile_of<kMostTokens, kTokens + kTileGranule>(tokens, visit);
  }
  visit.template operator()<kTokens>();
}

// Calls `visit` with the smallest tile that holds these rows. The two smallest follow on in the code, as their items
// are the shortest. The rest are one jump away, where a chain of inequalities would miss the instruction cache at each.
template <int kMostTokens>
FP8MOE_DEVICE void with_tile_for(uint32_t rows, auto visit) {
  if (rows > kTileGranule) return with_tile_of<kMostTokens, 2 * kTileGranule>(round_up(rows, kTileGranule), visit);
  if (rows > kTokenBlock) return visit.template operator()<kTileGranule>();
  visit.template operator()<kTokenBlock>();
}

// The slabs in the panel of this thread's warpgroup.
FP8MOE_DEVICE int own_panel_slabs(const Gemm& gemm, const Work& work, uint32_t thread) {
  return gemm.order.slabs_from(work.column_tile * kTileSlabs + thread / kWarpgroupThreads * kPanelSlabs);
}

// For a warpgroup whose panel lies past the matrix's last.
FP8MOE_DEVICE void skip_stages(const Work& work, StageCursor& stage, auto& shared) {
#pragma unroll 1
  for (int blocks = warp_uniform(work.k_end - work.k_begin); blocks > 0; --blocks, stage.advance()) {
    stage.wait_this_lap(shared.stage_full);
    shared.stage_empty[stage.index()].arrive();
  }
}

}  // namespace fp8moe::sm90::slabs
