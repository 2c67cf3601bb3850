// The warps that fill the stages. Each has a stage of its own, and each half of it a block.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/w8a8/direct/shared.cuh"
#include "sm90/w8a8/token_source.cuh"

namespace fp8moe::sm90::w8a8 {

static_assert(kStepBlocks * kGroupLanes == 32 && kTileRows == 4 * kGroupLanes);

// A lane's part in loading one block.
class BlockLoader {
 public:
  FP8MOE_DEVICE BlockLoader(const DirectParams& params, const Teams& teams, const Tile& tile, const Block& block)
      : params_(params), block_(block), members_(teams.members[block.team]), expert_(teams.experts[block.team]) {
    row_ = first_row(layout(), tile.index, half());
  }

  FP8MOE_DEVICE void start_weights(uint8_t* target, ptx::Mbarrier& full) const {
    if (!moves_weights()) return;
    full.expect(bytes());
    ptx::copy_bulk(target + half() * kHalfRows * row_bytes(), source(), bytes(), full, ptx::l2_policy(true));
  }

  FP8MOE_DEVICE void load_scales() {
    const Weights& weights = params_.weights;
    const int64_t tile = int64_t{expert_} * layout().tiles() + table_tile();
    panel_scale_ =
        weights.block_scale[(tile * layout().matrix.k_blocks() + block_.index) * kBlockScales + table_half()];
    row_scales_ = {1.0f, 1.0f, 1.0f, 1.0f};
    if (weights.row_scale) {
      const float* first = weights.row_scale + tile * kTileColumns + table_half() * kPanelRows + row_ % kPanelRows;
      row_scales_ = reinterpret_cast<const float4*>(first)[lane() % kHalfLanes];
    }
  }

  // A token outside the team gets zeros.
  FP8MOE_DEVICE void load_tokens(bool reads_pairs) {
    const int column = block_.index * kBlockK + lane() * kLaneValues;
#pragma unroll
    for (int token = 0; token < kMaxTokens && token < params_.tokens; ++token) {
      const int pair = members_[token].pair;
      tokens_[token] = {};
      if (pair >= 0 && !block_.is_padding)
        load_lane(params_.input, reads_pairs ? pair : token, block_.index, column, tokens_[token]);
    }
  }

  FP8MOE_DEVICE void write(uint8_t* tokens, int first_row, BlockFactors& factors) const {
#pragma unroll
    for (int token = 0; token < kMaxTokens && token < params_.tokens; ++token) {
      const Member member = members_[token];
      QuantizedLane quantized{};
      if (__any_sync(~0u, member.pair >= 0)) quantize_loaded<1>(params_.input, &tokens_[token], &quantized);
      codes_of_lane(tokens, first_row + token, lane()) = quantized.codes;
      if (lane() == 0) factors.tokens[token] = member.pair >= 0 ? quantized.scale * member.weight : 0.0f;
    }
    reinterpret_cast<float4*>(factors.rows)[lane()] = {row_scales_.x * panel_scale_, row_scales_.y * panel_scale_,
                                                       row_scales_.z * panel_scale_, row_scales_.w * panel_scale_};
    if (lane() == 0) factors.row_bytes = row_bytes();
  }

  static FP8MOE_DEVICE int lane() { return threadIdx.x % kGroupLanes; }

 private:
  static constexpr int kHalfLanes = kGroupLanes / kHalves;

  static FP8MOE_DEVICE int half() { return lane() / kHalfLanes; }
  FP8MOE_DEVICE const WeightLayout& layout() const { return params_.weights.layout; }

  FP8MOE_DEVICE int row_bytes() const { return layout().matrix.row_bytes(block_.index); }
  FP8MOE_DEVICE int bytes() const { return min(layout().matrix.rows - row_, kHalfRows) * row_bytes(); }
  FP8MOE_DEVICE bool moves_weights() const { return lane() % kHalfLanes == 0 && bytes() > 0; }

  FP8MOE_DEVICE const uint8_t* source() const {
    const int64_t block = layout().block_offset(expert_, table_tile(), table_half(), block_.index);
    return params_.weights.data + block + uint32_t(row_) % kPanelRows * row_bytes();
  }

  // Where the half lies among the tiles that the weights and their tables are packed for.
  FP8MOE_DEVICE int table_tile() const { return uint32_t(row_) / (layout().gated ? kPanelRows : kTileColumns); }
  FP8MOE_DEVICE int table_half() const { return layout().gated ? half() : uint32_t(row_) / kPanelRows % kPanels; }

  const DirectParams& params_;
  Block block_;
  const Member* members_;
  int expert_;
  int row_;
  float panel_scale_;
  float4 row_scales_;  // of the lane's four rows
  uint4 tokens_[kMaxTokens];
};

// Forming the teams takes about as long as reading 4 MB. Meanwhile, assume that each pair is a team, as those of the
// first token are. The CTAs that share a panel each fetch other blocks of it.
FP8MOE_DEVICE void prefetch_first_blocks(const DirectParams& params, const ScheduleShape& shape) {
  constexpr int kPanelTiles = kPanelRows / kHalfRows, kBytes = kPanelRows * kBlockK;
  const WeightLayout& layout = params.weights.layout;
  const int pair = blockIdx.x / shape.tiles, tile = blockIdx.x % shape.tiles, half = threadIdx.x % 32;
  if (half >= kHalves) return;
  const int expert = expert_of_pair(params.routing, pair), panel = tile / kPanelTiles;
  const int skipped = tile % kPanelTiles * kBytes;
  const int left = layout.matrix.panel_rows(panel) * layout.matrix.depth - skipped;
  if (expert >= 0 && left > 0)
    ptx::prefetch_bulk(params.weights.data + layout.block_offset(expert, panel, half, 0) + skipped, min(kBytes, left));
}

FP8MOE_DEVICE void fill_stage(const DirectParams& params, const ScheduleShape& shape, const Schedule& schedule,
                              int stage, Shared& shared) {
  const int in_step = threadIdx.x % 32 / kGroupLanes;
  int steps_left = schedule.tiles * schedule.steps - stage;
#pragma unroll 1
  for (int turn = 0, step = stage, lap = 0; steps_left > 0; steps_left -= kStages, step += kStages, ++lap) {
    if (steps_left <= kStages) ptx::let_next_kernel_start();  // any sooner, and its loads would delay these
#pragma unroll 1
    for (; step >= schedule.steps; step -= schedule.steps) ++turn;
    const Tile tile = schedule.tile(turn);
    BlockLoader loader(params, shared.teams, tile, schedule.block(tile, step, in_step));
    const auto start_weights = [&] { loader.start_weights(shared.stages[stage].weights[in_step], shared.full[stage]); };
    loader.load_scales();
    if (lap == 0) start_weights();
    if (lap == 0) ptx::wait_for_previous_kernel();  // so the second GEMM's first weights load while the first finishes
    loader.load_tokens(shape.gemm == 1);
    if (lap > 0) {
      shared.empty[stage].wait(~lap & 1);
      start_weights();
    }
    loader.write(shared.stages[stage].tokens, in_step * kMaxTokens, shared.factors[stage][in_step]);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    shared.full[stage].arrive();
  }
}

}  // namespace fp8moe::sm90::w8a8
