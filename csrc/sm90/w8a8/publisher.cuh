// The warp that stores what the math warps hand over, and tells other CTAs. Telling them waits for the stores to reach
// L2, which would otherwise stall the math.
#pragma once

#include "sm90/common/progress.cuh"
#include "sm90/w8a8/pipeline.cuh"

namespace fp8moe::sm90::w8a8 {

FP8MOE_DEVICE bool is_storing_lane() { return threadIdx.x % 32 == 0; }

FP8MOE_DEVICE void store_hidden(const HiddenRows& hidden, const Work& work, Shared& shared) {
  if (is_storing_lane())
    ptx::store_bulk(hidden.codes(work.column_tile, work.first_row), shared.staging, work.rows * kBlockK);
#pragma unroll 1
  for (int row = threadIdx.x % 32; row < work.rows; row += 32) {
    *hidden.scales(work.column_tile, work.first_row + row) = shared.staged_scales[row];
  }
}

// The borrowed stage goes first, and has been read on return, since the loaders are waiting for it.
FP8MOE_DEVICE void store_output(const StripRows& output, const Work& work, const Stage& borrowed, Shared& shared) {
  uint16_t* const target = static_cast<uint16_t*>(output.rows.data) + work.column_tile * output.strip_stride +
                           int64_t{work.first_row} * kTileColumns;
  if (work.rows > kStagedRows)
    ptx::store_bulk(target + kStagedRows * kTileColumns, &borrowed, (work.rows - kStagedRows) * kOutputRowBytes);
  ptx::store_bulk(target, shared.staging, min(work.rows, kStagedRows) * kOutputRowBytes);
  ptx::wait_for_store_sources<1>();
}

FP8MOE_DEVICE void publish_results(const LayerParams& params, Shared& shared) {
  for (Cursor<kSlots> cursor;; cursor.advance()) {
    cursor.wait_this_lap(shared.slot_full);
    const Slot& slot = shared.slots[cursor.index()];
    const Work work = slot.work;
    if (work.gemm == kGemms) break;
    cursor.wait_this_lap(shared.slot_done);
    const bool has_results = slot.has_results, stores = work.hands_over && has_results;
    if (stores && work.gemm == 0) store_hidden(params.hidden, work, shared);
    __syncwarp();
    if (is_storing_lane()) {
      if (stores && work.gemm == 1) store_output(params.output, work, shared.stages[slot.borrowed_stage], shared);
      if (work.borrows_stage()) shared.stage_empty[slot.borrowed_stage].arrive(kMathThreads);
      ptx::wait_for_store_sources<0>();
      shared.slot_empty[cursor.index()].arrive();
      if (has_results) announce(params, work, work.hands_over);
    }
    __syncwarp();
  }
  ptx::wait_for_stores();
}

}  // namespace fp8moe::sm90::w8a8
