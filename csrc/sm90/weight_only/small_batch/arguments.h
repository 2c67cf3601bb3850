// What the weight-only small-batch kernel takes, and which warp reads which blocks. A tile is one slab, and the warps
// of a cluster each take a stretch of its blocks.
#pragma once

#include "sm90/common/small_batch/schedule.h"
#include "sm90/weight_only/arguments.h"

namespace fp8moe::sm90::weight_only {

struct SmallBatchParams {
  small_batch::Pairs pairs;
  dequant::Weights weights;
  dequant::BlockOrder order;
  HalfRows input;
  HalfRows output;
  Activation activation;
  float output_scale;
};

void launch_small_batch(int gemm, const SmallBatchParams& params, int multiprocessors, int device, Stream stream);

constexpr int kLog2SmallBatchWarps = 3;
constexpr int kSmallBatchWarps = 1 << kLog2SmallBatchWarps;

// The first GEMM leaves half of each SM to the second, whose CTAs then spread evenly.
inline small_batch::ScheduleShape choose_small_batch_schedule(int gemm, int slabs, int chunks, int pairs,
                                                              int multiprocessors) {
  return small_batch::choose_schedule(gemm, slabs, chunks, pairs, multiprocessors, 1);
}

// Consecutive chunks of one expert group.
struct Run {
  int expert_group;
  int first_chunk;
  int end_chunk;
};

// A warp's stretch of every tile, counted through all of the tile's expert groups.
class Stretch {
 public:
  FP8MOE_HOST_DEVICE Stretch(const small_batch::ScheduleShape& shape, uint32_t expert_groups, uint32_t cta,
                             uint32_t warp)
      : chunks_(shape.k_blocks.value()) {
    const uint64_t all = (shape.gemm == 0 ? 1 : expert_groups) * chunks_;
    const uint32_t part = (cta & ((1 << shape.log2_cluster) - 1)) * kSmallBatchWarps + warp;
    const int log2_parts = shape.log2_cluster + kLog2SmallBatchWarps;
    const uint32_t first = all * part >> log2_parts;
    blocks = (all * (part + 1) >> log2_parts) - first;
    first_group_ = first / shape.k_blocks;
    first_chunk_ = first - first_group_ * chunks_;
  }

  FP8MOE_HOST_DEVICE Run first_run(const small_batch::Tile& tile) const {
    return {tile.first_group + first_group_, first_chunk_, std::min(first_chunk_ + blocks, +chunks_)};
  }

  // With `left` blocks of the stretch to go.
  FP8MOE_HOST_DEVICE Run run_after(int expert_group, int left) const {
    return {expert_group + 1, 0, std::min(left, +chunks_)};
  }

  int blocks;

 private:
  int chunks_;
  int first_group_;
  int first_chunk_;
};

}  // namespace fp8moe::sm90::weight_only
