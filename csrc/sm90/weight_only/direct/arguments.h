// What the weight-only direct kernel takes, and which warp reads which blocks. A tile is one slab, and the warps
// of a cluster each take a stretch of its blocks.
#pragma once

#include "sm90/common/direct/schedule.h"
#include "sm90/weight_only/arguments.h"

namespace fp8moe::sm90::weight_only {

struct DirectParams {
  direct::Pairs pairs;
  dequant::Weights weights;
  dequant::BlockOrder order;
  HalfRows input;
  HalfRows output;
  Activation activation;
  float output_scale;
};

void launch_direct(int gemm, const DirectParams& params, int multiprocessors, int device, Stream stream);

constexpr int kLog2DirectWarps = 3;
constexpr int kDirectWarps = 1 << kLog2DirectWarps;

// The first GEMM leaves half of each SM to the second, whose CTAs then spread evenly.
inline direct::ScheduleShape choose_direct_schedule(int gemm, int slabs, int chunks, int pairs, int multiprocessors) {
  return direct::choose_schedule(gemm, slabs, chunks, pairs, multiprocessors, 1);
}

// Consecutive chunks of one team.
struct Run {
  int team;
  int first_chunk;
  int end_chunk;
};

// A warp's stretch of every tile, counted through all of the tile's teams.
class Stretch {
 public:
  FP8MOE_HOST_DEVICE Stretch(const direct::ScheduleShape& shape, uint32_t teams, uint32_t cta, uint32_t warp)
      : chunks_(shape.k_blocks.value()) {
    const uint64_t all = (shape.gemm == 0 ? 1 : teams) * chunks_;
    const uint32_t part = (cta & ((1 << shape.log2_cluster) - 1)) * kDirectWarps + warp;
    const int log2_parts = shape.log2_cluster + kLog2DirectWarps;
    const uint32_t first = all * part >> log2_parts;
    blocks = (all * (part + 1) >> log2_parts) - first;
    first_team_ = first / shape.k_blocks;
    first_chunk_ = first - first_team_ * chunks_;
  }

  FP8MOE_HOST_DEVICE Run first_run(const direct::Tile& tile) const {
    return {tile.first_team + first_team_, first_chunk_, std::min(first_chunk_ + blocks, +chunks_)};
  }

  // With `left` blocks of the stretch to go.
  FP8MOE_HOST_DEVICE Run run_after(int team, int left) const { return {team + 1, 0, std::min(left, +chunks_)}; }

  int blocks;

 private:
  int chunks_;
  int first_team_;
  int first_chunk_;
};

}  // namespace fp8moe::sm90::weight_only
