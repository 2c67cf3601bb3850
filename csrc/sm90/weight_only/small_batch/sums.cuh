// How the weight-only small-batch kernel multiplies a run, and adds up the warps' sums into results.
#pragma once

#include "sm90/common/small_batch/results.cuh"
#include "sm90/weight_only/small_batch/pipeline.cuh"

namespace fp8moe::sm90::weight_only {

// A thread has two members of its group's rows. Of an MMA's eight tokens, the last four repeat the first.
template <class Decoder, Scalar kType>
FP8MOE_DEVICE void add_run(const SmallBatchParams& params, int gemm, const ExpertGroups& expert_groups, const Run& run,
                           int first_column, WarpPipeline<Decoder>& pipeline, Sums& sums) {
  using Stage = SmallBatchStage<Decoder>;
  const uint32_t lane = threadIdx.x % 32, group = lane / 4;
  const auto offsets = dequant::SlabOffsets::of<Decoder>(offsetof(Stage, block), lane);
  const Stage& first = *static_cast<const Stage*>(__cvta_shared_to_generic(pipeline.wait()));
  const dequant::RowScales<Decoder> stored[] = {first.row_scales[group & (params.weights.row_scale_groups - 1)]};
  const float4 bias = params.weights.bias && run.first_chunk == 0 ? first.bias[group] : float4{};

  Accumulators<kTokenBlock> accum = {};
  AccumulatorUnits<Decoder, kTokenBlock> units;
  int chunk = run.first_chunk;
#pragma unroll 1
  do {
    using Operands = Chunk<Decoder, kTokenBlock>;
    const uint32_t stage = pipeline.wait();
    const Operands operands(stage, offsets, stage + Operands::token_offset(lane, kMembers));
    pipeline.refill();
    operands.template multiply<kType>(chunk, run.first_chunk, params.weights.scale_period, units, accum);
  } while (++chunk < run.end_chunk);
  if constexpr (kHasUnits<Decoder>) units.remove(accum);

  float scales[1][kGroupRows];
  dequant::decode_scales<Decoder, WarpTile<kTokenBlock>>(stored, kType, scales, accum);
  const float biases[] = {bias.x, bias.y, bias.z, bias.w};
  // Each of the four lanes that have the same rows adds one member.
  const int member = lane % 2 * 2 + lane / 2 % 2, pair = expert_groups.pairs[run.expert_group][member];
  if (pair != ExpertGroups::kNoPair) {
    const int column = first_column + (gemm == 1 ? pair / params.pairs.top_k : member);
    const float weight = expert_groups.weights[pair], bias_weight = gemm == 0 ? 1.0f : weight;
    const auto own = [&](int row) {
      const float* const both = accum[0][0][row / 2] + row % 2 * 2;
      return fmaf((member % 2 ? both[1] : both[0]) * scales[0][row], weight, biases[row] * bias_weight);
    };
    float4& sum = reinterpret_cast<float4*>(sums[column])[group];
    sum = {sum.x + own(0), sum.y + own(1), sum.z + own(2), sum.w + own(3)};
  }
  __syncwarp();
}

// `sum` is of two rows: a gate and its up, or two neighbouring columns.
FP8MOE_DEVICE void write_sums(const SmallBatchParams& params, int gemm, int row, int matrix_row, float2 sum) {
  const float2 results = small_batch::finish_sums(params, gemm, sum);
  const bool is_gated = gemm == 0 && params.activation.is_gated();
  const int column = matrix_row >> is_gated;
  const HalfRows& output = params.output;
  if (column >= output.width) return;
  uint16_t* const target = static_cast<uint16_t*>(output.data) + row * output.stride + column;
  const uint32_t pair = small_batch::pack_for(output, results);
  target[0] = pair;
  if (!is_gated) target[1] = pair >> 16;
}

// A column of a segment's sums, which a half warp finishes. First members come first, as most groups have no other.
class Result {
 public:
  FP8MOE_DEVICE Result(const SmallBatchParams& params, const small_batch::ScheduleShape& shape, const Share& share,
                       const ExpertGroups& expert_groups, uint32_t rank)
      : column_(rank / max(share.results(), 1)) {
    const Segment segment = share.segment(rank - column_ * max(share.results(), 1));
    const bool exists = rank < share.results() * params.pairs.columns(shape.gemm);
    row_ = !exists           ? ExpertGroups::kNoPair
           : shape.gemm == 0 ? expert_groups.pairs[segment.expert_group][column_]
                             : column_;
    // A cluster's CTAs expect all columns of each other.
    const bool is_wanted = exists && (row_ != ExpertGroups::kNoPair || shape.log2_cluster > 0);
    const bool adds = is_wanted && part() < kSmallBatchWarps && share.owns_columns(part(), segment.index);
    warps_ = __ballot_sync(~0u, adds) >> (threadIdx.x & kRowPairs) & 0xff;
    is_wanted_ = is_wanted, segment_ = segment.index, matrix_row_ = segment.slab * kSlabRows + 2 * part();
    ptx::pin(column_), ptx::pin(row_), ptx::pin(is_wanted_), ptx::pin(segment_), ptx::pin(matrix_row_);
  }

  // Adds the warps' sums, and then the cluster's CTAs', in a fixed order.
  template <class Decoder>
  FP8MOE_DEVICE void finish(const SmallBatchParams& params, const small_batch::ScheduleShape& shape, const Share& share,
                            SmallBatchShared<Decoder>& shared) const {
    if (!is_wanted_) return;
    float2 sum = {};
#pragma unroll
    for (int warp = 0; warp < kSmallBatchWarps; ++warp) {
      const float2 own = shared.sums[share.first_column(warp, segment_) + column_][part()];
      if (warps_ >> warp & 1) sum.x += own.x, sum.y += own.y;
    }
    if (shape.log2_cluster > 0 && !shared.cluster_sums.join(shape.log2_cluster, column_, part(), sum)) return;
    if (row_ != ExpertGroups::kNoPair) write_sums(params, shape.gemm, row_, matrix_row_, sum);
  }

 private:
  static FP8MOE_DEVICE int part() { return threadIdx.x % kRowPairs; }

  int column_;
  int segment_;
  int row_;  // of the output
  int matrix_row_;
  int is_wanted_;
  uint32_t warps_;  // a bit for each that has a part of the sum
};

}  // namespace fp8moe::sm90::weight_only
