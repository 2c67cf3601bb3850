// Turns tickets into work. CTAs draw tickets from one counter, and all of the first GEMM's come before the second's.
// So whatever a CTA waits for is held by a CTA that is running, however few of them are resident.
#pragma once

#include <algorithm>

#include "common/math.h"
#include "params.h"

namespace fp8moe::sm90 {

constexpr int kGemms = 2;
constexpr int kWideRows = 128;   // tokens of the largest tile
constexpr int kNarrowRows = 64;  // up to here, tokens are the N side of the MMA
constexpr int kMaxSplitItems = 144;
constexpr int kMinSplitBlocks = 4;  // a shorter run of K gains less than its reduction costs

struct GemmShape {
  int column_tiles;  // 0 for a GEMM that this call lacks
  int k_blocks;
};

// One token tile times one weight tile, over a range of K.
struct alignas(16) Work {
  int gemm;  // kGemms when no work is left
  int expert;
  int first_row;
  int rows;
  int token_tile;
  int column_tile;
  int k_begin;
  int k_end;
  int splits;
  int split;
  int item;           // its rank among this GEMM's tickets
  int prerequisites;  // items of the first GEMM that write this token tile's input
  bool shares_weights;
};

class Schedule {
 public:
  // K is split until a GEMM has about `split_target` items. With 0 it never is.
  FP8MOE_HOST_DEVICE Schedule(GemmShape first, GemmShape second, int token_tiles, int tile_rows, int split_target)
      : first_(first, token_tiles, split_target), second_(second, token_tiles, split_target), tile_rows_(tile_rows) {}

  // Within a band the token tile changes faster than the weight tile.
  FP8MOE_HOST_DEVICE Work work(int ticket, const Band* bands) const {
    const bool is_second = ticket >= first_.items;
    const Phase phase = is_second ? second_ : first_;
    const uint32_t item = is_second ? ticket - first_.items : ticket;
    if (item >= uint32_t(phase.items)) return {.gemm = kGemms};

    const uint32_t tile = item / phase.splits;
    const int split = item - tile * phase.splits;
    const Band band = bands[tile / phase.shape.column_tiles];
    const uint32_t band_tiles = ceil_div(band.rows, tile_rows_);
    const uint32_t in_band = tile - band.first_tile * phase.shape.column_tiles;
    const int token_tile = in_band % band_tiles;
    return {.gemm = is_second,
            .expert = band.expert,
            .first_row = band.first_row + token_tile * tile_rows_,
            .rows = std::min(band.rows - token_tile * tile_rows_, tile_rows_),
            .token_tile = band.first_tile + token_tile,
            .column_tile = int(in_band / band_tiles),
            .k_begin = phase.shape.k_blocks * split / phase.splits,
            .k_end = phase.shape.k_blocks * (split + 1) / phase.splits,
            .splits = phase.splits,
            .split = split,
            .item = int(item),
            .prerequisites = is_second ? first_.shape.column_tiles * first_.splits : 0,
            .shares_weights = band_tiles > 1};
  }

 private:
  struct Phase {
    GemmShape shape;
    int splits;
    int items;

    FP8MOE_HOST_DEVICE Phase(GemmShape gemm, int token_tiles, int split_target) : shape(gemm) {
      const int tiles = token_tiles * shape.column_tiles;
      splits = std::max(std::min(split_target / std::max(tiles, 1), shape.k_blocks / kMinSplitBlocks), 1);
      items = tiles * splits;
    }
  };

  Phase first_;
  Phase second_;
  int tile_rows_;
};

}  // namespace fp8moe::sm90
