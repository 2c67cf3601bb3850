// Joins the sums of a cluster's CTAs. Each CTA finishes some of the tile's columns, so none receives them all.
#pragma once

#include "ptx/cluster.cuh"
#include "sm90/common/small_batch/schedule.h"

namespace fp8moe::sm90::small_batch {

// A column of a tile is kParts parts, each of two rows. A cluster can join only once.
template <int kParts>
class ClusterSums {
 public:
  // For one thread, before the cluster meets.
  FP8MOE_DEVICE void init(int log2_cluster, int columns) {
    const int others = (1 << log2_cluster) - 1, own_columns = (columns + others - ptx::cluster_rank()) >> log2_cluster;
    landed_.init(1);
    landed_.arrive_expecting(others * own_columns * sizeof(received_[0]));
    ptx::publish_barriers_to_cluster();
  }

  // True in the CTA that finishes the column, which then has the whole sum. The order is fixed.
  FP8MOE_DEVICE bool join(int log2_cluster, int column, int part, float2& sum) {
    const int others = (1 << log2_cluster) - 1, own_place = (ptx::cluster_rank() - column - 1) & others;
    float2(*const received)[kParts] = received_ + (column >> log2_cluster) * others;
    const uint32_t lanes = __activemask();
    if (own_place < others) ptx::send(column & others, &received[own_place][part], sum, landed_);
    __syncwarp(lanes);  // a warp with two columns must not wait for one before it has sent the other
    if (own_place < others) return false;
    landed_.wait(0);
#pragma unroll
    for (int sender = 0; sender < kMaxCluster - 1; ++sender) {
      const float2 other = sender < others ? received[sender][part] : float2{};
      sum.x += other.x, sum.y += other.y;
    }
    return true;
  }

 private:
  float2 received_[kMaxTokens / kMaxCluster * (kMaxCluster - 1)][kParts];
  ptx::Mbarrier landed_;
};

}  // namespace fp8moe::sm90::small_batch
