// The sum over K. FP8 wgmma keeps only about 14 bits, so each block's product is scaled into fp32 sums.
#pragma once

#include "sm90/tiles.cuh"

namespace fp8moe::sm90 {

template <class Tile>
using Sums = float[kPanels][Tile::kValues];

// Starts steps [first_step, first_step + kStepCount) for kCount panels.
template <int kStepCount, int kCount, class Tile>
FP8MOE_DEVICE void start_products(const Tile& tile, const Operands& operands, int first_panel, int first_step,
                                  float (&products)[kCount][Tile::kValues]) {
  tile.wait_for_turn();
  ptx::wgmma_begin();
#pragma unroll
  for (int i = 0; i < kCount; ++i) tile.template multiply<false>(products[i], operands, first_panel + i, first_step);
#pragma unroll
  for (int step = first_step + 1; step < first_step + kStepCount; ++step) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) tile.template multiply<true>(products[i], operands, first_panel + i, step);
  }
  ptx::wgmma_commit();
  tile.end_turn();
}

template <int kCount, int kValues>
FP8MOE_DEVICE void finish_products(float (&products)[kCount][kValues]) {
  ptx::wgmma_wait();
#pragma unroll
  for (auto& product : products) ptx::pin(product);
}

// One weight scale for each panel and block.
template <class Tile>
struct CoarseScales {
  FP8MOE_DEVICE CoarseScales(const Weights&, const Work&) {}

  // Calls `meanwhile` while the block's last product is running.
  template <class Meanwhile>
  FP8MOE_DEVICE void add_block(const Tile& tile, const Operands& operands, const StageScales& scales, int /*block*/,
                               ptx::Mbarrier& empty, Sums<Tile>& sums, Meanwhile meanwhile) const {
    Sums<Tile> factors;  // few of them are distinct
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int v = 0; v < Tile::kValues; ++v) factors[panel][v] = scales.tokens[Tile::token(v)] * scales.panels[panel];
    }
#pragma unroll
    for (int first = 0; first < kPanels; first += Tile::kPanelsAtOnce) {
      const bool is_last = first + Tile::kPanelsAtOnce == kPanels;
      float products[Tile::kPanelsAtOnce][Tile::kValues];
      start_products<kSteps>(tile, operands, first, 0, products);
      if (is_last) meanwhile();
      finish_products(products);
      if (is_last) empty.arrive();
#pragma unroll
      for (int panel = first; panel < first + Tile::kPanelsAtOnce; ++panel) {
#pragma unroll
        for (int v = 0; v < Tile::kValues; ++v) {
          sums[panel][v] = fmaf(products[panel - first][v], factors[panel][v], sums[panel][v]);
        }
        ptx::pin(sums[panel]);
      }
    }
  }
};

// Any scale for each weight row and step: small blocks, and grids that do not line up with the panels.
template <class Tile>
class FineScales {
  static_assert(Tile::kPanelsAtOnce == kPanels, "needs a narrow tile, where a thread has two rows of each panel");

 public:
  FP8MOE_DEVICE FineScales(const Weights& weights, const Work& work) {
    const int k_blocks = weights.layout.matrix.k_blocks();
    const int* scale_row =
        weights.scale_row + (int64_t{work.expert} * weights.layout.tiles() + work.column_tile) * kTileColumns;
    grid_ = reinterpret_cast<const float4*>(weights.block_scale) + int64_t{work.expert} * weights.scale_rows * k_blocks;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i)
      starts_[i] = scale_row[i / 2 * kPanelRows + Tile::column(2 * i % 4)] * k_blocks;
  }

  template <class Meanwhile>
  FP8MOE_DEVICE void add_block(const Tile& tile, const Operands& operands, const StageScales& scales, int block,
                               ptx::Mbarrier& empty, Sums<Tile>& sums, Meanwhile meanwhile) const {
    float4 row_scales[kThreadRows];
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) row_scales[i] = __ldg(grid_ + starts_[i] + block);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Sums<Tile> products;
      start_products<1>(tile, operands, 0, step, products);
      if (step == kSteps - 1) meanwhile();
      finish_products(products);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
        for (int v = 0; v < Tile::kValues; ++v) {
          const float4& row = row_scales[2 * panel + v / 2 % 2];
          const float by_step[] = {row.x, row.y, row.z, row.w};
          sums[panel][v] = fmaf(products[panel][v], scales.tokens[Tile::token(v)] * by_step[step], sums[panel][v]);
        }
        ptx::pin(sums[panel]);
      }
    }
    empty.arrive();
  }

 private:
  static constexpr int kThreadRows = 2 * kPanels;

  const float4* grid_;
  int starts_[kThreadRows];
};

template <template <class> class Scales, class Tile>
FP8MOE_DEVICE void sum_over_k(const Tile& tile, const Weights& weights, const Work& work, Shared& shared,
                              Cursor<kStages>& stage, Sums<Tile>& sums) {
  const Scales<Tile> scales(weights, work);
  const MatrixLayout layout{.depth = warp_uniform(weights.layout.matrix.depth)};
  const uint32_t first_stage = ptx::shared_address(shared.stages) / 16;
  const int k_end = warp_uniform(work.k_end);
  stage.count = warp_uniform(stage.count);
  const auto wait_for = [&](Cursor<kStages> next) {
    next.wait_this_lap(shared.stage_full);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // cp.async wrote the tokens, and wgmma reads them
  };
  wait_for(stage);
#pragma unroll 1
  for (int block = warp_uniform(work.k_begin); block < k_end; ++block, stage.advance()) {
    const Operands operands{first_stage + stage.index() * uint32_t{sizeof(Stage) / 16}, layout.row_bytes(block)};
    const auto wait_for_next_if = [&](bool is_time) {
      if (is_time && block + 1 < k_end) wait_for({stage.count + 1});
    };
    scales.add_block(tile, operands, shared.scales[stage.index()], block, shared.stage_empty[stage.index()], sums,
                     [&] { wait_for_next_if(Tile::kWaitsAhead); });
    wait_for_next_if(!Tile::kWaitsAhead);
  }
}

}  // namespace fp8moe::sm90
