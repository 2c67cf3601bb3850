// The W8A8 small-batch kernel's consumer warpgroup, with weights as M and tokens as N (swap-AB).
#pragma once

#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/common/pipeline.cuh"
#include "sm90/common/small_batch/results.cuh"
#include "sm90/w8a8/small_batch/shared_storage.cuh"

namespace fp8moe::sm90::w8a8::few_tokens {

using ConsumerBarrier = ptx::NamedBarrier<1, kConsumerThreads>;

// wgmma gives a thread two rows, 8 apart, times two members of one of a step's blocks.
FP8MOE_DEVICE int own_block() { return threadIdx.x / 2 % 2; }
FP8MOE_DEVICE int own_member(int i) { return threadIdx.x % 2 * 2 + i; }
FP8MOE_DEVICE int own_row(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * i; }

// A consumer warp waits out every latency alone, so each instruction of a step takes time. Plain weights, which most
// layers have, therefore get a loop of their own.
template <bool kIsPlain>
class StepAdder {
 public:
  FP8MOE_DEVICE explicit StepAdder(Shared& shared)
      : first_stage_(warp_uniform(ptx::shared_address(shared.stages) / 16)),
        rows_(ptx::pinned(shared.factors[0][own_block()].rows + own_row(0))),
        members_(ptx::pinned(shared.factors[0][own_block()].members + own_member(0))),
        sums_(ptx::pinned(shared.sums.values[0][own_block()] + own_row(0))),
        is_second_block_(__shfl_sync(~0u, own_block(), threadIdx.x)) {}

  // A member's column changes from one group to the next, so the sums cannot stay in registers. Only this warp has its
  // rows.
  FP8MOE_DEVICE void add(int stage, const BlockFactors (&factors)[kStepBlocks], ptx::Mbarrier& empty) const {
    float products[kStepBlocks][4], scales[4], totals[4];
    start_products(first_stage_ + stage * uint32_t{sizeof(Stage) / 16}, factors, products);
    const float* const rows = rows_ + stage * uint32_t{sizeof(factors) / sizeof(float)};
    const float4 both = *reinterpret_cast<const float4*>(members_ + stage * uint32_t{sizeof(factors) / sizeof(Member)});
    const Member members[] = {{both.x, __float_as_int(both.y)}, {both.z, __float_as_int(both.w)}};
    const auto sum_of = [&](int i) -> float& { return sums_[members[i % 2].column * Sums::kColumnFloats + i / 2 * 8]; };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = rows[i / 2 * 8] * members[i % 2].factor;
      totals[i] = members[i % 2].column >= 0 ? sum_of(i) : 0.0f;
      if constexpr (!kIsPlain) {
        const BlockFactors& own = factors[own_block()];
        totals[i] = fmaf(own.bias[own_row(i / 2)], own.bias_factors[own_member(i % 2)], totals[i]);
      }
    }
    ptx::pin(scales), ptx::pin(totals);
    ptx::wgmma_wait();
    empty.arrive();
#pragma unroll
    for (auto& product : products) ptx::pin(product);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float total = fmaf(is_second_block_ ? products[1][i] : products[0][i], scales[i], totals[i]);
      if (members[i % 2].column >= 0) sum_of(i) = total;
    }
    __syncwarp();
  }

 private:
  // `stage` is its address in units of 16 bytes.
  static FP8MOE_DEVICE void start_products(uint32_t stage, const BlockFactors (&factors)[kStepBlocks],
                                           float (&products)[kStepBlocks][4]) {
    constexpr int kMmaVectors = 2;
    uint32_t row_bytes[kStepBlocks];
#pragma unroll
    for (int block = 0; block < kStepBlocks; ++block)
      row_bytes[block] = kIsPlain ? kBlockK : warp_uniform(factors[block].row_bytes);
    ptx::wgmma_begin();
#pragma unroll
    for (int vector = 0; vector < kBlockK / kVectorBytes; vector += kMmaVectors) {
      const uint64_t tokens = ptx::matrix_descriptor(stage + offsetof(Stage, tokens) / 16 + vector, kBlockK);
#pragma unroll
      for (int block = 0; block < kStepBlocks; ++block) {
        // A half block of weights is read twice over: the tokens' other half is zero.
        const uint32_t start = stage + block * sizeof(Stage::weights[0]) / 16 + (vector & (row_bytes[block] / 16 - 1));
        const uint64_t weights = ptx::matrix_descriptor(start, row_bytes[block]);
        vector == 0 ? ptx::wgmma_e4m3<false>(products[block], weights, tokens)
                    : ptx::wgmma_e4m3<true>(products[block], weights, tokens);
      }
    }
    ptx::wgmma_commit();
  }

  uint32_t first_stage_;
  // The thread's places in the first stage's factors, and in the first column of sums.
  const float* rows_;
  const Member* members_;
  float* sums_;
  int is_second_block_;  // from a shuffle, which ptxas will not repeat in each step
};

// A warp's part in finishing a tile: every fourth column, so either all of them are this CTA's own or none is. A lane
// has a row of each half. It is made before the steps, which leaves little to do after them.
class TileWriter {
 public:
  FP8MOE_DEVICE TileWriter(const SmallBatchParams& params, const ScheduleShape& shape, const Tile& tile, int turn,
                           Shared& shared)
      : params_(params), shape_(shape), column_(threadIdx.x / 32), columns_(params.columns(shape.gemm)) {
    const int row = shape.gemm == 0 ? shared.expert_groups.pairs[tile.first_group][column_] : column_;
    const int place = first_row(params.weights.layout, tile.index, 0) + threadIdx.x % 32;
    places_left_ = row == ExpertGroups::kNoPair || turn < 0 ? 0 : params.output.width - place;
    if (params.weights.layout.gated) places_left_ = min(places_left_, 1);
    target_ = static_cast<uint16_t*>(params.output.data) + row * params.output.stride + place;
    sums_ = ptx::pinned(shared.sums.values[Sums::first_column(shape.gemm, turn) + column_][0] + threadIdx.x % 32);
    ptx::pin(columns_), ptx::pin(places_left_), ptx::pin(target_);
  }

  FP8MOE_DEVICE void finish(small_batch::ClusterSums<kHalfRows>& cluster_sums) {
    ConsumerBarrier::sync();
#pragma unroll 1
    for (; column_ < columns_; column_ += kWarps, sums_ += kWarps * Sums::kColumnFloats) {
      float2 sum = take_sums();
      if (shape_.log2_cluster > 0 && !cluster_sums.join(shape_.log2_cluster, column_, threadIdx.x % 32, sum)) continue;
      write(sum);
      target_ += kWarps * params_.output.stride;
    }
    __syncwarp();
  }

 private:
  static constexpr int kWarps = kConsumerThreads / 32;
  static_assert(kWarps % small_batch::kMaxCluster == 0 && kWarps == kMembers);

  // It leaves zeros.
  FP8MOE_DEVICE float2 take_sums() const {
    float* const second = sums_ + Sums::kColumnFloats / kStepBlocks;
    const float2 sum{sums_[0] + second[0], sums_[kHalfRows] + second[kHalfRows]};
    sums_[0] = sums_[kHalfRows] = second[0] = second[kHalfRows] = 0.0f;
    return sum;
  }

  FP8MOE_DEVICE void write(float2 sum) const {
    const float2 results = small_batch::finish_sums(params_, shape_.gemm, sum);
    const uint32_t pair = small_batch::pack_for(params_.output, results);
    if (places_left_ > 0) __stwb(target_, uint16_t(pair));
    if (places_left_ > kHalfRows) __stwb(target_ + kHalfRows, uint16_t(pair >> 16));
  }

  const SmallBatchParams& params_;
  const ScheduleShape& shape_;
  int column_;
  int columns_;
  int places_left_;  // in the output's row, from the lane's first on
  uint16_t* target_;
  float* sums_;
};

FP8MOE_DEVICE void consume(const SmallBatchParams& params, const ScheduleShape& shape, const Schedule& schedule,
                           Shared& shared) {
#pragma unroll
  for (uint32_t i = threadIdx.x; i < sizeof(Sums) / sizeof(float4); i += kConsumerThreads)
    reinterpret_cast<float4*>(&shared.sums)[i] = {};
  ConsumerBarrier::sync();
  int stage = 0, lap = 0, steps_left = schedule.tiles * schedule.steps;
  const auto add_steps = [&](const auto& adder) {
#pragma unroll 1
    for (const int end = steps_left - schedule.steps; steps_left > end; --steps_left) {
      if (steps_left <= 2 * kStages) ptx::let_next_kernel_start();  // about when the producers do
      shared.full[stage].wait(lap & 1);
      adder.add(stage, shared.factors[stage], shared.empty[stage]);
      if (++stage == kStages) stage = 0, ++lap;
    }
  };
  // Code runs slowly the first time, so while the first weights load, turn -1 rehearses the end of a tile.
  const bool rehearses = shape.gemm == 0 && shape.log2_cluster == 0 && schedule.tiles > 0;
#pragma unroll 1
  for (int turn = rehearses ? -1 : 0; turn < schedule.tiles; ++turn) {
    TileWriter writer(params, shape, schedule.tile(max(turn, 0)), turn, shared);
    if (shape.gemm == 1) ptx::wait_for_previous_kernel();
    if (turn >= 0) params.weights.is_plain() ? add_steps(StepAdder<true>(shared)) : add_steps(StepAdder<false>(shared));
    writer.finish(shared.cluster_sums);
  }
}

}  // namespace fp8moe::sm90::w8a8::few_tokens
