// Arguments and launchers of the W8A8 dense kernel.
#pragma once

#include "sm90/common/dense/schedule.h"
#include "sm90/w8a8/arguments.h"

namespace fp8moe::sm90::w8a8 {

constexpr int kQuantizingRows = kSmallestRows;  // the W8A8 kernel with this tile quantizes its own tokens
constexpr std::array kDenseTiles{kQuantizingRows, 16, 32, kSwapAbRows, kWideRows};

// A tile is one panel, which halves the partial sums that a cluster must exchange. Tiles share no loads, so with a few
// hundred tokens L2's bandwidth is the likely limit.
inline DenseProblem dense_problem(int64_t tokens, const MatrixLayout& matrix, bool may_quantize, bool fine_scales) {
  constexpr DenseKernel kKernel{.most_rounds = 1,
                                .paired_rows = kSwapAbRows,
                                .holding_rows = kWideRows,
                                .block_time = 0.15f,
                                .row_time = 0.0016f,
                                .join_time = 0.022f,
                                .split_time = 0.034f,
                                .reread_share = 0.2f};
  const std::span<const int> tiles(kDenseTiles.begin() + !may_quantize, kDenseTiles.end() - fine_scales);
  return {tokens, ceil_div(matrix.rows, kPanelRows), matrix.k_blocks(), kPanelRows * kBlockK, tiles, kKernel};
}

struct DenseParams {
  DenseShape shape;
  Weights weights;
  TokenSource tokens;
  IntermediateRows staged;  // for tiles that do not quantize their own tokens
  DenseOutput output;
  bool fine_scales;
};

ClusterRoom cluster_room(int device);
void launch_dense(DenseParams params, int device, Stream stream);

}  // namespace fp8moe::sm90::w8a8
