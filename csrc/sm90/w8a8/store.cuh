// Epilogue staging, and the store warp. The consumers leave a tile's results in shared memory as they will lie in
// global memory, and go on to the next tile. The store warp copies them out with TMA and then tells other CTAs, which
// waits for the stores to reach L2 and would otherwise stall the consumers.
#pragma once

#include "quant/group.cuh"
#include "sm90/common/tile_scheduler.cuh"
#include "sm90/w8a8/shared_storage.cuh"
#include "sm90/w8a8/tiles.cuh"

namespace fp8moe::sm90::w8a8 {

// Four lanes hold a token's group.
template <int kColumns>
FP8MOE_DEVICE void stage_intermediate(const TokenRowsTile<kColumns>& tile, const WeightLayout& layout, const Work& work,
                                      float (&values)[kColumns / 2], Shared& shared) {
  constexpr int kPairs = kColumns / 8;
  // Columns past the last were computed from stale shared memory.
  if (const int columns = warp_uniform(layout.matrix.panel_rows(work.column_tile)); columns < kColumns) [[unlikely]] {
#pragma unroll
    for (int v = 0; v < kColumns / 2; ++v) values[v] = v / 4 * 8 < columns ? values[v] : 0.0f;
  }
  uint32_t pairs[2][kPairs];
  float scales[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      pairs[half][i] = pack_pair<Scalar::kBf16>(values[4 * i + 2 * half], values[4 * i + 2 * half + 1]);
    scales[half] = group_scale<Scalar::kBf16, 4>(pairs[half]);
  }
  const int token = tile.token(0), first = swizzled_offset(token, 0, kBlockK) + tile.column(0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float inverse = ptx::reciprocal(scales[half]);
    uint8_t* const rows = reinterpret_cast<uint8_t*>(shared.staging) + half * 8 * kBlockK;
#pragma unroll
    for (int i = 0; i < kPanelRows / 8; ++i) {
      *reinterpret_cast<uint16_t*>(rows + (first ^ i / 2 * kVectorBytes) + i % 2 * 8) =
          i < kPairs ? encode_pair<Scalar::kBf16>(pairs[half][i], inverse) : 0;
    }
    if (tile.column(0) == 0) shared.staged_scales[token + 8 * half] = scales[half];
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

// Where a vector of the second GEMM's tile goes.
FP8MOE_DEVICE uint32_t output_address(const Slot& slot, uint32_t row, uint32_t vector, Shared& shared) {
  const uint32_t start = row < kStagedRows
                             ? ptx::shared_address(shared.staging)
                             : ptx::shared_address(&shared.stages[slot.borrowed_stage]) - sizeof(shared.staging);
  return start + row * kOutputRowBytes + (vector ^ (slot.work.first_row + row) % kSwizzleRows) * kVectorBytes;
}

// Writes all of the tile's rows, so only an item that borrows a stage may have a tile of more than kStagedRows.
template <int kTokens>
FP8MOE_DEVICE void stage_output(const SwapAbTile<kTokens>& tile, const Slot& slot,
                                const Accumulators<SwapAbTile<kTokens>>& accum, Shared& shared) {
  const uint32_t lane = tile.lane(), vector = lane / 16 * kRowVectors + 2 * tile.warp() + lane / 8 % 2;
#pragma unroll
  for (int v = 0; v < SwapAbTile<kTokens>::kValues; v += 4) {
    const auto pair = [&](int panel, int i) {
      return pack_pair<Scalar::kBf16>(accum[panel][v + i], accum[panel][v + i + 1]);
    };
    ptx::store_matrices_transposed(output_address(slot, 2 * v + lane % 8, vector, shared), pair(0, 0), pair(0, 2),
                                   pair(1, 0), pair(1, 2));
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

// For a tile with tokens as M. `first` is where the lane's first vector goes.
template <int kValues>
FP8MOE_DEVICE void stage_token_rows(uint32_t first, const float (&accum)[kPanels][kValues]) {
  constexpr int kVectorValues = kValues / kRowVectors;  // of a thread
#pragma unroll
  for (int vector = 0; vector < kPanels * kRowVectors; vector += 8 / kVectorValues) {
    const float* values = &accum[vector / kRowVectors][vector % kRowVectors * kVectorValues];
    const auto pair = [&](int i) { return pack_pair<Scalar::kBf16>(values[2 * i], values[2 * i + 1]); };
    const int swizzled = vector % kSwizzleRows;
    ptx::store_matrices((first ^ swizzled * kVectorBytes) + (vector - swizzled) * kVectorBytes, pair(0), pair(1),
                        pair(2), pair(3));
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

FP8MOE_DEVICE void stage_output(const HalfWideTile& tile, const Slot& slot, const Accumulators<HalfWideTile>& accum,
                                Shared& shared) {
  const uint32_t first =
      output_address(slot, tile.first_token() + tile.lane() % 16, tile.lane() / 16 * 2 + tile.warpgroup, shared);
  if (warp_uniform(tile.first_token() >= slot.work.rows)) return;
  stage_token_rows(first, accum);
}

FP8MOE_DEVICE void stage_output(const WideTile& tile, const Slot& slot, const Accumulators<WideTile>& accum,
                                Shared& shared) {
  stage_token_rows(output_address(slot, 16 * tile.warp() + tile.lane() % 16, tile.lane() / 16, shared), accum);
}

FP8MOE_DEVICE bool is_storing_lane() { return threadIdx.x % 32 == 0; }

FP8MOE_DEVICE void store_intermediate(const IntermediateRows& intermediate, const Work& work, Shared& shared) {
  if (is_storing_lane())
    ptx::store_bulk(intermediate.codes(work.column_tile, work.first_row), shared.staging, work.rows * kBlockK);
#pragma unroll 1
  for (int row = threadIdx.x % 32; row < work.rows; row += 32) {
    *intermediate.scales(work.column_tile, work.first_row + row) = shared.staged_scales[row];
  }
}

// The borrowed stage goes first, and has been read on return, since the producers are waiting for it.
FP8MOE_DEVICE void store_output(const StripRows& output, const Work& work, const Stage& borrowed, Shared& shared) {
  uint16_t* const target = static_cast<uint16_t*>(output.rows.data) + work.column_tile * output.strip_stride +
                           int64_t{work.first_row} * kTileColumns;
  if (work.rows > kStagedRows)
    ptx::store_bulk(target + kStagedRows * kTileColumns, &borrowed, (work.rows - kStagedRows) * kOutputRowBytes);
  ptx::store_bulk(target, shared.staging, min(work.rows, kStagedRows) * kOutputRowBytes);
  ptx::wait_for_store_sources<1>();
}

FP8MOE_DEVICE void run_store_warp(const LayerParams& params, Shared& shared) {
  for (Cursor<kSlots> cursor;; cursor.advance()) {
    cursor.wait_this_lap(shared.slot_full);
    const Slot& slot = shared.slots[cursor.index()];
    const Work work = slot.work;
    if (work.gemm == kGemms) break;
    cursor.wait_this_lap(shared.slot_done);
    const bool has_results = slot.has_results, stores = work.stages_epilogue && has_results;
    if (stores && work.gemm == 0) store_intermediate(params.intermediate, work, shared);
    __syncwarp();
    if (is_storing_lane()) {
      if (stores && work.gemm == 1) store_output(params.output, work, shared.stages[slot.borrowed_stage], shared);
      if (work.borrows_stage()) shared.stage_empty[slot.borrowed_stage].arrive(kConsumerThreads);
      ptx::wait_for_store_sources<0>();
      shared.slot_empty[cursor.index()].arrive();
      if (has_results) announce(params, work, work.stages_epilogue);
    }
    __syncwarp();
  }
  ptx::wait_for_stores();
}

}  // namespace fp8moe::sm90::w8a8
