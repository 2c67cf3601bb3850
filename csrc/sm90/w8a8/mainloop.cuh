// The loops over K, one for wide tiles and one for the narrower. FP8 wgmma keeps only about 14 bits, so both promote
// each block's products into fp32 accumulators of their own.
#pragma once

#include "ptx/mma.cuh"
#include "sm90/w8a8/tiles.cuh"

namespace fp8moe::sm90::w8a8 {

// Starts steps [first_step, first_step + kStepCount) for kCount panels.
template <int kStepCount, int kCount, class Tile>
FP8MOE_DEVICE void start_products(const Tile& tile, const Operands& operands, int first_panel, int first_step,
                                  float (&products)[kCount][Tile::kValues]) {
  const auto multiply = [&]<bool kAccumulate>(int step) {
    if constexpr (std::is_same_v<Tile, HalfWideTile> || std::is_same_v<Tile, HalfPanelTile>) {
      tile.template multiply<kAccumulate>(reinterpret_cast<float (&)[kCount * Tile::kValues]>(products), operands, 0,
                                          step);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        tile.template multiply<kAccumulate>(products[i], operands, first_panel + i, step);
    }
  };
  ptx::wgmma_begin();
  multiply.template operator()<false>(first_step);
#pragma unroll
  for (int step = first_step + 1; step < first_step + kStepCount; ++step) multiply.template operator()<true>(step);
  ptx::wgmma_commit();
}

template <int kCount, int kValues>
FP8MOE_DEVICE void finish_products(float (&products)[kCount][kValues]) {
  ptx::wgmma_wait();
#pragma unroll
  for (auto& product : products) ptx::pin(product);
}

FP8MOE_DEVICE void wait_for_stage(Cursor<kStages> stage, bool is_gathered, Shared& shared) {
  stage.wait_this_lap(shared.stage_full);
  if (is_gathered)
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // cp.async wrote the tokens, and wgmma reads them
}

struct BlockScales {
  const float* panels;
  const float* tokens;
};

// One weight scale for each panel and block. A tile has kCount panels, which is one only where there is one expert.
template <class Tile, int kCount = kPanels>
struct CoarseScales {
  FP8MOE_DEVICE CoarseScales(const Tile&, const Weights&, const Work&) {}

  FP8MOE_DEVICE void add_block(const Tile& tile, const Operands& operands, const BlockScales& scales, int /*block*/,
                               ptx::Mbarrier& empty, Accumulators<Tile, kCount>& accum) const {
    Accumulators<Tile, kCount> factors, products;  // few of the factors are distinct
#pragma unroll
    for (int panel = 0; panel < kCount; ++panel) {
#pragma unroll
      for (int v = 0; v < Tile::kValues; ++v) factors[panel][v] = scales.tokens[tile.token(v)] * scales.panels[panel];
    }
    if constexpr (Tile::kTakesTurns) tile.wait_for_turn();
    start_products<kSteps>(tile, operands, 0, 0, products);
    if constexpr (Tile::kTakesTurns) tile.end_turn();
    finish_products(products);
    empty.arrive();
#pragma unroll
    for (int panel = 0; panel < kCount; ++panel) {
#pragma unroll
      for (int v = 0; v < Tile::kValues; ++v)
        accum[panel][v] = fmaf(products[panel][v], factors[panel][v], accum[panel][v]);
      ptx::pin(accum[panel]);
    }
  }
};

// Any scale for each weight row and step: small blocks, and grids that do not line up with the panels.
template <class Tile, int kCount = kPanels>
class FineScales {
 public:
  FP8MOE_DEVICE FineScales(const Tile& tile, const Weights& weights, const Work& work) {
    const int k_blocks = weights.layout.matrix.k_blocks();
    const int* scale_row =
        weights.scale_row + (int64_t{work.expert} * weights.layout.tiles() + work.column_tile) * (kCount * kPanelRows);
    grid_ = reinterpret_cast<const float4*>(weights.block_scale) + int64_t{work.expert} * weights.scale_rows * k_blocks;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i)
      starts_[i] = scale_row[i / 2 * kPanelRows + tile.column(2 * i % 4)] * k_blocks;
  }

  FP8MOE_DEVICE void add_block(const Tile& tile, const Operands& operands, const BlockScales& scales, int block,
                               ptx::Mbarrier& empty, Accumulators<Tile, kCount>& accum) const {
    float4 row_scales[kThreadRows];
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) row_scales[i] = __ldg(grid_ + starts_[i] + block);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Accumulators<Tile, kCount> products;
      start_products<1>(tile, operands, 0, step, products);
      finish_products(products);
#pragma unroll
      for (int panel = 0; panel < kCount; ++panel) {
#pragma unroll
        for (int v = 0; v < Tile::kValues; ++v) {
          const float4& row = row_scales[2 * panel + v / 2 % 2];
          const float by_step[] = {row.x, row.y, row.z, row.w};
          accum[panel][v] = fmaf(products[panel][v], scales.tokens[tile.token(v)] * by_step[step], accum[panel][v]);
        }
        ptx::pin(accum[panel]);
      }
    }
    empty.arrive();
  }

 private:
  static constexpr int kThreadRows = 2 * kCount;

  const float4* grid_;
  int starts_[kThreadRows];
};

template <class Scales, class Tile>
FP8MOE_DEVICE void narrow_mainloop(const Tile& tile, const Weights& weights, const Slot& slot, bool is_gathered,
                                   Shared& shared, Cursor<kStages>& stage, Accumulators<Tile>& accum) {
  const Work& work = slot.work;
  const int first_scale = slot.first_scale;
  const Scales scales(tile, weights, work);
  const int depth = warp_uniform(weights.layout.matrix.depth), k_end = warp_uniform(work.k_end);
  stage.count = warp_uniform(stage.count);
#pragma unroll 1
  for (int block = warp_uniform(work.k_begin); block < k_end; ++block, stage.advance()) {
    wait_for_stage(stage, is_gathered, shared);
    const Operands operands(shared.stages, stage.index(), depth - block * kBlockK);
    const StageScales& own = shared.scales[stage.index()];
    scales.add_block(tile, operands, {own.panels, own.tokens + first_scale}, block, shared.stage_empty[stage.index()],
                     accum);
  }
}

// Each block is scaled. Whatever can be is done while a product runs, since the other
// warpgroup's product leaves time only for the scaling. Even so every instruction in this loop costs time, as do the
// producers'.
//
// Blocks are scaled even where no weight scale changes along K. wgmma rounds towards zero, so where all terms have one
// sign each further block left in the tensor cores takes about 0.2% off the sum. And tokens would need one scale for
// all those blocks, which with a few outlier channels doubles the error.
FP8MOE_DEVICE void wide_mainloop(const WideTile& tile, const Weights& weights, const Slot& slot, bool is_gathered,
                                 Shared& shared, Cursor<kStages>& stage, Accumulators<WideTile>& accum) {
  const uint32_t own_scales =
      ptx::opaque(ptx::shared_address(shared.scales[0].tokens + slot.first_scale + tile.token(0)));
  const int end = min(weights.layout.matrix.depth, slot.work.k_end * kBlockK);
  int depth_left = warp_uniform(end - slot.work.k_begin * kBlockK);
  stage.count = warp_uniform(stage.count);
  wait_for_stage(stage, is_gathered, shared);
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
        if (depth_left > 0) wait_for_stage(stage, is_gathered, shared);
      }
      ptx::pin(factors);
      finish_products(product);
      if (panel == kPanels - 1) shared.stage_empty[index].arrive();
#pragma unroll
      for (int v = 0; v < WideTile::kValues; ++v)
        accum[panel][v] = fmaf(product[0][v], factors[v / 2 % 2], accum[panel][v]);
      ptx::pin(accum[panel]);
    }
  } while (depth_left > 0);
}

}  // namespace fp8moe::sm90::w8a8
