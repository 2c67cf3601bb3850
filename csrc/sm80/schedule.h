// The tile scheduler, which turns a work index into an item of work. Persistent CTAs fetch indices from one counter,
// and all of the first GEMM's come before the second's. So whatever a CTA waits for is held by a CTA that is running,
// however few of them are resident.
#pragma once

#include "common/raster_groups.h"
#include "sm80/tiles.h"

namespace fp8moe::sm80 {

struct ScheduleShape {
  GemmShape gemms[kGemms];
  int ctas;
  bool splits_k;
};

// One token tile times some slabs. With fewer slabs than warps, the warps share out K as well, in parts. With more,
// each warp takes neighbouring slabs in several rounds, through which the pipeline keeps running.
struct alignas(16) Work {
  int gemm;  // kGemms when no work is left
  int expert;
  int first_row;
  int rows;
  int token_tile;
  int first_slab;
  int rounds;
  int log2_parts;
  int part_chunks;
  int prerequisites;  // items of the first GEMM that write this token tile's input
  int looks_ahead;    // so many items follow that taking the next one early cannot unbalance the CTAs
};

struct TilePair {
  int expert;
  int first_row;
  int rows;
  int token_tile;
  int column_tile;
  bool shares_weights;  // with other token tiles
};

// The index-th pair of a token tile and a weight tile. Within a raster group the token tile changes faster.
//
// A raster group's last two tiles share their rows evenly, in multiples of `granule`, unless the last is over half
// full. They then keep pace, and the second finds the weights in L2. A granule of a whole tile turns this off.
FP8MOE_HOST_DEVICE TilePair locate(const RasterGroup* raster_groups, uint32_t index, int column_tiles, int tile_rows,
                                   int granule) {
  const RasterGroup group = raster_groups[index / column_tiles];
  const uint32_t group_tiles = ceil_div(group.rows, tile_rows);
  const uint32_t in_group = index - group.first_tile * column_tiles;
  const int token_tile = in_group % group_tiles;
  const int last_two = group.rows - (int(group_tiles) - 2) * tile_rows;
  const bool is_evened = granule < tile_rows && group_tiles > 1 && 2 * last_two <= 3 * tile_rows;
  const int moved = is_evened ? tile_rows - round_up(last_two, 2 * granule) / 2 : 0;
  const auto start = [&](int tile) { return tile * tile_rows - (tile == int(group_tiles) - 1 ? moved : 0); };
  return {.expert = group.expert,
          .first_row = group.first_row + start(token_tile),
          .rows = std::min(start(token_tile + 1), group.rows) - start(token_tile),
          .token_tile = group.first_tile + token_tile,
          .column_tile = int(in_group / group_tiles),
          .shares_weights = group_tiles > 1};
}

// An item's `size` is the log2 of its slabs.
template <class Tile>
class TileScheduler {
 public:
  TileScheduler() = default;

  FP8MOE_HOST_DEVICE TileScheduler(const ScheduleShape& shape, int token_tiles, int most_rows) {
    for (int gemm = 0; gemm < kGemms; ++gemm) {
      const auto [slabs, chunks] = shape.gemms[gemm];
      const auto column_tiles = [&](int size) { return (slabs + (1 << size) - 1) >> size; };
      const auto items = [&](int size) { return token_tiles * column_tiles(size); };
      const auto length = [&](int size) { return chunks << size >> kLog2Warps; };
      // The parts share a stage's token rows.
      const auto can_halve = [&](int size) {
        return size > kLog2Warps ||
               (Tile::kSplitsK && shape.splits_k && size > 0 && most_rows <= Tile::kRows << (size - 1) >> kLog2Warps);
      };
      int size = kLog2Warps;
      while (length(size + 1) <= kLongItem && items(size + 1) >= kRunWaves * shape.ctas && 1 << size < slabs) ++size;
      while (can_halve(size) && length(size - 1) >= kShortItem && 100 * items(size) < kBusyPercent * shape.ctas) --size;
      int tail_size = size;
      while (gemm == kGemms - 1 && can_halve(tail_size) && length(tail_size - 1) >= kTailItem) --tail_size;
      const int tail = std::min(items(size), shape.ctas / 2);
      phases_[gemm] = {size, tail_size, column_tiles(size), items(size) - tail,
                       items(size) - tail + (tail << (size - tail_size))};
    }
  }

  FP8MOE_HOST_DEVICE Work work(const ScheduleShape& shape, int work_index, const RasterGroup* raster_groups) const {
    const bool is_second = work_index >= phases_[0].items;
    const Phase& phase = phases_[is_second];
    const auto [slabs, chunks] = shape.gemms[is_second];
    const int item = is_second ? work_index - phases_[0].items : work_index;
    if (item >= phase.items) return {.gemm = kGemms};

    // The last items are cut in pieces, so that the CTAs finish together.
    const int in_tail = std::max(item - phase.whole_items, 0), log2_pieces = phase.size - phase.tail_size;
    const int size = item < phase.whole_items ? phase.size : phase.tail_size;
    const TilePair tiles = locate(raster_groups, item - in_tail + (in_tail >> log2_pieces), phase.column_tiles,
                                  Tile::kRows, Tile::kWarpSlabs * kTokenBlock);
    const int first_slab = (tiles.column_tile << phase.size) + ((in_tail & ((1 << log2_pieces) - 1)) << size);
    const int log2_parts = std::max(kLog2Warps - size, 0);
    return {.gemm = is_second,
            .expert = tiles.expert,
            .first_row = tiles.first_row,
            .rows = tiles.rows,
            .token_tile = tiles.token_tile,
            .first_slab = first_slab,
            .rounds = ceil_div(std::clamp(slabs - first_slab, 1, 1 << size), kWarps),
            .log2_parts = log2_parts,
            // Parts begin where blocks of 128 columns do.
            .part_chunks = log2_parts ? 2 * ((chunks + (2 << log2_parts) - 1) >> (log2_parts + 1)) : chunks,
            .prerequisites = is_second ? phases_[0].column_tiles : 0,
            .looks_ahead = phase.whole_items - item > kAheadWaves * shape.ctas};
  }

 private:
  // Lengths are in chunks for each warp, and waves in items for each CTA.
  static constexpr int kLongItem = 32;
  static constexpr int kShortItem = 4;
  static constexpr int kTailItem = 6;
  static constexpr int kRunWaves = 1;
  static constexpr int kAheadWaves = 2;
  static constexpr int kBusyPercent = 70;  // with this many CTAs at work, a second wave costs more than idle ones do

  struct Phase {
    int size;
    int tail_size;
    int column_tiles;
    int whole_items;
    int items;
  };

  Phase phases_[kGemms];
};

// What one warp does in a round of an item.
template <class Tile>
struct WarpShare {
  int slab;  // a wide tile's other one is `rounds` further on
  int part;
  int first_token;
  int tokens;

  static FP8MOE_HOST_DEVICE int log2_parts(const Work& work) { return Tile::kSplitsK ? work.log2_parts : 0; }

  // The slab whose blocks a warp copies.
  static FP8MOE_HOST_DEVICE WarpShare loaded(const Work& work, int warp, int round) {
    const int shift = log2_parts(work);
    return {work.first_slab + (warp & ((kWarps >> shift) - 1)) * work.rounds + round, warp << shift >> kLog2Warps, 0,
            work.rows};
  }

  // Warps w and w + 4 share a tensor core. In a wide tile they get different halves of the tokens, and the four warps
  // of a half-empty tile get a tensor core each.
  static FP8MOE_HOST_DEVICE WarpShare multiplied(const Work& work, int warp, int round) {
    if constexpr (Tile::kWarpSlabs == 1) return loaded(work, warp, round);
    const int half = std::min(round_up(work.rows, 2 * kTokenBlock) / 2, work.rows);
    const bool is_second = (warp ^ warp / 4) & 1;
    return {loaded(work, warp & ~1, round).slab, 0, is_second ? half : 0, is_second ? work.rows - half : half};
  }
};

}  // namespace fp8moe::sm80
