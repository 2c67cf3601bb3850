// The warpgroup that multiplies, with weights as M and tokens as N, and writes the results.
#pragma once

#include "common/activation.cuh"
#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/direct/shared.cuh"

namespace fp8moe::sm90::direct {

// A thread has two rows of the tile, 8 apart, times two neighbouring tokens.
constexpr int kValues = 4;
using Sums = float[kValues];
using MathBarrier = ptx::NamedBarrier<1, kMathThreads>;

FP8MOE_DEVICE int own_row(int value) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + value / 2 * 8; }
FP8MOE_DEVICE int own_token(int value) { return threadIdx.x % 4 * 2 + value % 2; }

FP8MOE_DEVICE int own_column(const WeightLayout& layout, const Tile& tile, int value) {
  return first_row(layout, tile.index, own_row(0) / kHalfRows) + own_row(value) % kHalfRows;
}

FP8MOE_DEVICE void add_bias(const Weights& weights, int gemm, const Teams& teams, const Tile& tile, Sums& sums) {
  const uint32_t column = own_column(weights.layout, tile, 0);
  const uint32_t in_table =
      weights.layout.gated ? (column / kPanelRows * kPanels + own_row(0) / kHalfRows) * kPanelRows + column % kPanelRows
                           : column;
#pragma unroll 4
  for (int team = tile.first_team; team < tile.first_team + tile.teams; ++team) {
    const float* bias = weights.bias + int64_t{teams.experts[team]} * weights.layout.tiles() * kTileColumns + in_table;
#pragma unroll
    for (int v = 0; v < kValues; ++v) {
      const Member member = teams.members[team][own_token(v)];
      const float value = bias[own_row(v) - own_row(0)];
      if (member.pair >= 0) sums[v] = fmaf(value, gemm == 0 ? 1.0f : member.weight, sums[v]);
    }
  }
}

FP8MOE_DEVICE void add_step(const Stage& stage, const BlockFactors (&factors)[kStepBlocks], ptx::Mbarrier& empty,
                            Sums& sums) {
  constexpr int kMmaVectors = 2;
  float products[kStepBlocks][kValues], scales[kStepBlocks][kValues];
  int row_bytes[kStepBlocks];
#pragma unroll
  for (int block = 0; block < kStepBlocks; ++block) row_bytes[block] = __shfl_sync(~0u, factors[block].row_bytes, 0);
  ptx::wgmma_begin();
#pragma unroll
  for (int vector = 0; vector < kBlockK / kVectorBytes; vector += kMmaVectors) {
#pragma unroll
    for (int block = 0; block < kStepBlocks; ++block) {
      // A half block of weights is read twice over: the tokens' other half is zero.
      const uint64_t weights = ptx::matrix_descriptor(
          ptx::shared_address(stage.weights[block]) / 16 + (vector & (row_bytes[block] / 16 - 1)), row_bytes[block]);
      const uint64_t tokens = ptx::matrix_descriptor(ptx::shared_address(stage.tokens[block]) / 16 + vector, kBlockK);
      vector == 0 ? ptx::wgmma_e4m3<false>(products[block], weights, tokens)
                  : ptx::wgmma_e4m3<true>(products[block], weights, tokens);
    }
  }
  ptx::wgmma_commit();
#pragma unroll
  for (int i = 0; i < kStepBlocks * kValues; ++i) {
    const BlockFactors& own = factors[i / kValues];
    scales[i / kValues][i % kValues] = own.rows[own_row(i % kValues)] * own.tokens[own_token(i % kValues)];
  }
  ptx::wgmma_wait();
  empty.arrive();
#pragma unroll
  for (int block = 0; block < kStepBlocks; ++block) {
    ptx::pin(products[block]);
#pragma unroll
    for (int v = 0; v < kValues; ++v) sums[v] = fmaf(products[block][v], scales[block][v], sums[v]);
  }
}

// With a gate, the upper two warps hold the up rows, and the lower two write the results.
FP8MOE_DEVICE void write_hidden(const Params& params, const Tile& tile, int turn, Sums& sums, Shared& shared) {
  constexpr int kHalfThreads = kMathThreads / kHalves;
  float4* const handed_over = shared.handed_over[turn % 2];
  handed_over[threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
  MathBarrier::sync();
  const float4 other = handed_over[threadIdx.x ^ kHalfThreads];
  Sums up = {other.x, other.y, other.z, other.w};
  activate(params.activation, sums, up);
#pragma unroll
  for (int v = 0; v < kValues; ++v) {
    const int pair = shared.teams.members[tile.first_team][own_token(v)].pair,
              column = own_column(params.weights.layout, tile, v);
    if (pair >= 0 && column < params.output.width && (threadIdx.x < kHalfThreads || !params.weights.layout.gated)) {
      static_cast<__nv_bfloat16*>(params.output.data)[pair * params.output.stride + column] = sums[v];
    }
  }
}

// The cluster's first CTA adds the others' sums, in a fixed order.
FP8MOE_DEVICE bool join_cluster(int cluster, Sums& sums, Shared& shared) {
  if (const int rank = ptx::cluster_rank(); rank > 0) {
    ptx::send(0, &shared.handed_over[rank - 1][threadIdx.x], {sums[0], sums[1], sums[2], sums[3]},
              shared.all_handed_over);
    return false;
  }
  shared.all_handed_over.wait(0);
#pragma unroll
  for (int other = 0; other < kMaxCluster - 1; ++other) {
    const float4 part = other < cluster - 1 ? shared.handed_over[other][threadIdx.x] : float4{};
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
  return true;
}

FP8MOE_DEVICE void write_output(const Params& params, const Tile& tile, const Sums& sums) {
#pragma unroll
  for (int v = 0; v < kValues; ++v) {
    const int column = tile.index * kTileRows + own_row(v);
    const float value = sums[v] * params.output_scale;
    const uint32_t bits = params.output.type == Scalar::kBf16 ? pack_pair<Scalar::kBf16>(value, 0.0f)
                                                              : pack_pair<Scalar::kFp16>(value, 0.0f);
    if (own_token(v) < params.tokens && column < params.output.width) {
      static_cast<uint16_t*>(params.output.data)[own_token(v) * params.output.stride + column] = bits;
    }
  }
}

FP8MOE_DEVICE void compute(const Params& params, const ScheduleShape& shape, const Schedule& schedule, Shared& shared) {
  int stage = 0, lap = 0, steps_left = schedule.tiles * schedule.steps;
#pragma unroll 1
  for (int turn = 0; turn < schedule.tiles; ++turn) {
    const Tile tile = schedule.tile(turn);
    Sums sums = {};
    if (params.weights.bias && ptx::cluster_rank() == 0) add_bias(params.weights, shape.gemm, shared.teams, tile, sums);
    if (shape.gemm == 1) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0; step < schedule.steps; ++step) {
      if (steps_left-- <= 2 * kStages) ptx::let_next_kernel_start();  // about when the loaders do
      shared.full[stage].wait(lap & 1);
      add_step(shared.stages[stage], shared.factors[stage], shared.empty[stage], sums);
      if (++stage == kStages) stage = 0, ++lap;
    }
    if (shape.log2_cluster > 0 && !join_cluster(1 << shape.log2_cluster, sums, shared)) break;
    shape.gemm == 0 ? write_hidden(params, tile, turn, sums, shared) : write_output(params, tile, sums);
  }
}

}  // namespace fp8moe::sm90::direct
