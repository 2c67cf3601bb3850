// Turns tickets into work. CTAs draw tickets from one counter, and all of the first GEMM's come before the second's.
// So whatever a CTA waits for is held by a CTA that is running, however few of them are resident.
#pragma once

#include <algorithm>

#include "common/bands.h"

namespace fp8moe::sm90 {

constexpr int kWideRows = 128;   // tokens of the largest tile
constexpr int kNarrowRows = 64;  // up to here, tokens are the N side of the MMA
constexpr int kMinTileRows = 16;

constexpr int kSplitRows = 144 * kNarrowRows;  // the rows of partial sums that a GEMM has room for
constexpr int kMaxSplitItems = kSplitRows / kMinTileRows;

struct GemmShape {
  int column_tiles;  // 0 for a GEMM that the call lacks
  int k_blocks;
};

struct ScheduleShape {
  GemmShape gemms[kGemms];
  int tile_rows;
  int ctas;
  bool splits_k;
};

// When the CTA that has an item draws its next ticket.
enum class Draw : int {
  kEarly,          // before the last loads, which hides the atomic
  kWhenStageFree,  // near the end: only when it could start loading, so that work goes to CTAs with room
  kWhenStarted,    // there are no more items than CTAs, so one that waits for its tokens must not hoard a second
  kWhenFinished,   // all wait for this item's stores, which would queue behind the next item's loads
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
  int item;            // its rank among this GEMM's tickets
  int prerequisites;   // items of the first GEMM that write this token tile's input
  int shares_weights;  // with other token tiles
  Draw draw;
};

// Only narrow tiles can split K or take fine scales. The shorter a tile, the more partial sums there is room for.
constexpr int choose_tile_rows(int64_t expert_rows, bool splits_k, bool fine_scales) {
  if (splits_k) return expert_rows <= kMinTileRows ? kMinTileRows : kNarrowRows;
  return fine_scales ? kNarrowRows : kWideRows;
}

// Joining a split tile takes about as long as 4 blocks of K.
FP8MOE_HOST_DEVICE int choose_splits(const ScheduleShape& shape, int gemm, int tiles) {
  if (!shape.splits_k || tiles == 0) return 1;
  const auto most = [&](int items, int min_blocks) {
    return std::min(std::min(items, kSplitRows / shape.tile_rows) / tiles, shape.gemms[gemm].k_blocks / min_blocks);
  };
  // Nothing hides the last GEMM's join, and the 30% to 60% of the SMs that this uses can draw the full bandwidth.
  if (gemm == kGemms - 1) return std::max(most(shape.ctas * 3 / 5, 4), 1);
  // With two waves the first experts finish early, and their second GEMM overlaps the others' first.
  return std::max(std::max(most(shape.ctas, 4), most(2 * shape.ctas, 12)), 1);
}

class Schedule {
 public:
  FP8MOE_HOST_DEVICE Schedule(const ScheduleShape& shape, int token_tiles)
      : first_(shape, 0, token_tiles), second_(shape, 1, token_tiles), tile_rows_(shape.tile_rows), ctas_(shape.ctas) {}

  FP8MOE_HOST_DEVICE Work work(int ticket, const Band* bands) const {
    const bool is_second = ticket >= first_.items;
    const Phase phase = is_second ? second_ : first_;
    const uint32_t item = is_second ? ticket - first_.items : ticket;
    if (item >= uint32_t(phase.items)) return {.gemm = kGemms};

    const uint32_t tile = item / phase.splits;
    const int split = item - tile * phase.splits;
    const TilePair tiles = locate(bands, tile, phase.shape.column_tiles, tile_rows_, tile_rows_);
    return {.gemm = is_second,
            .expert = tiles.expert,
            .first_row = tiles.first_row,
            .rows = tiles.rows,
            .token_tile = tiles.token_tile,
            .column_tile = tiles.column_tile,
            .k_begin = phase.shape.k_blocks * split / phase.splits,
            .k_end = phase.shape.k_blocks * (split + 1) / phase.splits,
            .splits = phase.splits,
            .split = split,
            .item = int(item),
            .prerequisites = is_second ? first_.shape.column_tiles * first_.splits : 0,
            .shares_weights = tiles.shares_weights,
            .draw = draw(ticket, is_second)};
  }

 private:
  struct Phase {
    GemmShape shape;
    int splits;
    int items;

    FP8MOE_HOST_DEVICE Phase(const ScheduleShape& call, int gemm, int token_tiles)
        : shape(call.gemms[gemm]),
          splits(choose_splits(call, gemm, token_tiles * shape.column_tiles)),
          items(token_tiles * shape.column_tiles * splits) {}
  };

  FP8MOE_HOST_DEVICE Draw draw(int ticket, bool is_second) const {
    if (is_second && second_.items <= ctas_) return Draw::kWhenStarted;
    if (!is_second && first_.items <= ctas_) return Draw::kWhenFinished;
    return first_.items + second_.items - ticket <= 3 * ctas_ ? Draw::kWhenStageFree : Draw::kEarly;
  }

  Phase first_;
  Phase second_;
  int tile_rows_;
  int ctas_;
};

}  // namespace fp8moe::sm90
