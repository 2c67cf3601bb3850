// A wide tile's sum over K, which is never split.
#pragma once

#include "common/convert.cuh"
#include "ptx/mma.cuh"
#include "sm90/products.cuh"

namespace fp8moe::sm90 {

// Scales each block. Whatever can be is done while a product runs, since the other warpgroup's product leaves time only
// for the scaling.
FP8MOE_DEVICE void sum_by_blocks(const WideTile& tile, const Weights& weights, const Slot& slot, Shared& shared,
                                 Cursor<kStages>& stage, Sums<WideTile>& sums) {
  const uint32_t own_scales =
      ptx::opaque(ptx::shared_address(shared.scales[0].tokens + slot.first_scale + tile.token(0)));
  int depth_left = warp_uniform(weights.layout.matrix.depth);
  stage.count = warp_uniform(stage.count);
  wait_for_stage(stage, shared);
#pragma unroll 1
  do {
    const uint32_t index = stage.index();
    const Operands operands(shared.stages, index, depth_left);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      float product[1][WideTile::kValues], factors[2];
      tile.wait_for_turn();
      start_products<kSteps>(tile, operands, panel, 0, product);
      tile.end_turn();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        factors[half] =
            ptx::load_shared_float(own_scales + index * uint32_t{sizeof(StageScales)} + half * 8 * sizeof(float)) *
            shared.scales[index].panels[panel];
      }
      if (panel == kPanels - 1) {
        stage.advance();
        depth_left -= kBlockK;
        if (depth_left > 0) wait_for_stage(stage, shared);
      }
      ptx::pin(factors);
      finish_products(product);
      if (panel == kPanels - 1) shared.stage_empty[index].arrive();
#pragma unroll
      for (int v = 0; v < WideTile::kValues; ++v)
        sums[panel][v] = fmaf(product[0][v], factors[v / 2 % 2], sums[panel][v]);
      ptx::pin(sums[panel]);
    }
  } while (depth_left > 0);
}

// For scales that do not change along K. The tensor cores keep the sums through a run of blocks, and the earlier runs'
// total waits in bf16, which takes a quarter of the instructions. The run is short because wgmma rounds towards zero:
// where all terms have one sign, each block in a run takes about 0.2% off the sum.
FP8MOE_DEVICE void sum_in_runs(const WideTile& tile, const Weights& weights, const Slot&, Shared& shared,
                               Cursor<kStages>& stage, Sums<WideTile>& sums) {
  constexpr int kRunDepth = 4 * kBlockK;
  int depth_left = warp_uniform(weights.layout.matrix.depth);
  stage.count = warp_uniform(stage.count);
  stage.wait_this_lap(shared.stage_full);
  float factors[kPanels][2];
#pragma unroll
  for (int i = 0; i < 2 * kPanels; ++i) {
    const StageScales& scales = shared.scales[stage.index()];
    factors[i / 2][i % 2] = scales.tokens[tile.token(i % 2 * 2)] * scales.panels[i / 2];
  }
  uint32_t earlier[kPanels][WideTile::kValues / 2] = {};
  const auto for_each_pair = [&](auto apply) {
#pragma unroll
    for (int i = 0; i < WideTile::kValues; ++i) {
      const int panel = i / (WideTile::kValues / 2), pair = i % (WideTile::kValues / 2);
      apply(sums[panel][2 * pair], sums[panel][2 * pair + 1], earlier[panel][pair], factors[panel][pair % 2]);
    }
  };
#pragma unroll 1
  for (;;) {
    const int depth_before = depth_left, depth_after = max(depth_left - kRunDepth, 0);
#pragma unroll 1
    do {
      const Operands operands(shared.stages, stage.index(), depth_left);
      wait_for_stage(stage, shared);
      ptx::wgmma_begin();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        ptx::wgmma_e4m3(sums, operands.tokens(kMmaRows * tile.warpgroup, step), operands.weights(0, 0, step),
                        step > 0 || depth_left != depth_before);
      }
      ptx::wgmma_commit();
      finish_products(sums);
      shared.stage_empty[stage.index()].arrive();
      stage.advance();
      depth_left -= kBlockK;
    } while (depth_left > depth_after);
    if (depth_left <= 0) break;
    for_each_pair([](float first, float second, uint32_t& total, float) {
      total = add_bf16_pairs(total, pack_pair<Scalar::kBf16>(first, second));
    });
  }
  for_each_pair([](float& first, float& second, uint32_t total, float factor) {
    const float2 before = unpack_pair<Scalar::kBf16>(total);
    first = (first + before.x) * factor, second = (second + before.y) * factor;
  });
}

}  // namespace fp8moe::sm90
