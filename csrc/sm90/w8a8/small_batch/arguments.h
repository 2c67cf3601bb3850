// What the W8A8 small-batch kernel takes, and its tiles, which are 64 weight rows.
#pragma once

#include "sm90/common/small_batch/schedule.h"
#include "sm90/w8a8/arguments.h"

namespace fp8moe::sm90::w8a8 {

constexpr int kHalves = 2;  // of a tile: gate and up, or neighbours
constexpr int kHalfRows = 32;

FP8MOE_HOST_DEVICE int tiles_of(const WeightLayout& layout) {
  return ceil_div(layout.matrix.rows, layout.gated ? kHalfRows : kHalves * kHalfRows);
}

// The first row of a tile's half, within its gate or up matrix if there are two.
FP8MOE_HOST_DEVICE int first_row(const WeightLayout& layout, int tile, int half) {
  return (layout.gated ? tile : kHalves * tile + half) * kHalfRows;
}

inline small_batch::ScheduleShape choose_small_batch_schedule(int gemm, const WeightLayout& layout, int pairs,
                                                              int multiprocessors) {
  small_batch::ScheduleShape shape =
      small_batch::choose_schedule(gemm, tiles_of(layout), layout.matrix.k_blocks(), pairs, multiprocessors, 2);
  // Prefetching the second GEMM's weights as well gains at most 1% on an H100.
  if (gemm == 0 && layout.gated && shape.log2_cluster == 0) shape.prefetching_ctas = multiprocessors;
  return shape;
}

// The first GEMM writes a row for each (token, slot) pair. The second reads them, and sums over the experts as it goes.
struct SmallBatchParams : small_batch::Pairs {
  Weights weights;
  TokenSource input;
  HalfRows output;
  Activation activation;
  float output_scale;
};

void launch_small_batch(int gemm, const SmallBatchParams& params, int multiprocessors, int device, Stream stream);

}  // namespace fp8moe::sm90::w8a8
