// A wide tile's sum over K, which is never split.
#pragma once

#include "ptx/mma.cuh"
#include "sm90/w8a8/products.cuh"

namespace fp8moe::sm90::w8a8 {

// Scales each block. Whatever can be is done while a product runs, since the other warpgroup's product leaves time only
// for the scaling.
//
// It does so even where no weight scale changes along K. wgmma rounds towards zero, so where all terms have one sign
// each further block left in the tensor cores takes about 0.2% off the sum. And tokens would need one scale for all
// those blocks, which with a few outlier channels doubles the error.
FP8MOE_DEVICE void sum_wide(const WideTile& tile, const Weights& weights, const Slot& slot, Shared& shared,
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

}  // namespace fp8moe::sm90::w8a8
