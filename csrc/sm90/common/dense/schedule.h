// The work of Hopper's dense kernels. A CTA has one item, and the CTAs of a cluster share one tile's K.
#pragma once

#include <array>
#include <cmath>
#include <optional>
#include <span>

#include "common/dense/arguments.h"
#include "sm90/common/schedule.h"

namespace fp8moe::sm90 {

constexpr int kMaxSplits = 16;
constexpr int kLeastStages = 3;
constexpr int kMostDenseStages = 16;
constexpr int kSmallestRows = 8;

// For each size, the clusters that the GPU runs at once if every CTA takes an SM. A cluster must lie within one GPC.
using ClusterRoom = std::array<int, kMaxSplits + 1>;

struct DenseShape {
  int tokens;
  int tile_rows;
  int column_tiles;
  int k_blocks;
  int stages;
  bool shares_sms;  // two CTAs to an SM
  Divisor token_tiles;
  Divisor splits;

  int64_t ctas() const { return int64_t{column_tiles} * token_tiles.value() * splits.value(); }

  FP8MOE_HOST_DEVICE Work work(uint32_t cta) const {
    const uint32_t tile = cta / splits, split = cta - tile * splits.value(), column_tile = tile / token_tiles;
    const int first_row = (tile - column_tile * token_tiles.value()) * tile_rows;
    return {.gemm = 1,
            .first_row = first_row,
            .rows = std::min(tokens - first_row, +tile_rows),
            .column_tile = int(column_tile),
            .k_begin = int(k_blocks * split / splits),
            .k_end = int(k_blocks * (split + 1) / splits),
            .splits = int(splits.value()),
            .split = int(split),
            .shares_weights = token_tiles.value() > 1};
  }
};

// What the schedule knows of one family's kernel. Times are microseconds on an H100, and only their ratios matter.
struct DenseKernel {
  int most_rounds;     // of tiles on every SM, past which the layer kernel is the faster
  int paired_rows;     // an SM holds two CTAs with tiles up to this
  int holding_rows;    // larger tiles multiply a stage for so long that it does not count as loading
  float block_time;    // to multiply a block,
  float row_time;      // and the more for each row of the tile
  float join_time;     // for a cluster to add up its parts, for each token
  float split_time;    // and for each of its CTAs
  float reread_share;  // to read weights again from L2, relative to DRAM
};

struct DenseProblem {
  int64_t tokens;
  int column_tiles;
  int k_blocks;
  int block_bytes;             // of a tile's weights
  std::span<const int> tiles;  // the token tiles that the call may use, ascending
  DenseKernel kernel;

  int64_t token_tiles(int tile_rows) const { return ceil_div(tokens, tile_rows); }
  int64_t tile_count(int tile_rows) const { return token_tiles(tile_rows) * column_tiles; }

  // The smallest tile that needs no more token tiles than one of `most_rows`.
  int even_tile(int most_rows) const {
    return *std::ranges::lower_bound(tiles, (tokens - 1) / token_tiles(most_rows) + 1);
  }
};

struct DenseCut {
  int tile_rows;
  int splits;
};

// For a cut whose CTAs each have an SM.
inline float estimate(const DenseProblem& problem, DenseCut cut, int multiprocessors) {
  constexpr float kByte = 1 / 23e3f, kExposedShare = 0.25f;  // of an SM's weights from DRAM
  const DenseKernel& kernel = problem.kernel;
  const float compute = ceil_div(problem.k_blocks, cut.splits) * (kernel.block_time + kernel.row_time * cut.tile_rows);
  const float memory = float(problem.column_tiles) / multiprocessors * problem.k_blocks * problem.block_bytes * kByte *
                       (1 + kernel.reread_share * (problem.token_tiles(cut.tile_rows) - 1));
  const float join = kernel.join_time * std::min<int64_t>(problem.tokens, cut.tile_rows) * (1 - 1.0f / cut.splits) +
                     kernel.split_time * cut.splits;
  return std::max(compute, memory) + kExposedShare * std::min(compute, memory) + join;
}

inline DenseCut fastest_cut(const DenseProblem& problem, const ClusterRoom& room, int least_rows, int most_rows) {
  DenseCut best{most_rows, 1};
  float least = INFINITY;
  for (const int tile_rows : problem.tiles) {
    if (tile_rows < least_rows || tile_rows > most_rows) continue;
    const int64_t tiles = problem.tile_count(tile_rows);
    for (int splits = 1; splits <= std::min(problem.k_blocks, kMaxSplits) && tiles <= room[splits]; ++splits) {
      if (const float time = estimate(problem, {tile_rows, splits}, room[1]); time < least)
        best = {tile_rows, splits}, least = time;
    }
  }
  return best;
}

// More loads in flight than hide DRAM's latency only delay the first block's arrival.
inline int count_dense_stages(const DenseProblem& problem, DenseCut cut, int multiprocessors) {
  constexpr int kSmBytesInFlight = 52 << 10;
  const int64_t running = std::min<int64_t>(problem.tile_count(cut.tile_rows) * cut.splits, 2 * multiprocessors);
  return ceil_div(kSmBytesInFlight * multiprocessors / running, problem.block_bytes) +
         (cut.tile_rows > problem.kernel.holding_rows);
}

// Nothing where the layer kernel is the faster, which is once its CTAs each have several items to run together.
inline std::optional<DenseShape> choose_dense(const DenseProblem& problem, const ClusterRoom& room,
                                              const ForcedDense& forced) {
  const std::span<const int> sizes = problem.tiles;
  const int multiprocessors = room[1];
  const int most_rows = problem.even_tile(forced_or(forced.most_tile_rows, sizes.back(), sizes.front(), sizes.back()));
  const int64_t fewest_tiles = problem.tile_count(most_rows);
  const bool pays =
      fewest_tiles <= problem.kernel.most_rounds * multiprocessors ||
      (most_rows <= problem.kernel.paired_rows && (problem.tokens <= most_rows || fewest_tiles <= 2 * multiprocessors));
  if (!forced_or(forced.is_dense, pays, 0, 1)) return {};

  // The smallest tile takes as long as the next, so it serves only tokens that it holds at once.
  const int least_rows = forced.most_tile_rows < 0 ? std::min(2 * kSmallestRows, most_rows) : most_rows;
  DenseCut cut = fastest_cut(problem, room, least_rows, most_rows);
  cut.splits = forced_or(forced.splits, cut.splits, 1, std::min(problem.k_blocks, kMaxSplits));
  const int stages = count_dense_stages(problem, cut, multiprocessors);
  return DenseShape{
      .tokens = int(problem.tokens),
      .tile_rows = cut.tile_rows,
      .column_tiles = problem.column_tiles,
      .k_blocks = problem.k_blocks,
      .stages = forced_or(forced.stages, stages, kLeastStages, kMostDenseStages),
      .shares_sms = cut.tile_rows <= problem.kernel.paired_rows && problem.tile_count(cut.tile_rows) > room[cut.splits],
      .token_tiles = Divisor(problem.token_tiles(cut.tile_rows)),
      .splits = Divisor(cut.splits)};
}

}  // namespace fp8moe::sm90
