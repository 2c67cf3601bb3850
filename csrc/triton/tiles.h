// Chooses a call's token tile, among those that Python found to fit the GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

namespace fp8moe::triton {

// `tiles` ascend. The first is taken that holds nearly every expert's rows, which scatter about their mean.
inline int choose_tile_rows(std::span<const int64_t> tiles, float mean_rows, int64_t most_rows) {
  for (const int64_t tile : tiles) {
    if (most_rows <= tile || mean_rows + std::sqrt(mean_rows) <= tile) return tile;
  }
  return tiles.back();
}

}  // namespace fp8moe::triton
