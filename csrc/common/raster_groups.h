// Cuts an expert's rows into token tiles, and its tiles into raster groups. A group's tiles run together, so that the
// expert's weights leave memory once and its tokens stay in L2.
#pragma once

#include <algorithm>

#include "common/math.h"
#include "common/params.h"

namespace fp8moe {

// A wave of CTAs covers a raster group's tokens and a few weight tiles. Much longer groups would stream tokens from
// DRAM for every weight tile.
constexpr int kMaxRasterTiles = 24;

constexpr int64_t max_token_tiles(int64_t rows, int experts, int tile_rows) {
  return std::min<int64_t>(rows, experts) + rows / tile_rows;
}

// `whole` spans all of an expert's rows. Its raster groups are of about equal length, as each one reads all the
// weights.
FP8MOE_HOST_DEVICE void write_raster_groups(const RasterGroup& whole, int tile_rows, RasterGroup* raster_groups) {
  const int tiles = ceil_div(whole.rows, tile_rows);
  const int group_tiles = tiles <= kMaxRasterTiles ? tiles : ceil_div(tiles, ceil_div(tiles, kMaxRasterTiles));
  for (int first = 0; first < tiles; first += group_tiles) {
    const int skipped = first * tile_rows;
    const RasterGroup group{whole.expert, whole.first_row + skipped,
                            std::min(whole.rows - skipped, group_tiles * tile_rows), whole.first_tile + first};
    for (int tile = first; tile < std::min(tiles, first + group_tiles); ++tile)
      raster_groups[whole.first_tile + tile] = group;
  }
}

}  // namespace fp8moe
