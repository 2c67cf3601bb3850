// A warp's sums over its stretch of a tile, and the tile's results.
#pragma once

#include "common/activation.cuh"
#include "ptx/cluster.cuh"
#include "sm90/weight_only/direct/loader.cuh"

namespace fp8moe::sm90::weight_only {

// A thread has two tokens of its group's rows. Of an MMA's eight tokens, the last four repeat the first.
using Totals = float[2][kGroupRows];

template <class Decoder, Scalar kType>
FP8MOE_DEVICE void add_run(const DirectParams& params, int gemm, const direct::Teams& teams, const Run& run,
                           DirectRing<Decoder>& ring, Totals& totals) {
  using Stage = DirectStage<Decoder>;
  const uint32_t lane = threadIdx.x % 32, group = lane / 4;
  const auto offsets = dequant::SlabOffsets::of<Decoder>(offsetof(Stage, block), lane);
  const Stage& first = *static_cast<const Stage*>(__cvta_shared_to_generic(ring.wait()));
  const dequant::RowScales<Decoder> stored[] = {first.row_scales[group & (params.weights.row_scale_groups - 1)]};
  const float4 bias = params.weights.bias && run.first_chunk == 0 ? first.bias[group] : float4{};

  Sums<kTokenBlock> sums = {};
  SumUnits<Decoder, kTokenBlock> units;
  int chunk = run.first_chunk;
#pragma unroll 1
  do {
    using Operands = Chunk<Decoder, kTokenBlock>;
    const uint32_t stage = ring.wait();
    const Operands operands(stage, offsets, stage + Operands::token_offset(lane, kMaxTokens));
    ring.refill();
    operands.template multiply<kType>(chunk, run.first_chunk, params.weights.scale_period, units, sums);
  } while (++chunk < run.end_chunk);
  if constexpr (kHasUnits<Decoder>) units.remove(sums);

  float scales[1][kGroupRows];
  dequant::decode_scales<Decoder, WarpTile<kTokenBlock>>(stored, kType, scales, sums);
  const float biases[] = {bias.x, bias.y, bias.z, bias.w};
#pragma unroll
  for (int token = 0; token < 2; ++token) {
    const direct::Member member = teams.members[run.team][lane % 2 * 2 + token];
    const float bias_weight = gemm == 0 ? 1.0f : member.weight;
#pragma unroll
    for (int row = 0; row < kGroupRows; ++row) {
      const float value = sums[0][0][row / 2][row % 2 * 2 + token] * scales[0][row];
      if (member.pair >= 0) totals[token][row] += fmaf(value, member.weight, biases[row] * bias_weight);
    }
  }
}

// Adds the warps' totals, and then the cluster's CTAs', in a fixed order. True in the threads that get a result.
template <class Decoder>
FP8MOE_DEVICE bool join_totals(const Totals& totals, int turn, int cluster, DirectShared<Decoder>& shared,
                               float2& sum) {
  const uint32_t lane = threadIdx.x % 32;
  auto& warp_sums = shared.warp_sums[turn % 2];
#pragma unroll
  for (int token = 0; token < 2 && lane % 4 < 2; ++token) {
    const float (&rows)[kGroupRows] = totals[token];
    reinterpret_cast<float4*>(warp_sums[threadIdx.x / 32])[(lane % 2 * 2 + token) * dequant::kRowGroups + lane / 4] = {
        rows[0], rows[1], rows[2], rows[3]};
  }
  __syncthreads();
  if (threadIdx.x >= kTilePairs) return false;
  const auto add = [&](float2 part) { sum.x += part.x, sum.y += part.y; };
#pragma unroll
  for (const auto& warp : warp_sums) add(warp[threadIdx.x]);
  if (cluster == 1) return true;
  if (const int rank = ptx::cluster_rank(); rank > 0) {
    ptx::send(0, &shared.cta_sums[rank - 1][threadIdx.x], sum, shared.cta_sums_landed);
    return false;
  }
  shared.cta_sums_landed.wait(0);
#pragma unroll
  for (int other = 0; other < direct::kMaxCluster - 1 && other < cluster - 1; ++other)
    add(shared.cta_sums[other][threadIdx.x]);
  return true;
}

// The thread's two rows are a gate and its up, or two neighbouring columns.
FP8MOE_DEVICE void write_sums(const DirectParams& params, int gemm, const direct::Teams& teams,
                              const direct::Tile& tile, float2 sum) {
  const int token = threadIdx.x / (kSlabRows / 2), matrix_row = tile.index * kSlabRows + 2 * threadIdx.x % kSlabRows;
  float first[] = {sum.x}, second[] = {sum.y};
  if (gemm == 0) {
    activate(params.activation, first, second);
  } else {
    first[0] *= params.output_scale, second[0] *= params.output_scale;
  }
  const bool is_gated = gemm == 0 && params.activation.is_gated();
  const int row = gemm == 0 ? teams.members[tile.first_team][token].pair : token < params.pairs.tokens ? token : -1;
  const int column = matrix_row >> is_gated;
  const HalfRows& output = params.output;
  if (row < 0 || column >= output.width) return;
  uint16_t* const target = static_cast<uint16_t*>(output.data) + row * output.stride + column;
  const uint32_t pair = output.type == Scalar::kBf16 ? pack_pair<Scalar::kBf16>(first[0], second[0])
                                                     : pack_pair<Scalar::kFp16>(first[0], second[0]);
  target[0] = pair;
  if (!is_gated) target[1] = pair >> 16;
}

}  // namespace fp8moe::sm90::weight_only
