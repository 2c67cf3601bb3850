// The tile scheduler, which turns a work index into an item of work. Persistent CTAs fetch indices from one counter,
// and all of the first GEMM's come before the second's. So whatever a CTA waits for is held by a CTA that is running,
// however few of them are resident.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "common/raster_groups.h"

namespace fp8moe::sm90 {

constexpr int kWideRows = 128;  // of a wide tile, whose tokens are the MMA's M side
constexpr int kHalfWideRows = kWideRows / 2;
constexpr int kSwapAbRows = 64;  // of the largest swap-AB tile, whose tokens are the N side
constexpr int kMinTileRows = 16;
constexpr int kShortRows = 32;   // of a short tile, the largest where an SM holds two CTAs
constexpr int kStagedRows = 32;  // of the second GEMM's results, that the staging area holds

constexpr int kSplitTileRows = 64;                // tokens of the largest tile that every family can split
constexpr int kSplitRows = 144 * kSplitTileRows;  // the rows of partial sums that a GEMM has room for
constexpr int kMaxSplitItems = kSplitRows / kMinTileRows;
constexpr int kLongDepth = 4096;  // of an item that takes several times as long as joining its halves

struct GemmShape {
  int column_tiles;  // 0 for a GEMM that the call lacks
  int k_blocks;
  bool stages_epilogue;  // for the store warp: a wide tile's results in the first GEMM, and any in the second
};

struct ScheduleShape {
  GemmShape gemms[kGemms];
  int tile_rows;
  int cluster;  // 2 where CTAs work in pairs, and fetch one work index for both
  int ctas_per_sm;
  int ctas;
  bool splits_k;
  int first_split_rows;  // the first GEMM's room for partial sums: kSplitRows, or more
  int leaving_ctas;      // give their SMs to the combine when the second GEMM begins
};

// When the CTA that has an item fetches its next work index.
enum class Fetch : int {
  kEarly,          // before the last loads, which hides the atomic
  kWhenStageFree,  // near the end: only when it could start loading, so that work goes to CTAs with room
  kWhenStarted,    // there are no more items than CTAs, so one that waits for its tokens must not hoard a second
  kWhenFinished,   // all wait for this item's stores, which would queue behind the next item's loads
};

// One token tile times one weight tile, over a range of K, which is counted in stages.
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
  uint16_t item;        // if the tile is split: its rank among all such items of this GEMM
  uint16_t split_rows;  // the room that each of those has for partial sums
  int prerequisites;    // items of the first GEMM that write this token tile's input
  int shares_weights;   // with other token tiles
  int multicasts;       // the pair's other CTA takes the same weights, so each loads a panel for both
  int stages_epilogue;
  int is_spare;  // only keeps the pair in step, and writes nothing

  // The second GEMM's results need one more stage of the pipeline to lie in. Both CTAs of a multicast take one, so that
  // their pipelines stay in step.
  FP8MOE_HOST_DEVICE bool borrows_stage() const {
    return stages_epilogue && gemm == 1 && (rows > kStagedRows || multicasts);
  }
};

// A GEMM's last tiles are each cut along K into several items.
struct Splitting {
  int tiles;
  int splits;
};

// Joining a split tile takes about as long as 512 of K. No tile has more than `split_rows` tokens.
template <class Tiling>
FP8MOE_HOST_DEVICE Splitting choose_splitting(const ScheduleShape& shape, int gemm, int tiles, int split_rows) {
  if (!shape.splits_k || tiles == 0 || split_rows > Tiling::kMostSplitRows) return {tiles, 1};
  const int room = std::min((gemm == 0 ? shape.first_split_rows : kSplitRows) / split_rows, +kMaxSplitItems);
  const auto most = [&](int cut, int items, int min_depth) {
    const int min_blocks = min_depth / Tiling::kBlockDepth;
    return std::max(std::min(std::min(items, room) / cut, shape.gemms[gemm].k_blocks / min_blocks), 1);
  };
  // A wide tile's join is dear. It pays for halving the second GEMM's last tiles where they are long, and the first
  // GEMM's last wave while the second has little to do.
  if (split_rows > kSplitTileRows) {
    if (gemm == 1) {
      const int last = std::min(tiles, room / 2);
      const bool adds_wave = tiles <= shape.ctas && tiles + last > shape.ctas;
      return {last, adds_wave ? 1 : std::min(most(last, room, kLongDepth / 2), 2)};
    }
    const int last = tiles % shape.ctas;
    if (tiles > 2 * shape.ctas || last == 0) return {tiles, 1};
    return {last, std::min(most(last, shape.ctas, 1024), 2)};
  }
  // A CTA that is bound by decoding cannot use the bandwidth of idle ones, so long items must not be left to a few.
  // Past two waves of the first GEMM, the second has enough to do meanwhile.
  if constexpr (Tiling::kSplitsLastWave) {
    const auto spread = [&](int last) { return Splitting{last, most(last, shape.ctas, 1024)}; };
    const int quarter_wave = ceil_div(shape.ctas, 4);
    if (gemm == 0 && tiles > shape.ctas && tiles < 2 * shape.ctas) return spread(tiles - shape.ctas);
    if (gemm == 1 && tiles > quarter_wave) return spread(tiles > shape.ctas ? quarter_wave : tiles);
  }
  // Nothing hides the last GEMM's join, and the 30% to 60% of the SMs that this uses can use the full bandwidth.
  if (gemm == kGemms - 1) return {tiles, most(tiles, shape.ctas * 3 / 5, 512)};
  // With two waves the first experts finish early, and their second GEMM overlaps the others' first.
  const int waves = Tiling::kPrefersTwoWaves || 2 * tiles > shape.ctas ? 2 : 1;
  return {tiles, std::max(most(tiles, shape.ctas, 512), most(tiles, waves * shape.ctas, 1536))};
}

// A family's Tiling gives kBlockDepth, a block's share of K; stages_for, the stages that an item's blocks take;
// kRowGranule, the multiple in which a raster group's tiles share its rows evenly, or 0 if they do not;
// kStagesEpilogue, whether the consumers can leave results in a borrowed stage for the store warp; kSplitsLastWave;
// kPrefersTwoWaves, of a first GEMM's items, even where one wave has room to split its tiles; and kMostSplitRows, the
// tokens of its largest tile that can split K.
template <class Tiling>
class TileScheduler {
 public:
  // `most_rows` bounds an expert's rows. Where only the GPU knows them, it decides what the host could not.
  FP8MOE_HOST_DEVICE TileScheduler(const ScheduleShape& shape, int token_tiles, int most_rows)
      : shape_(shape),
        split_rows_(std::bit_ceil(unsigned(std::max(std::min(most_rows, shape.tile_rows), +kMinTileRows)))),
        works_in_pairs_(shape.cluster == 2 && most_rows > kWideRows),
        first_(phase_of(0, token_tiles)),
        second_(phase_of(1, token_tiles)),
        token_tiles_(token_tiles) {}

  FP8MOE_HOST_DEVICE bool works_in_pairs() const { return works_in_pairs_; }

  // A negative work index ends the CTA's work.
  FP8MOE_HOST_DEVICE Work work(uint32_t work_index, int rank, const RasterGroup* raster_groups) const {
    const bool is_second = work_index >= first_.items;
    const Phase phase = is_second ? second_ : first_;
    const GemmShape& gemm = shape_.gemms[is_second];
    const uint32_t item = is_second ? work_index - first_.items : work_index;
    if (item >= phase.items) return {.gemm = kGemms};

    const uint32_t split_item = item - phase.whole_tiles, splits = item < phase.whole_tiles ? 1 : phase.splits;
    uint32_t index = item, split = 0;
    if (splits > 1) index = phase.whole_tiles + split_item / splits, split = split_item % splits;
    // Beside the combine, each strip of the output is finished before the next. Otherwise each raster group is.
    const bool by_strip = is_second && shape_.leaving_ctas > 0;
    const uint32_t divisor = by_strip ? token_tiles_ : phase.columns, quotient = index / divisor;
    const uint32_t in_list = by_strip ? index - quotient * divisor : quotient;
    const RasterGroup group = raster_groups[in_list];
    const uint32_t in_group = index - group.first_tile * phase.columns;
    int tile = by_strip ? in_list - group.first_tile : 0, column = by_strip ? quotient : in_group;
    if (!by_strip && group.rows > shape_.tile_rows) {
      const uint32_t group_tiles = ceil_div(uint32_t(group.rows), shape_.tile_rows);
      tile = in_group % group_tiles, column = in_group / group_tiles;
    }
    bool multicasts = false, is_spare = false, is_void = false;
    if (works_in_pairs_) {
      // Of two token tiles times two weight tiles, a work index takes one weight tile or one token tile. A shorter tile
      // beside a wide one leaves its SM partly idle, which is free only in a raster group so short that DRAM sets the
      // pace.
      const bool shares_column =
          group.rows > (tile | 1) * kWideRows + (group.rows <= 2 * kWideRows ? 0 : kHalfWideRows);
      column = 2 * column + (shares_column ? tile % 2 : rank);
      if (shares_column) tile = tile / 2 * 2 + rank;
      // Past an odd last weight tile, a CTA repeats its partner's work, to keep their pipelines in step. Two with
      // nothing to do take as little as can be.
      is_spare = column == gemm.column_tiles;
      column -= is_spare;
      is_void = shares_column && is_spare;
      multicasts = shares_column && !is_spare;
    }
    const auto [skipped, most_rows] = span_of(group, tile);
    const int rows = is_void ? 1 : std::min(group.rows - skipped, most_rows);
    const uint32_t stages = Tiling::stages_for(gemm.k_blocks, rows);
    uint32_t k_begin = 0, k_end = stages;
    if (splits > 1 && !is_void) k_begin = stages * split / splits, k_end = stages * (split + 1) / splits;
    return {.gemm = is_second,
            .expert = group.expert,
            .first_row = group.first_row + skipped,
            .rows = rows,
            .token_tile = group.first_tile + tile,
            .column_tile = column,
            .k_begin = int(k_begin),
            .k_end = is_void ? 1 : int(k_end),
            .splits = is_spare ? 1 : int(splits),
            .split = int(split),
            .item = uint16_t(works_in_pairs_ ? 2 * split_item - split + rank * splits : split_item),
            .split_rows = uint16_t(split_rows_),
            .prerequisites = is_second ? shape_.gemms[0].column_tiles : 0,
            .shares_weights = group.rows > shape_.tile_rows * (multicasts ? 2 : 1),
            .multicasts = multicasts,
            .stages_epilogue = gemm.stages_epilogue && (is_second || rows > kHalfWideRows),
            .is_spare = is_spare};
  }

  FP8MOE_HOST_DEVICE bool is_last_of(int cta, uint32_t work_index) const {
    return cta < shape_.leaving_ctas && work_index >= first_.items;
  }

  FP8MOE_HOST_DEVICE Fetch next_fetch(uint32_t work_index) const {
    const bool is_second = work_index >= first_.items;
    const uint32_t fetchers = works_in_pairs_ ? shape_.ctas / 2 : shape_.ctas;
    if (is_second && second_.items <= fetchers) return Fetch::kWhenStarted;
    if (!is_second && first_.items <= fetchers) return Fetch::kWhenFinished;
    return int64_t{work_index} + 3 * fetchers >= first_.items + second_.items ? Fetch::kWhenStageFree : Fetch::kEarly;
  }

 private:
  struct Phase {
    uint32_t columns;  // work indices for each token tile, before K is split
    uint32_t whole_tiles;
    uint32_t splits;  // of each of the others
    uint32_t items;
  };

  FP8MOE_HOST_DEVICE Phase phase_of(int gemm, int token_tiles) const {
    const int log2_ctas = works_in_pairs_;  // of a work index
    const uint32_t columns = (shape_.gemms[gemm].column_tiles + log2_ctas) >> log2_ctas, tiles = token_tiles * columns;
    const Splitting cut = choose_splitting<Tiling>(shape_, gemm, tiles << log2_ctas, split_rows_);
    const uint32_t cut_tiles = cut.tiles >> log2_ctas, splits = cut.splits;
    return {columns, tiles - cut_tiles, splits, tiles + cut_tiles * (splits - 1)};
  }

  // The rows of its raster group before a tile, and the most that it has.
  FP8MOE_HOST_DEVICE std::pair<int, int> span_of(const RasterGroup& group, uint32_t tile) const {
    if constexpr (constexpr int kGranule = Tiling::kRowGranule) {
      if (group.rows > shape_.tile_rows) {
        const uint32_t tiles = ceil_div(uint32_t(group.rows), shape_.tile_rows);
        const uint32_t granules = ceil_div(uint32_t(group.rows), kGranule), first = granules * tile / tiles;
        return {first * kGranule, (granules * (tile + 1) / tiles - first) * kGranule};
      }
    }
    return {tile * shape_.tile_rows, shape_.tile_rows};
  }

  const ScheduleShape& shape_;
  int split_rows_;
  bool works_in_pairs_;
  Phase first_;
  Phase second_;
  uint32_t token_tiles_;
};

}  // namespace fp8moe::sm90
