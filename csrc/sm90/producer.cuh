// The warps that feed the math warps, and the one that reports their results to other CTAs.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/pipeline.cuh"

namespace fp8moe::sm90 {

// The next ticket is drawn this many blocks before an item's last load: early enough to hide the atomic, and late
// enough that work goes to the CTA that will be free first.
constexpr int kTicketLead = 2;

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

  // Returns the bytes requested, as does load_block.
  FP8MOE_DEVICE int load_tables(Slot& slot, ptx::Mbarrier& full) const {
    constexpr int kBytes = sizeof(slot.bias);
    const int64_t first = tile_ * kTileColumns;
    if (weights_.row_scale) ptx::copy_bulk(slot.row_scale, weights_.row_scale + first, kBytes, full, policy_);
    if (weights_.bias) ptx::copy_bulk(slot.bias, weights_.bias + first, kBytes, full, policy_);
    return (weights_.row_scale ? kBytes : 0) + (weights_.bias ? kBytes : 0);
  }

  FP8MOE_DEVICE int load_block(int block, Stage& stage, StageScales& scales, ptx::Mbarrier& full) {
    int requested = 0;
    if constexpr (!kFine) {
      requested = sizeof(scales.panels);
      ptx::copy_bulk(scales.panels, scales_, requested, full, ptx::l2_policy(false));
      scales_ += kBlockScales;
    }
#pragma unroll
    for (int half = 0; half < kPanels; ++half) {
      const int bytes = rows_[half] * weights_.layout.matrix.row_bytes(block);
      if (bytes > 0) ptx::copy_bulk(stage.weights[half], panels_[half], bytes, full, policy_);
      panels_[half] += bytes;
      requested += bytes;
    }
    return requested;
  }

 private:
  const Weights& weights_;
  int64_t tile_;
  uint64_t policy_;
  const float* scales_;
  const uint8_t* panels_[kPanels];
  int rows_[kPanels];
};

// One thread draws the work and streams its weights. It never waits for the first GEMM, so the second one's weights
// are loading while the first finishes.
template <bool kFine>
FP8MOE_DEVICE void load_weights(const LayerParams& params, int split_target, Shared& shared) {
  const Plan& plan = params.plan;
  int ticket = ptx::take_ticket(plan.counters + kTicketCounter);
  const Schedule schedule(params.gemms[0].shape, params.gemms[1].shape, *plan.tile_count, plan.tile_rows, split_target);
  Cursor<kStages> stage;
  for (Cursor<kSlots> slot;; slot.advance()) {
    const Work work = schedule.work(ticket, plan.bands);
    slot.wait_last_lap(shared.slot_empty);
    shared.slots[slot.index()].work = work;
    shared.slot_full[slot.index()].arrive();
    if (work.gemm == kGemms) return;

    WeightStream<kFine> stream(params.gemms[work.gemm].weights, work);
    int block = work.k_begin;
    const auto load_until = [&](int end) {
#pragma unroll 1
      for (; block < end; ++block, stage.advance()) {
        ptx::Mbarrier& full = shared.stage_full[stage.index()];
        stage.wait_last_lap(shared.stage_empty);
        int bytes = stream.load_block(block, shared.stages[stage.index()], shared.scales[stage.index()], full);
        if (block == work.k_begin) bytes += stream.load_tables(shared.slots[slot.index()], full);
        full.arrive_expecting(bytes);
      }
    };
    load_until(work.k_end - kTicketLead);
    ticket = ptx::take_ticket(plan.counters + kTicketCounter);
    load_until(work.k_end);
  }
}

// Two warps gather token rows and their scales. Hopper's TMA cannot gather, so this is cp.async. Rows past the tile's
// last may keep stale bytes, which reach only results that are never stored.
FP8MOE_DEVICE void load_tokens(const LayerParams& params, int thread, Shared& shared) {
  constexpr int kBlockVectors = kBlockK / kVectorBytes;
  constexpr int kPassRows = kTokenThreads / kBlockVectors;
  constexpr int kPasses = kWideRows / kPassRows;
  constexpr int kScalePasses = kWideRows / kTokenThreads;
  static_assert(kPassRows % kSwizzleRows == 0, "a thread keeps one swizzle in all passes");
  const int own_row = thread / kBlockVectors, own_vector = thread % kBlockVectors;

  Cursor<kStages> stage;
  for (Cursor<kSlots> slot;; slot.advance()) {
    slot.wait_this_lap(shared.slot_full);
    const Work& work = shared.slots[slot.index()].work;
    if (work.gemm == kGemms) return;
    const Gemm& gemm = params.gemms[warp_uniform(work.gemm)];
    const Fp8Rows& input = gemm.input;
    const int rows = warp_uniform(work.rows), k_end = warp_uniform(work.k_end), first_row = work.first_row;
    int block = warp_uniform(work.k_begin);

    const auto source_of = [&](int row) -> uint32_t {
      const int sorted_row = first_row + min(row, rows - 1);
      return gemm.gather ? gemm.gather[sorted_row] : sorted_row;
    };
    uint32_t source_rows[kPasses], scale_rows[kScalePasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) source_rows[pass] = source_of(own_row + pass * kPassRows);
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) scale_rows[pass] = source_of(thread + pass * kTokenThreads);
    const uint8_t* sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources[pass] =
          input.data + block * kBlockK + own_vector * kVectorBytes + uint64_t{source_rows[pass]} * input.stride;
    }
    const float* scales[kScalePasses];
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) {
      scales[pass] = input.scale + block * input.scale_group_stride + scale_rows[pass] * input.scale_row_stride;
    }

    if (const int prerequisites = work.prerequisites) {
      const int* ready = params.plan.counters + kReadyCounters + work.token_tile;
      ptx::spin_until([&] { return ptx::load_acquire(ready) == prerequisites; });
    }

#pragma unroll 1
    for (; block < k_end; ++block, stage.advance()) {
      const int rows_left = block * kBlockK + own_vector * kVectorBytes < input.width ? rows - own_row : 0;
      const uint32_t target =
          ptx::shared_address(shared.stages[stage.index()].tokens) + swizzled_offset(own_row, own_vector, kBlockK);
      stage.wait_last_lap(shared.stage_empty);
#pragma unroll
      for (int pass = 0; pass < kScalePasses; ++pass) {
        const int row = thread + pass * kTokenThreads;
        if (row < rows) ptx::copy_float(&shared.scales[stage.index()].tokens[row], scales[pass]);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if ((pass == 2 || pass == kPasses / 2) && pass * kPassRows >= rows) break;
        ptx::copy_vector(target + pass * kPassRows * kBlockK, sources[pass], pass * kPassRows < rows_left);
      }
      shared.stage_full[stage.index()].arrive_after_copies();
#pragma unroll
      for (const uint8_t*& source : sources) source += kBlockK;
#pragma unroll
      for (const float*& scale : scales) scale += input.scale_group_stride;
    }
  }
}

// One thread announces finished items of the first GEMM. The release waits for their stores to reach L2, which would
// otherwise stall the math warps.
FP8MOE_DEVICE void publish_results(const LayerParams& params, Shared& shared) {
  for (Cursor<kSlots> slot;; slot.advance()) {
    slot.wait_this_lap(shared.slot_full);
    const Work& work = shared.slots[slot.index()].work;
    if (work.gemm == kGemms) return;
    slot.wait_this_lap(shared.slot_done);
    if (work.gemm == 0) ptx::increment_release(params.plan.counters + kReadyCounters + work.token_tile);
    shared.slot_empty[slot.index()].arrive();
  }
}

}  // namespace fp8moe::sm90
