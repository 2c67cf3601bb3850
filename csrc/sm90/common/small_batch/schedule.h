// What every family's small-batch kernel takes, and which CTA reads which weights. A layer on a few tokens is two
// launches, one for each GEMM, with no plan before them and no combine after.
//
// A tile is a few weight rows. In the first GEMM it belongs to one expert group, and in the second it runs through the
// blocks of every group. Where tiles are few, the CTAs of a cluster share the blocks of one.
#pragma once

#include <algorithm>
#include <bit>

#include "common/math.h"
#include "common/params.h"

namespace fp8moe::sm90::small_batch {

constexpr int kMaxTokens = 16;
constexpr int kMembers = 4;  // of an expert group
// While the groups are formed, each token has a power of two of the CTA's threads, which thus lie in one warp.
constexpr int kSeats = 256;
constexpr int kMaxPairs = kSeats - 1;

constexpr int log2_seats_for(int top_k) { return std::bit_width(unsigned(std::max(top_k, 1) - 1)); }

// Each pair has a 16-bit intermediate row, for which the scratch has limited room.
constexpr int most_pairs(int intermediate_size) {
  return std::clamp((4 << 20) / std::max(intermediate_size, 1), 32, +kMaxPairs);
}

struct Pairs {
  Routing routing;
  Array router_weights;  // data is null for the GEMM that does not apply them
  int tokens;
  Divisor top_k;
  int log2_seats;

  // A tile's sums have a column for each member of its group in the first GEMM, and for each token in the second.
  FP8MOE_HOST_DEVICE int columns(int gemm) const { return gemm == 0 ? std::min(tokens, +kMembers) : tokens; }
};

constexpr int kStepBlocks = 2;
constexpr int kLog2MaxCluster = 2;  // larger clusters gain at most 1% on an H100
constexpr int kMaxCluster = 1 << kLog2MaxCluster;

struct ScheduleShape {
  int gemm;
  Divisor tiles;  // of a matrix
  Divisor k_blocks;
  Divisor clusters;
  int log2_cluster;
  int prefetching_ctas;

  int ctas() const { return clusters.value() << log2_cluster; }

  // Or -1. This assumes that each pair is an expert group, as those of the first token are.
  FP8MOE_HOST_DEVICE int tile_to_prefetch(int cta, int pair) const {
    const uint32_t tile = cta - pair * tiles.value();
    return cta < prefetching_ctas && tile < tiles.value() ? int(tile) : -1;
  }
};

// The first GEMM has up to `first_gemm_ctas` for each SM. An SM holds two at a time, and can use about three times its
// share of the memory's bandwidth.
inline ScheduleShape choose_schedule(int gemm, int tiles, int k_blocks, int pairs, int multiprocessors,
                                     int first_gemm_ctas) {
  int clusters = tiles, log2_cluster = 0;
  if (gemm == 0) {
    clusters = std::min<int64_t>(int64_t{tiles} * pairs, first_gemm_ctas * multiprocessors);
    if (3 * clusters < multiprocessors) log2_cluster = kLog2MaxCluster;
  } else {
    while (log2_cluster < kLog2MaxCluster && 10 * tiles << log2_cluster < 9 * multiprocessors) ++log2_cluster;
  }
  return {gemm, Divisor(tiles), Divisor(k_blocks), Divisor(clusters), log2_cluster};
}

struct Tile {
  int index;
  int first_group;
  int expert_groups;
};

struct Block {
  int expert_group;
  int index;
  bool is_padding;  // repeats the tile's last block, to fill a step
};

// One CTA's work, where CTAs take tiles in turn and multiply them in steps of two blocks.
class Schedule {
 public:
  int tiles;
  int steps;  // of each

  FP8MOE_HOST_DEVICE Schedule(const ScheduleShape& shape, uint32_t expert_groups, uint32_t cta)
      : shape_(shape), tile_groups_(shape.gemm == 0 ? 1 : expert_groups), first_tile_(cta >> shape.log2_cluster) {
    const uint32_t all_steps = ceil_div(tile_groups_ * shape.k_blocks.value(), kStepBlocks);
    const uint32_t rank = cta - (first_tile_ << shape.log2_cluster);
    first_step_ = all_steps * rank >> shape.log2_cluster;
    steps = (all_steps * (rank + 1) >> shape.log2_cluster) - first_step_;
    tiles = shape.gemm == 0
                ? (expert_groups * shape.tiles.value() + shape.clusters.value() - 1 - first_tile_) / shape.clusters
                : 1;
  }

  FP8MOE_HOST_DEVICE Tile tile(uint32_t turn) const {
    const uint32_t index = first_tile_ + turn * shape_.clusters.value();
    return {int(index % shape_.tiles), int(index / shape_.tiles), int(tile_groups_)};
  }

  FP8MOE_HOST_DEVICE Block block(const Tile& tile, uint32_t step, uint32_t in_step) const {
    const uint32_t wanted = (first_step_ + step) * kStepBlocks + in_step;
    const uint32_t index = std::min(wanted, tile_groups_ * shape_.k_blocks.value() - 1);
    return {tile.first_group + int(index / shape_.k_blocks), int(index % shape_.k_blocks), index != wanted};
  }

 private:
  const ScheduleShape& shape_;
  uint32_t tile_groups_;
  uint32_t first_tile_;
  uint32_t first_step_;
};

}  // namespace fp8moe::sm90::small_batch
