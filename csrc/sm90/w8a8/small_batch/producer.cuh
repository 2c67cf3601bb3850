// The W8A8 small-batch kernel's producer warps, which load weights and scales, and quantize tokens.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/w8a8/small_batch/shared_storage.cuh"
#include "sm90/w8a8/token_source.cuh"

namespace fp8moe::sm90::w8a8::few_tokens {

static_assert(kStepBlocks * kGroupLanes == 32 && kTileRows == 4 * kGroupLanes);

// A lane's part in loading one block. It is worked out a lap ahead, so that nothing waits for it.
struct BlockSource {
  const uint8_t* weights;
  int bytes;  // of those that the lane moves, if any
  int row_bytes;
  const float* panel_scale;
  int64_t first_table_row;  // of the lane's four
  int k_block;
  int input_rows[kMembers];  // -1 for an absent member
  // Each of the first lanes describes one member.
  float weight;
  int column;

  static constexpr int kHalfLanes = kGroupLanes / kHalves;

  static FP8MOE_DEVICE int lane() { return threadIdx.x % kGroupLanes; }
  static FP8MOE_DEVICE int half() { return lane() / kHalfLanes; }

  FP8MOE_DEVICE BlockSource(const SmallBatchParams& params, int gemm, const ExpertGroups& expert_groups,
                            const Schedule& schedule, int turn, int step) {
    const Tile tile = schedule.tile(turn);
    const Block block = schedule.block(tile, step, threadIdx.x % 32 / kGroupLanes);
    k_block = block.index;
    find_weights(params.weights, expert_groups.experts[block.expert_group], tile.index);

    const int pair =
        block.is_padding ? ExpertGroups::kNoPair : expert_groups.pairs[block.expert_group][lane() % kMembers];
    const int token = pair / params.top_k, row = pair == ExpertGroups::kNoPair ? -1 : gemm == 1 ? pair : token;
    weight = row < 0 ? 0.0f : expert_groups.weights[pair];
    column = row < 0 ? -1 : gemm == 1 ? token : Sums::first_column(gemm, turn) + lane();
#pragma unroll
    for (int member = 0; member < kMembers; ++member) input_rows[member] = __shfl_sync(~0u, row, member, kGroupLanes);
    ptx::pin(weights), ptx::pin(bytes), ptx::pin(panel_scale), ptx::pin(column);
  }

 private:
  FP8MOE_DEVICE void find_weights(const Weights& all, int expert, int tile) {
    const WeightLayout& layout = all.layout;
    const uint32_t row = first_row(layout, tile, half());
    // Where the half lies among the tiles that the weights and their tables are packed for.
    const int table_tile = row / (layout.gated ? kPanelRows : kTileColumns);
    const int table_half = layout.gated ? half() : row / kPanelRows % kPanels;
    const int64_t tables = int64_t{expert} * layout.tiles() + table_tile;
    row_bytes = layout.matrix.row_bytes(k_block);
    bytes = lane() % kHalfLanes == 0 ? min(layout.matrix.rows - int(row), kHalfRows) * row_bytes : 0;
    weights = all.data + layout.block_offset(expert, table_tile, table_half, k_block) + row % kPanelRows * row_bytes;
    panel_scale = all.block_scale + (tables * layout.matrix.k_blocks() + k_block) * kBlockScales + table_half;
    first_table_row = tables * kTileColumns + table_half * kPanelRows + row % kPanelRows + lane() % kHalfLanes * 4;
  }
};

// The block on its way into a stage.
class BlockProducer {
 public:
  FP8MOE_DEVICE BlockProducer(const SmallBatchParams& params, const BlockSource& source)
      : params_(params), source_(source), panel_scale_(*source.panel_scale) {
    const auto own_rows = [&](const float* table) {
      return *reinterpret_cast<const float4*>(table + source.first_table_row);
    };
    const Weights& weights = params.weights;
    row_scales_ = weights.row_scale ? own_rows(weights.row_scale) : float4{1.0f, 1.0f, 1.0f, 1.0f};
    bias_ = weights.bias && source.k_block == 0 ? own_rows(weights.bias) : float4{};
  }

  FP8MOE_DEVICE void start_weights(uint8_t* target, ptx::Mbarrier& full) const {
    if (source_.bytes <= 0) return;
    full.expect(source_.bytes);
    ptx::copy_bulk(target + BlockSource::half() * kHalfRows * source_.row_bytes, source_.weights, source_.bytes, full,
                   ptx::l2_policy(true));
  }

  FP8MOE_DEVICE void load_tokens() {
    const int column = source_.k_block * kBlockK + lane() * kLaneValues;
#pragma unroll
    for (int member = 0; member < kMembers && member < params_.tokens; ++member) {
      tokens_[member] = {};
      if (const int row = source_.input_rows[member]; row >= 0)
        load_lane(params_.input, row, source_.k_block, column, tokens_[member]);
    }
  }

  FP8MOE_DEVICE void write(int gemm, uint8_t* tokens, int first_row, BlockFactors& factors) const {
    float scale = 0.0f;
#pragma unroll
    for (int member = 0; member < kMembers; ++member) {
      if (!__any_sync(~0u, source_.input_rows[member] >= 0)) break;
      QuantizedLane quantized;
      quantize_loaded<1>(params_.input, &tokens_[member], &quantized);
      codes_of_lane(tokens, first_row + member, lane()) = quantized.codes;
      if (lane() == member) scale = quantized.scale;
    }
    if (lane() < kMembers) factors.members[lane()] = {scale * source_.weight, source_.column};
    reinterpret_cast<float4*>(factors.rows)[lane()] = {row_scales_.x * panel_scale_, row_scales_.y * panel_scale_,
                                                       row_scales_.z * panel_scale_, row_scales_.w * panel_scale_};
    if (params_.weights.is_plain()) return;
    reinterpret_cast<float4*>(factors.bias)[lane()] = bias_;
    if (lane() < kMembers) factors.bias_factors[lane()] = gemm == 1 ? source_.weight : 1.0f;
    if (lane() == 0) factors.row_bytes = source_.row_bytes;
  }

 private:
  static FP8MOE_DEVICE int lane() { return BlockSource::lane(); }

  const SmallBatchParams& params_;
  BlockSource source_;
  float panel_scale_;
  float4 row_scales_;  // of the lane's four rows
  float4 bias_;
  uint4 tokens_[kMembers];
};

// Forming the expert groups takes about as long as reading 4 MB. The CTAs that share a panel each fetch other blocks
// of it meanwhile.
FP8MOE_DEVICE void prefetch_first_blocks(const Weights& weights, int expert, int tile) {
  constexpr int kPanelTiles = kPanelRows / kHalfRows, kBytes = kPanelRows * kBlockK;
  const WeightLayout& layout = weights.layout;
  const int panel = tile / kPanelTiles, skipped = tile % kPanelTiles * kBytes;
  const int left = layout.matrix.panel_rows(panel) * layout.matrix.depth - skipped;
  if (left <= 0) return;
#pragma unroll
  for (int half = 0; half < kHalves; ++half)
    ptx::prefetch_bulk(weights.data + layout.block_offset(expert, panel, half, 0) + skipped, min(kBytes, left));
}

// Each producer warp has a stage of its own, and each half of the warp a block.
FP8MOE_DEVICE void fill_stage(const SmallBatchParams& params, const ScheduleShape& shape, const Schedule& schedule,
                              int stage, Shared& shared) {
  const int in_step = threadIdx.x % 32 / kGroupLanes;
  int steps_left = schedule.tiles * schedule.steps - stage, turn = 0, step = stage;
  if (steps_left <= 0) return;
  const auto find_block = [&] {
#pragma unroll 1
    for (; step >= schedule.steps; step -= schedule.steps) ++turn;
    return BlockSource(params, shape.gemm, shared.expert_groups, schedule, turn, step);
  };
  BlockSource source = find_block();
#pragma unroll 1
  for (int lap = 0; steps_left > 0; ++lap) {
    if (steps_left <= kStages) ptx::let_next_kernel_start();  // any sooner, and its loads would delay these
    BlockProducer producer(params, source);
    shared.empty[stage].wait(~lap & 1);
    producer.start_weights(shared.stages[stage].weights[in_step], shared.full[stage]);
    if (lap == 0) ptx::wait_for_previous_kernel();  // so the second GEMM's first weights load while the first finishes
    producer.load_tokens();
    steps_left -= kStages, step += kStages;
    if (steps_left > 0) source = find_block();
    producer.write(shape.gemm, shared.stages[stage].tokens, in_step * kMembers, shared.factors[stage][in_step]);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    shared.full[stage].arrive();
  }
}

}  // namespace fp8moe::sm90::w8a8::few_tokens
