// The FP8 weights of an item, as TMA copies.
#pragma once

#include "sm90/common/drawing.cuh"
#include "sm90/w8a8/pipeline.cuh"

namespace fp8moe::sm90::w8a8 {

// The loads of one item's weights.
template <bool kFine>
class WeightStream {
 public:
  FP8MOE_DEVICE WeightStream(const Weights& weights, const Work& work)
      : weights_(weights),
        tile_(int64_t{work.expert} * weights.layout.tiles() + work.column_tile),
        policy_(ptx::l2_policy(!work.shares_weights)) {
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
    constexpr uint32_t kScaleBytes = kFine ? 0 : sizeof(scales.panels);
    const uint32_t row_bytes = weights_.layout.matrix.row_bytes(block);
    const uint32_t bytes[kPanels] = {rows_[0] * row_bytes, rows_[1] * row_bytes};
    if (ptx::elect_one()) {
      full.arrive_expecting(bytes[0] + bytes[1] + kScaleBytes);
#pragma unroll
      for (int half = 0; half < kPanels; ++half) {
        if (bytes[half] == 0) break;
        uint8_t* const target = shared.stages[stage].weights + half * kPanelRows * row_bytes;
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
  const float* scales_;
  const uint8_t* panels_[kPanels];
  int rows_[kPanels];
};

template <bool kFine>
FP8MOE_DEVICE void load_weights(const LayerParams& params, Shared& shared) {
  draw_and_load<Tiling, !kFine>(
      params, params.plan.counters + kTicketCounter, Cursor<kStages>{}, shared,
      [&](const Work& work) { return WeightStream<kFine>(params.gemms[work.gemm].weights, work); });
}

}  // namespace fp8moe::sm90::w8a8
