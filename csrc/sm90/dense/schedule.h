// The work of Hopper's dense kernels. A CTA has one item, and the CTAs of a cluster share one tile's K.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "dense/arguments.h"
#include "sm90/layout.h"
#include "sm90/schedule.h"

namespace fp8moe::sm90 {

constexpr int kMaxSplits = 16;
constexpr int kLeastStages = 3;

// For each size, the clusters that the GPU runs at once if every CTA takes an SM. A cluster must lie within one GPC.
using ClusterRoom = std::array<int, kMaxSplits + 1>;

struct DenseShape {
  int tokens;
  int tile_rows;
  int column_tiles;
  int k_blocks;
  int stages;
  bool shares_sms;
 int knob;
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

struct DenseProblem {
  int64_t tokens;
  int column_tiles;
  int k_blocks;
  int block_bytes;             // of a tile's weights
  std::span<const int> tiles;  // the token tiles that the call may use, ascending
  int paired_rows;             // an SM holds two CTAs with tiles up to this
};

// Nothing where the layer kernel is the faster, which is once its CTAs each have several items to run together.
inline std::optional<DenseShape> choose_dense(const DenseProblem& problem, const ClusterRoom& room,
                                              const ForcedDense& forced) {
  const std::span<const int> sizes = problem.tiles;
  const int most_rows = forced_or(forced.most_tile_rows, sizes.back(), sizes.front(), sizes.back());
  const int64_t even_rows = (problem.tokens - 1) / ceil_div(problem.tokens, most_rows) + 1;
  const int tile_rows = *std::ranges::lower_bound(sizes, even_rows);
  const int64_t token_tiles = ceil_div(problem.tokens, tile_rows), tiles = token_tiles * problem.column_tiles;
  const bool is_paired = tile_rows <= problem.paired_rows;
  const bool pays = tiles <= room[1] || (is_paired && (token_tiles == 1 || tiles <= 2 * room[1]));
  if (!forced_or(forced.is_dense, pays, 0, 1)) return {};

  int splits = std::clamp(problem.k_blocks / 2, 1, kMaxSplits);
  while (splits > 1 && room[splits] < tiles) --splits;
  splits = forced_or(forced.splits, splits, 1, std::min(problem.k_blocks, kMaxSplits));
  constexpr int kSmBytes = 52 << 10;
  const int loading = ceil_div(kSmBytes * room[1] / std::min<int64_t>(tiles * splits, 2 * room[1]), problem.block_bytes);
  return DenseShape{.tokens = int(problem.tokens),
                    .tile_rows = tile_rows,
                    .column_tiles = problem.column_tiles,
                    .k_blocks = problem.k_blocks,
                    .stages = forced_or(forced.stages, loading + (tile_rows > 16 && problem.paired_rows == 0), kLeastStages, 16),
                    .shares_sms = is_paired && (tiles > room[splits]),
 .knob = std::max<int>(forced.log2_parts, 0),
                    .token_tiles = Divisor(token_tiles),
                    .splits = Divisor(splits)};
}

constexpr int kQuantizingRows = 8;  // the FP8 kernel with this tile quantizes its own tokens
constexpr std::array kFp8DenseTiles{kQuantizingRows, 16, 32, kNarrowRows, kWideRows};
constexpr std::array kWeightOnlyDenseTiles{8, 16, 32, 64, 96, 128};

// Calls `visit` with the first of kSizes to hold `size`, or else the last, as a template argument.
template <std::array kSizes, size_t kIndex = 0>
FP8MOE_HOST_DEVICE constexpr void with_first_to_hold(int size, auto visit) {
  constexpr int kSize = kSizes[kIndex];
  if constexpr (kIndex + 1 < kSizes.size()) {
    if (size > kSize) return with_first_to_hold<kSizes, kIndex + 1>(size, visit);
  }
  visit.template operator()<kSize>();
}

// A tile is one panel, which halves the sums that a cluster must exchange.
inline DenseProblem fp8_dense_problem(int64_t tokens, const MatrixLayout& matrix, bool may_quantize, bool fine_scales) {
  const std::span<const int> tiles(kFp8DenseTiles.begin() + !may_quantize, kFp8DenseTiles.end() - fine_scales);
  return {tokens, ceil_div(matrix.rows, kPanelRows), matrix.k_blocks(), kPanelRows * kBlockK, tiles, kNarrowRows};
}

inline DenseProblem weight_only_dense_problem(int64_t tokens, const GemmShape& gemm, int block_bytes) {
  return {tokens, gemm.column_tiles, gemm.k_blocks, block_bytes, kWeightOnlyDenseTiles, 0};
}

}  // namespace fp8moe::sm90
