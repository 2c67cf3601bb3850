// The steps of a block of K that every loop over K shares. FP8 wgmma keeps only about 14 bits, so the loops move its
// products into sums of their own.
#pragma once

#include "sm90/w8a8/tiles.cuh"

namespace fp8moe::sm90::w8a8 {

// Starts steps [first_step, first_step + kStepCount) for kCount panels.
template <int kStepCount, int kCount, class Tile>
FP8MOE_DEVICE void start_products(const Tile& tile, const Operands& operands, int first_panel, int first_step,
                                  float (&products)[kCount][Tile::kValues]) {
  ptx::wgmma_begin();
#pragma unroll
  for (int i = 0; i < kCount; ++i) tile.template multiply<false>(products[i], operands, first_panel + i, first_step);
#pragma unroll
  for (int step = first_step + 1; step < first_step + kStepCount; ++step) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) tile.template multiply<true>(products[i], operands, first_panel + i, step);
  }
  ptx::wgmma_commit();
}

template <int kCount, int kValues>
FP8MOE_DEVICE void finish_products(float (&products)[kCount][kValues]) {
  ptx::wgmma_wait();
#pragma unroll
  for (auto& product : products) ptx::pin(product);
}

FP8MOE_DEVICE void wait_for_stage(Cursor<kStages> stage, Shared& shared) {
  stage.wait_this_lap(shared.stage_full);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // cp.async wrote the tokens, and wgmma reads them
}

}  // namespace fp8moe::sm90::w8a8
