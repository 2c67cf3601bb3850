// Chooses a call's token tile, among those that Python found to fit the GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "common/math.h"

namespace fp8moe::triton {

// `tiles` ascend. The first is taken that holds nearly every expert's rows, which scatter about their mean.
inline int choose_tile_rows(std::span<const int64_t> tiles, float mean_rows, int64_t most_rows) {
  for (const int64_t tile : tiles) {
    if (most_rows <= tile || mean_rows + std::sqrt(mean_rows) <= tile) return tile;
  }
  return tiles.back();
}

// A dense layer's tile is no larger than `chosen`, and as small as gives every item a program in the first round.
inline int shrink_to_fill(std::span<const int64_t> tiles, int chosen, int64_t rows, int64_t column_tiles,
                          int multiprocessors) {
  for (const int64_t tile : tiles) {
    if (tile >= chosen || ceil_div(rows, tile) * column_tiles <= multiprocessors) return tile;
  }
  return chosen;
}

}  // namespace fp8moe::triton
