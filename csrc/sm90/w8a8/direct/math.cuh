// The warpgroup that multiplies, with weights as M and tokens as N, and writes the results.
#pragma once

#include "common/activation.cuh"
#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/w8a8/direct/shared.cuh"

namespace fp8moe::sm90::w8a8 {

using MathBarrier = ptx::NamedBarrier<1, kMathThreads>;

// wgmma gives a thread two rows, 8 apart, times two tokens of one of a step's blocks. When a tile ends, the lanes that
// have the same tokens add their blocks, and each keeps one row.
using BlockSums = float[2][2];
using Sums = float[2];

FP8MOE_DEVICE int own_block() { return threadIdx.x / 2 % 2; }
FP8MOE_DEVICE int own_token(int i) { return threadIdx.x % 2 * 2 + i; }
FP8MOE_DEVICE int own_row(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * i; }
FP8MOE_DEVICE int kept_row() { return own_row(own_block()); }

FP8MOE_DEVICE uint32_t kept_column(const WeightLayout& layout, const Tile& tile) {
  return first_row(layout, tile.index, kept_row() / kHalfRows) + kept_row() % kHalfRows;
}

FP8MOE_DEVICE void add_bias(const Weights& weights, int gemm, const Teams& teams, const Tile& tile, Sums& sums) {
  const WeightLayout& layout = weights.layout;
  const uint32_t column = kept_column(layout, tile), panel = column / kPanelRows;
  const float* bias = weights.bias + (layout.gated ? kPanels * panel + kept_row() / kHalfRows : panel) * kPanelRows +
                      column % kPanelRows;
#pragma unroll 4
  for (int team = tile.first_team; team < tile.first_team + tile.teams; ++team) {
    const float value = bias[int64_t{teams.experts[team]} * layout.tiles() * kTileColumns];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Member member = teams.members[team][own_token(i)];
      if (member.pair >= 0) sums[i] = fmaf(value, gemm == 0 ? 1.0f : member.weight, sums[i]);
    }
  }
}

FP8MOE_DEVICE void add_step(const Stage& stage, const BlockFactors (&factors)[kStepBlocks], ptx::Mbarrier& empty,
                            BlockSums& sums) {
  constexpr int kMmaVectors = 2;
  float products[kStepBlocks][4], scales[4];
  int row_bytes[kStepBlocks];
#pragma unroll
  for (int block = 0; block < kStepBlocks; ++block) row_bytes[block] = __shfl_sync(~0u, factors[block].row_bytes, 0);
  ptx::wgmma_begin();
#pragma unroll
  for (int vector = 0; vector < kBlockK / kVectorBytes; vector += kMmaVectors) {
    const uint64_t tokens = ptx::matrix_descriptor(ptx::shared_address(stage.tokens) / 16 + vector, kBlockK);
#pragma unroll
    for (int block = 0; block < kStepBlocks; ++block) {
      // A half block of weights is read twice over: the tokens' other half is zero.
      const uint32_t start = ptx::shared_address(stage.weights[block]) / 16 + (vector & (row_bytes[block] / 16 - 1));
      const uint64_t weights = ptx::matrix_descriptor(start, row_bytes[block]);
      vector == 0 ? ptx::wgmma_e4m3<false>(products[block], weights, tokens)
                  : ptx::wgmma_e4m3<true>(products[block], weights, tokens);
    }
  }
  ptx::wgmma_commit();
  const BlockFactors& own = factors[own_block()];
#pragma unroll
  for (int i = 0; i < 4; ++i) scales[i] = own.rows[own_row(i / 2)] * own.tokens[own_token(i % 2)];
  ptx::wgmma_wait();
  empty.arrive();
#pragma unroll
  for (auto& product : products) ptx::pin(product);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sums[i / 2][i % 2] = fmaf(own_block() ? products[1][i] : products[0][i], scales[i], sums[i / 2][i % 2]);
}

FP8MOE_DEVICE void add_blocks(const BlockSums& blocks, Sums& sums) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float kept = own_block() ? blocks[1][i] : blocks[0][i], given = own_block() ? blocks[0][i] : blocks[1][i];
    sums[i] += kept + __shfl_xor_sync(~0u, given, 2);
  }
}

// The cluster's first CTA adds the others' sums, in a fixed order, and gets true.
FP8MOE_DEVICE bool join_cluster(int cluster, Sums& sums, Shared& shared) {
  if (const int rank = ptx::cluster_rank(); rank > 0) {
    ptx::send(0, &shared.handed_over[rank - 1][threadIdx.x], {sums[0], sums[1]}, shared.all_handed_over);
    return false;
  }
  shared.all_handed_over.wait(0);
#pragma unroll
  for (int other = 0; other < kMaxCluster - 1; ++other) {
    const float2 part = other < cluster - 1 ? shared.handed_over[other][threadIdx.x] : float2{};
    sums[0] += part.x, sums[1] += part.y;
  }
  return true;
}

// With a gate, the upper two warps hold the up rows, and the lower two write the results.
FP8MOE_DEVICE void write_hidden(const DirectParams& params, const Tile& tile, int turn, Sums& sums, Shared& shared) {
  constexpr int kHalfThreads = kMathThreads / kHalves;
  float2* const handed_over = shared.handed_over[turn % 2];
  handed_over[threadIdx.x] = {sums[0], sums[1]};
  MathBarrier::sync();
  const float2 other = handed_over[threadIdx.x ^ kHalfThreads];
  Sums up = {other.x, other.y};
  activate(params.activation, sums, up);
  const int column = kept_column(params.weights.layout, tile);
  const bool writes = column < params.output.width && (threadIdx.x < kHalfThreads || !params.weights.layout.gated);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = shared.teams.members[tile.first_team][own_token(i)].pair;
    if (writes && pair >= 0)
      static_cast<__nv_bfloat16*>(params.output.data)[pair * params.output.stride + column] = sums[i];
  }
}

FP8MOE_DEVICE void write_output(const DirectParams& params, const Tile& tile, const Sums& sums) {
  const int column = tile.index * kTileRows + kept_row();
  const float first = sums[0] * params.output_scale, second = sums[1] * params.output_scale;
  const uint32_t pair = params.output.type == Scalar::kBf16 ? pack_pair<Scalar::kBf16>(first, second)
                                                            : pack_pair<Scalar::kFp16>(first, second);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (own_token(i) < params.tokens && column < params.output.width) {
      static_cast<uint16_t*>(params.output.data)[own_token(i) * params.output.stride + column] = pair >> 16 * i;
    }
  }
}

FP8MOE_DEVICE void compute(const DirectParams& params, const ScheduleShape& shape, const Schedule& schedule,
                           Shared& shared) {
  int stage = 0, lap = 0, steps_left = schedule.tiles * schedule.steps;
#pragma unroll 1
  for (int turn = 0; turn < schedule.tiles; ++turn) {
    const Tile tile = schedule.tile(turn);
    Sums sums = {};
    BlockSums blocks = {};
    if (params.weights.bias && ptx::cluster_rank() == 0) add_bias(params.weights, shape.gemm, shared.teams, tile, sums);
    if (shape.gemm == 1) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0; step < schedule.steps; ++step) {
      if (steps_left-- <= 2 * kStages) ptx::let_next_kernel_start();  // about when the loaders do
      shared.full[stage].wait(lap & 1);
      add_step(shared.stages[stage], shared.factors[stage], shared.empty[stage], blocks);
      if (++stage == kStages) stage = 0, ++lap;
    }
    add_blocks(blocks, sums);
    if (shape.log2_cluster > 0 && !join_cluster(1 << shape.log2_cluster, sums, shared)) break;
    shape.gemm == 0 ? write_hidden(params, tile, turn, sums, shared) : write_output(params, tile, sums);
  }
}

}  // namespace fp8moe::sm90::w8a8
