// Cuts an expert's rows into token tiles, and its tiles into bands.
#pragma once

#include <algorithm>

#include "common/math.h"
#include "common/params.h"

namespace fp8moe {

// A wave of CTAs covers a band's tokens and a few weight tiles. Much longer bands would stream tokens from DRAM for
// every weight tile.
constexpr int kMaxBandTiles = 24;

constexpr int64_t max_token_tiles(int64_t rows, int experts, int tile_rows) {
  return std::min<int64_t>(rows, experts) + rows / tile_rows;
}

// `whole` spans all of an expert's rows. Its bands are of about equal length, as each one reads all the weights.
FP8MOE_HOST_DEVICE void write_bands(const Band& whole, int tile_rows, Band* bands) {
  const int tiles = ceil_div(whole.rows, tile_rows);
  const int band_tiles = tiles <= kMaxBandTiles ? tiles : ceil_div(tiles, ceil_div(tiles, kMaxBandTiles));
  for (int first = 0; first < tiles; first += band_tiles) {
    const int skipped = first * tile_rows;
    const Band band{whole.expert, whole.first_row + skipped, std::min(whole.rows - skipped, band_tiles * tile_rows),
                    whole.first_tile + first};
    for (int tile = first; tile < std::min(tiles, first + band_tiles); ++tile) bands[whole.first_tile + tile] = band;
  }
}

}  // namespace fp8moe
