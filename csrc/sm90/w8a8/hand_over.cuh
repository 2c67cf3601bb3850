// A tile's results go to shared memory as they will lie in global memory. The publisher stores them from there with
// TMA, while the math warps go on to the next tile.
#pragma once

#include "quant/group.cuh"
#include "sm90/w8a8/tiles.cuh"

namespace fp8moe::sm90::w8a8 {

// Four lanes hold a token's group.
FP8MOE_DEVICE void hand_over_hidden(const WideTile& tile, const WeightLayout& layout, const Work& work,
                                    float (&values)[WideTile::kValues], Shared& shared) {
  constexpr int kPairs = WideTile::kValues / 4;
  // Columns past the last were computed from stale shared memory.
  if (const int columns = warp_uniform(layout.matrix.panel_rows(work.column_tile)); columns < kPanelRows) [[unlikely]] {
#pragma unroll
    for (int v = 0; v < WideTile::kValues; ++v) values[v] = v / 4 * 8 < columns ? values[v] : 0.0f;
  }
  uint32_t pairs[2][kPairs];
  float scales[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      pairs[half][i] = pack_pair<Scalar::kBf16>(values[4 * i + 2 * half], values[4 * i + 2 * half + 1]);
    scales[half] = group_scale<Scalar::kBf16, 4>(pairs[half]);
  }
  const int token = tile.token(0), first = swizzled_offset(token, 0, kBlockK) + tile.column(0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float inverse = ptx::reciprocal(scales[half]);
    uint8_t* const rows = reinterpret_cast<uint8_t*>(shared.staging) + half * 8 * kBlockK;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      *reinterpret_cast<uint16_t*>(rows + (first ^ i / 2 * kVectorBytes) + i % 2 * 8) =
          encode_pair<Scalar::kBf16>(pairs[half][i], inverse);
    }
    if (tile.column(0) == 0) shared.staged_scales[token + 8 * half] = scales[half];
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

// Where a vector of the second GEMM's tile goes.
FP8MOE_DEVICE uint32_t output_address(const Slot& slot, uint32_t row, uint32_t vector, Shared& shared) {
  const uint32_t start = row < kStagedRows
                             ? ptx::shared_address(shared.staging)
                             : ptx::shared_address(&shared.stages[slot.borrowed_stage]) - sizeof(shared.staging);
  return start + row * kOutputRowBytes + (vector ^ (slot.work.first_row + row) % kSwizzleRows) * kVectorBytes;
}

// Writes all of the tile's rows, so only an item that borrows a stage may have a tile of more than kStagedRows.
template <int kTokens>
FP8MOE_DEVICE void hand_over_output(const NarrowTile<kTokens>& tile, const Slot& slot,
                                    const Sums<NarrowTile<kTokens>>& sums, Shared& shared) {
  const uint32_t lane = tile.lane(), vector = lane / 16 * kRowVectors + 2 * tile.warp() + lane / 8 % 2;
#pragma unroll
  for (int v = 0; v < NarrowTile<kTokens>::kValues; v += 4) {
    const auto pair = [&](int panel, int i) {
      return pack_pair<Scalar::kBf16>(sums[panel][v + i], sums[panel][v + i + 1]);
    };
    ptx::store_matrices_transposed(output_address(slot, 2 * v + lane % 8, vector, shared), pair(0, 0), pair(0, 2),
                                   pair(1, 0), pair(1, 2));
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

FP8MOE_DEVICE void hand_over_output(const WideTile& tile, const Slot& slot, const Sums<WideTile>& sums,
                                    Shared& shared) {
  const uint32_t first = output_address(slot, 16 * tile.warp() + tile.lane() % 16, tile.lane() / 16, shared);
#pragma unroll
  for (int vector = 0; vector < kPanels * kRowVectors; vector += 2) {
    const float* values = &sums[vector / kRowVectors][vector % kRowVectors * 4];
    const auto pair = [&](int i) { return pack_pair<Scalar::kBf16>(values[2 * i], values[2 * i + 1]); };
    const int swizzled = vector % kSwizzleRows;
    ptx::store_matrices((first ^ swizzled * kVectorBytes) + (vector - swizzled) * kVectorBytes, pair(0), pair(1),
                        pair(2), pair(3));
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

}  // namespace fp8moe::sm90::w8a8
