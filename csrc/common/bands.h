// Cuts an expert's rows into token tiles, and its tiles into bands.
#pragma once

#include <algorithm>

#include "common/math.h"
#include "params.h"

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

struct TilePair {
  int expert;
  int first_row;
  int rows;
  int token_tile;
  int column_tile;
  bool shares_weights;  // with other token tiles
};

// The index-th pair of a token tile and a weight tile. Within a band the token tile changes faster.
//
// A band's last two tiles share their rows evenly, in multiples of `granule`, unless the last is over half full. They
// then keep pace, and the second finds the weights in L2. A granule of a whole tile turns this off.
FP8MOE_HOST_DEVICE TilePair locate(const Band* bands, uint32_t index, int column_tiles, int tile_rows, int granule) {
  const Band band = bands[index / column_tiles];
  const uint32_t band_tiles = ceil_div(band.rows, tile_rows);
  const uint32_t in_band = index - band.first_tile * column_tiles;
  const int token_tile = in_band % band_tiles;
  const int last_two = band.rows - (int(band_tiles) - 2) * tile_rows;
  const bool is_evened = granule < tile_rows && band_tiles > 1 && 2 * last_two <= 3 * tile_rows;
  const int moved = is_evened ? tile_rows - round_up(last_two, 2 * granule) / 2 : 0;
  const auto start = [&](int tile) { return tile * tile_rows - (tile == int(band_tiles) - 1 ? moved : 0); };
  return {.expert = band.expert,
          .first_row = band.first_row + start(token_tile),
          .rows = std::min(start(token_tile + 1), band.rows) - start(token_tile),
          .token_tile = band.first_tile + token_tile,
          .column_tile = int(in_band / band_tiles),
          .shares_weights = band_tiles > 1};
}

}  // namespace fp8moe
