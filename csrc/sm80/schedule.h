// Turns tickets into work. CTAs draw tickets from one counter, and all of the first GEMM's come before the second's.
// So whatever a CTA waits for is held by a CTA that is running, however few of them are resident.
#pragma once

#include "common/bands.h"
#include "sm80/tiles.h"

namespace fp8moe::sm80 {

struct GemmShape {
  int slabs;  // 0 for a GEMM that the launch lacks
  int chunks;
};

struct ScheduleShape {
  GemmShape gemms[kGemms];
  int ctas;
  bool splits_k;
};

// One token tile times up to kTileSlabs slabs. With fewer slabs, the warps share out K as well, in `parts`.
struct alignas(16) Work {
  int gemm;  // kGemms when no work is left
  int expert;
  int first_row;
  int rows;
  int token_tile;
  int first_slab;
  int log2_parts;
  int part_chunks;
  int prerequisites;   // items of the first GEMM that write this token tile's input
  int shares_weights;  // with other token tiles
  int looks_ahead;     // so many items follow that taking the next one early cannot unbalance the CTAs
};

class Schedule {
 public:
  Schedule() = default;

  FP8MOE_HOST_DEVICE Schedule(const ScheduleShape& shape, int tile_rows, int token_tiles, int most_rows)
      : tile_rows_(tile_rows), ctas_(shape.ctas) {
    // The parts share a stage's token rows.
    const int part_rows = shape.splits_k ? std::max(most_rows, tile_rows / kWarps) : tile_rows;
    for (int gemm = 0; gemm < kGemms; ++gemm) {
      const auto [slabs, chunks] = shape.gemms[gemm];
      const auto column_tiles = [&](int log2_parts) { return ceil_div(slabs << log2_parts, kTileSlabs); };
      int log2_parts = 0;
      while (part_rows <= tile_rows >> (log2_parts + 1) && chunks >> (log2_parts + 1) >= kMinPartChunks &&
             token_tiles * column_tiles(log2_parts) < kMinWaves * ctas_) {
        ++log2_parts;
      }
      // Parts begin where blocks of 128 columns do.
      const int part_chunks = log2_parts ? 2 * ((chunks + (2 << log2_parts) - 1) >> (log2_parts + 1)) : chunks;
      phases_[gemm] = {log2_parts, part_chunks, column_tiles(log2_parts), token_tiles * column_tiles(log2_parts)};
    }
  }

  FP8MOE_HOST_DEVICE Work work(int ticket, const Band* bands) const {
    const bool is_second = ticket >= phases_[0].items;
    const Phase& phase = phases_[is_second];
    const int item = is_second ? ticket - phases_[0].items : ticket;
    if (item >= phase.items) return {.gemm = kGemms};

    const TilePair tiles = locate(bands, item, phase.column_tiles, tile_rows_);
    return {.gemm = is_second,
            .expert = tiles.expert,
            .first_row = tiles.first_row,
            .rows = tiles.rows,
            .token_tile = tiles.token_tile,
            .first_slab = tiles.column_tile * kTileSlabs >> phase.log2_parts,
            .log2_parts = phase.log2_parts,
            .part_chunks = phase.part_chunks,
            .prerequisites = is_second ? phases_[0].column_tiles : 0,
            .shares_weights = tiles.shares_weights,
            .looks_ahead = phase.items - item > 3 * ctas_};
  }

 private:
  static constexpr int kMinPartChunks = 4;
  static constexpr int kMinWaves = 2;

  struct Phase {
    int log2_parts;
    int part_chunks;
    int column_tiles;
    int items;
  };

  Phase phases_[kGemms];
  int tile_rows_;
  int ctas_;
};

// What one warp does of an item.
struct WarpShare {
  int slab;  // the first, within the item
  int part;
  int first_token;
  int tokens;

  // Warps w and w + 4 share a tensor core. In a wide tile they get different halves of the tokens, and the four warps
  // of a half-empty tile get a tensor core each.
  template <class Tile>
  static FP8MOE_HOST_DEVICE WarpShare of(const Work& work, int warp) {
    if constexpr (Tile::kWarpSlabs == 1) {
      return {warp & ((kTileSlabs >> work.log2_parts) - 1), (warp << work.log2_parts) / kWarps, 0, work.rows};
    } else {
      const int half = std::min(round_up(work.rows, 2 * kTokenBlock) / 2, work.rows);
      const bool is_second = (warp ^ warp / 4) & 1;
      return {warp / 2 * 2, 0, is_second ? half : 0, is_second ? work.rows - half : half};
    }
  }
};

}  // namespace fp8moe::sm80
