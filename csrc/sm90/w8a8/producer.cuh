// The producer warps: two load token rows and their scales, and the tile scheduler's loads weights.
#pragma once

#include "sm90/common/tile_scheduler.cuh"
#include "sm90/w8a8/shared_storage.cuh"

namespace fp8moe::sm90::w8a8 {

// A thread's share of one item's copies. Hopper's TMA cannot gather, so a call's input takes cp.async. A pass copies 8
// rows, 4 in each warp. A warp's lanes each look up two of its rows, and copy those rows' scales.
//
// Instructions here take issue slots from the consumers, so no copy has a bounds check. Rows past the tile's last
// repeat it or keep stale bytes, and reach only results that are never stored.
class TokenStream {
 public:
  static constexpr int kRunBlocks = 8;  // blocks that share addresses, and differ in the copies' immediate offsets

  FP8MOE_DEVICE TokenStream(const Fp8Rows& input, const Gemm& gemm, const Work& work, uint32_t thread)
      : input_(input), rows_(warp_uniform(work.rows)), thread_(thread) {
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      const int row = work.first_row + min(looked_up_row(i), rows_ - 1);
      sources_[i] = gemm.gather ? gemm.gather[row] : row;
    }
  }

  FP8MOE_DEVICE void load_run(int first_block, int blocks, Cursor<kStages>& stage, Shared& shared) const {
    const uint32_t vector = thread_ % kBlockVectors, row_in_pass = thread_ / kBlockVectors;
    const uint8_t* const first_row = ptx::opaque(input_.data + first_block * kBlockK + vector * kVectorBytes);
    const uint8_t* data[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t source =
          __shfl_sync(~0u, sources_[pass * kWarpRows / 32], pass * kWarpRows + row_in_pass % kWarpRows);
      data[pass] = first_row + uint64_t{source} * input_.stride;
    }
#pragma unroll
    for (int ahead = 0; ahead < kRunBlocks && ahead < blocks; ++ahead, stage.advance()) {
      uint8_t* target = shared.stages[stage.index()].tokens + swizzled_offset(row_in_pass, vector, kBlockK);
      const uint32_t group = (first_block + ahead) * input_.scale_group_stride;
      stage.wait_last_lap(shared.stage_empty);
#pragma unroll
      for (int i = 0; i < kLookups; ++i) {
        ptx::copy_float(&shared.scales[stage.index()].tokens[looked_up_row(i)],
                        input_.scale + (sources_[i] * input_.scale_row_stride + group));
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if ((pass == 2 || pass == kPasses / 2) && pass * kPassRows >= rows_) break;
        ptx::copy_vector(target + pass * kPassRows * kBlockK, data[pass] + ahead * kBlockK);
      }
      shared.stage_full[stage.index()].arrive_after_copies();
    }
  }

 private:
  static constexpr int kBlockVectors = kBlockK / kVectorBytes;
  static constexpr int kWarpRows = 32 / kBlockVectors;
  static constexpr int kPassRows = kTokenThreads / kBlockVectors;
  static constexpr int kPasses = kWideRows / kPassRows;
  static constexpr int kLookups = kWideRows / kTokenThreads;
  static_assert(kPassRows % kSwizzleRows == 0, "a thread keeps one swizzle in all passes");

  FP8MOE_DEVICE int looked_up_row(int i) const {
    return i * kTokenThreads + thread_ % 32 / kWarpRows * kPassRows + thread_ / 32 * kWarpRows + thread_ % kWarpRows;
  }

  const Fp8Rows& input_;
  int rows_;
  uint32_t thread_;
  uint32_t sources_[kLookups];
};

// The first GEMM's results, and sorted input, lie as a stage holds them, so TMA can load them.
FP8MOE_DEVICE void load_tiled_rows(const LayerParams& params, const Slot& slot, uint32_t thread, bool& is_all_ready,
                                   Cursor<kStages>& stage, Shared& shared) {
  const Work& work = slot.work;
  const bool copies = warp_uniform(thread / 32) == 0;
  const bool is_input = !warp_uniform(work.prerequisites);
  if (copies && !is_input && !is_all_ready) is_all_ready = wait_for_intermediate(params.plan, work, thread);
  const IntermediateRows source = is_input ? params.sorted_input : params.intermediate;
  const int first_row = warp_uniform(is_input ? padded_row(work.expert, work.first_row) : work.first_row);
  const int rows = warp_uniform(work.rows);
  const int first_scale = warp_uniform(slot.first_scale);
  const uint32_t bytes = rows * kBlockK, scale_bytes = round_up(first_scale + rows, kVectorFloats) * sizeof(float);
  const int k_end = warp_uniform(work.k_end);
#pragma unroll 1
  for (int block = warp_uniform(work.k_begin); block < k_end; ++block, stage.advance()) {
    ptx::Mbarrier& full = shared.stage_full[stage.index()];
    stage.wait_last_lap(shared.stage_empty);
    if (copies && ptx::elect_one()) {
      full.expect(bytes + scale_bytes);
      ptx::copy_bulk(shared.stages[stage.index()].tokens, source.codes(block, first_row), bytes, full,
                     ptx::l2_policy(false));
      ptx::copy_bulk(shared.scales[stage.index()].tokens, source.scales(block, first_row - first_scale), scale_bytes,
                     full, ptx::l2_policy(false));
    }
    full.arrive();
  }
}

FP8MOE_DEVICE void produce_tokens(const LayerParams& params, uint32_t thread, Shared& shared) {
  Cursor<kStages> stage;
  bool is_all_ready = false;
  for (Cursor<kSlots> slot;; slot.advance()) {
    slot.wait_this_lap(shared.slot_full);
    const Work& work = shared.slots[slot.index()].work;
    const int gemm = warp_uniform(work.gemm);
    if (gemm == kGemms) return;
    const bool borrows_stage = warp_uniform(work.borrows_stage());
    if (!warp_uniform(params.gathers(work))) {
      load_tiled_rows(params, shared.slots[slot.index()], thread, is_all_ready, stage, shared);
    } else {
      const TokenStream stream(params.input, params.gemms[gemm], work, thread);
      const int k_end = warp_uniform(work.k_end);
#pragma unroll 1
      for (int block = warp_uniform(work.k_begin); block < k_end; block += TokenStream::kRunBlocks) {
        stream.load_run(block, k_end - block, stage, shared);
      }
    }
    if (borrows_stage) {
      stage.wait_last_lap(shared.stage_empty);
      shared.stage_full[stage.index()].arrive();
      stage.advance();
    }
  }
}

// The loads of one item's weights.
template <LayerKind kKind>
class WeightStream {
 public:
  FP8MOE_DEVICE WeightStream(const Weights& weights, const Work& work)
      : weights_(weights),
        tile_(int64_t{work.expert} * weights.layout.tiles() + work.column_tile),
        policy_(ptx::l2_policy(!work.shares_weights)),
        second_row_(shares_panel<kKind>(weights, work) ? kPanelRows / 2 : kPanelRows) {
    const WeightLayout& layout = weights.layout;
    scales_ = weights.block_scale + (tile_ * layout.matrix.k_blocks() + work.k_begin) * kBlockScales;
#pragma unroll
    for (int half = 0; half < kPanels; ++half) {
      panels_[half] = weights.data + layout.block_offset(work.expert, work.column_tile, half, work.k_begin);
      rows_[half] = layout.matrix.panel_rows(layout.panel(work.column_tile, half));
    }
  }

  FP8MOE_DEVICE void load_tables(Slot& slot, ptx::Mbarrier& full) const {
    constexpr int kBytes = sizeof(slot.bias);
    const int64_t first = tile_ * kTileColumns;
    if (ptx::elect_one()) {
      full.expect((weights_.row_scale ? kBytes : 0) + (weights_.bias ? kBytes : 0));
      if (weights_.row_scale) ptx::copy_bulk(slot.row_scale, weights_.row_scale + first, kBytes, full, policy_);
      if (weights_.bias) ptx::copy_bulk(slot.bias, weights_.bias + first, kBytes, full, policy_);
    }
  }

  FP8MOE_DEVICE void load_block(int block, bool multicasts, uint32_t stage, Shared& shared) {
    ptx::Mbarrier& full = shared.stage_full[stage];
    StageScales& scales = shared.scales[stage];
    constexpr uint32_t kScaleBytes = kKind == LayerKind::kFineScales ? 0 : sizeof(scales.panels);
    const uint32_t row_bytes = weights_.layout.matrix.row_bytes(block);
    const uint32_t bytes[kPanels] = {rows_[0] * row_bytes, rows_[1] * row_bytes};
    if (ptx::elect_one()) {
      full.arrive_expecting(bytes[0] + bytes[1] + kScaleBytes);
#pragma unroll
      for (int half = 0; half < kPanels; ++half) {
        if (bytes[half] == 0) break;
        uint8_t* const target = shared.stages[stage].weights + half * second_row_ * row_bytes;
        if (!multicasts) {
          ptx::copy_bulk(target, panels_[half], bytes[half], full, policy_);
        } else if (half == ptx::cluster_rank()) {
          ptx::copy_bulk_to_pair(target, panels_[half], bytes[half], full, policy_);
        }
      }
      if (kScaleBytes) ptx::copy_bulk(scales.panels, scales_, kScaleBytes, full, ptx::l2_policy(false));
    }
    panels_[0] += bytes[0], panels_[1] += bytes[1], scales_ += kBlockScales;
  }

 private:
  const Weights& weights_;
  int64_t tile_;
  uint64_t policy_;
  uint32_t second_row_;  // of the stage, where the second panel lands
  const float* scales_;
  const uint8_t* panels_[kPanels];
  int rows_[kPanels];
};

template <LayerKind kKind>
FP8MOE_DEVICE void produce_weights(const LayerParams& params, Shared& shared) {
  run_tile_scheduler<Tiling, kKind != LayerKind::kFineScales>(
      params, params.plan.counters + kWorkCounter, Cursor<kStages>{}, shared,
      [&](const Work& work) { return WeightStream<kKind>(params.gemms[work.gemm].weights, work); });
}

}  // namespace fp8moe::sm90::w8a8
