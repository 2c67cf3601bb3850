// What the weight-only small-batch kernel takes, and which warp reads which blocks.
//
// A segment is one slab of one expert group. In the first GEMM a cluster takes consecutive segments, and in the second
// one slab's segments of all groups. Its warps each take an even stretch of their blocks, and meet only at the end.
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

// A CTA's sums have room for this many segments of the first GEMM. One that warps share takes room for each of them.
constexpr int kSumColumns = kSmallBatchWarps * small_batch::kMaxTokens;
constexpr int kMaxSegments = kSumColumns / small_batch::kMembers - (kSmallBatchWarps - 1);

// Two CTAs on an SM hide each other's waits. But if the second GEMM has at most one for each SM, the first leaves it
// half of each, room for sums permitting, or they would not spread evenly. Its slabs cover the first's depth.
inline small_batch::ScheduleShape choose_small_batch_schedule(int gemm, int slabs, int chunks, int pairs,
                                                              int multiprocessors) {
  const auto second = small_batch::choose_schedule(1, chunks * kChunk / kSlabRows, 1, pairs, multiprocessors, 1);
  const int for_room = ceil_div(int64_t{slabs} * pairs, kMaxSegments * multiprocessors);
  small_batch::ScheduleShape shape = small_batch::choose_schedule(
      gemm, slabs, chunks, pairs, multiprocessors, std::max(for_room, second.ctas() > multiprocessors ? 2 : 1));
  if (gemm == 0 && shape.log2_cluster == 0) shape.prefetching_ctas = shape.ctas();
  return shape;
}

struct Segment {
  int index;  // within the CTA's share
  int expert_group;
  int slab;
};

// Consecutive chunks of one segment.
struct Run : Segment {
  int first_chunk;
  int end_chunk;

  FP8MOE_HOST_DEVICE int blocks() const { return end_chunk - first_chunk; }
};

struct Stretch {
  Run first_run;
  int blocks;
};

// One CTA's work.
class Share {
 public:
  int segments;

  FP8MOE_HOST_DEVICE Share(const small_batch::ScheduleShape& shape, uint32_t expert_groups, uint32_t cta)
      : segments(expert_groups), shape_(shape), first_segment_(cta >> shape.log2_cluster) {
    const uint32_t cluster = first_segment_;
    first_part_ = (cta - (cluster << shape.log2_cluster)) * kSmallBatchWarps;
    if (shape.gemm == 1) return;
    const uint32_t all = expert_groups * shape.tiles.value();
    const uint32_t each = all / shape.clusters, rest = all - each * shape.clusters.value();
    segments = each + (cluster < rest);
    first_segment_ = each * cluster + std::min(cluster, rest);
  }

  // The second GEMM's segments all add up to one.
  FP8MOE_HOST_DEVICE int results() const { return shape_.gemm == 0 ? segments : 1; }

  FP8MOE_HOST_DEVICE Segment segment(int index) const {
    if (shape_.gemm == 1) return {index, index, int(first_segment_)};
    return {index, int((first_segment_ + index) / shape_.tiles), int((first_segment_ + index) % shape_.tiles)};
  }

  FP8MOE_HOST_DEVICE Stretch stretch(uint32_t warp) const {
    const uint32_t first = first_block(warp), index = first / shape_.k_blocks;
    const int blocks = first_block(warp + 1) - first, first_chunk = first - index * chunks();
    return {{segment(index), first_chunk, std::min(first_chunk + blocks, chunks())}, blocks};
  }

  // With `left` blocks of the stretch to go.
  FP8MOE_HOST_DEVICE Run run_after(const Segment& last, int left) const {
    const bool ends_group = shape_.gemm == 1 || last.slab + 1 == int(shape_.tiles.value());
    const int slab = shape_.gemm == 1 ? last.slab : ends_group ? 0 : last.slab + 1;
    return {{last.index + 1, last.expert_group + ends_group, slab}, 0, std::min(left, chunks())};
  }

  // Where a warp adds up a segment's members in the first GEMM, or all tokens in the second.
  FP8MOE_HOST_DEVICE int first_column(int warp, int segment) const {
    return (shape_.gemm == 0 ? segment * small_batch::kMembers : 0) +
           warp * (shape_.gemm == 0 ? small_batch::kMembers : small_batch::kMaxTokens);
  }

  // Otherwise those columns may be another warp's.
  FP8MOE_HOST_DEVICE bool owns_columns(int warp, int segment) const {
    const uint32_t first = segment * chunks();
    return shape_.gemm == 1 || (first_block(warp) < first + chunks() && first_block(warp + 1) > first);
  }

 private:
  FP8MOE_HOST_DEVICE int chunks() const { return shape_.k_blocks.value(); }

  FP8MOE_HOST_DEVICE uint32_t first_block(uint32_t warp) const {
    return segments * chunks() * (first_part_ + warp) >> (shape_.log2_cluster + kLog2SmallBatchWarps);
  }

  const small_batch::ScheduleShape& shape_;
  uint32_t first_segment_;  // counted through all groups' slabs
  uint32_t first_part_;     // among the cluster's warps
};

}  // namespace fp8moe::sm90::weight_only
