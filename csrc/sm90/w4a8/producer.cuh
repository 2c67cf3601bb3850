// The producer warps: two load token rows and their scales, and the tile scheduler's loads packed blocks.
#pragma once

#include "sm90/common/slabs/tiles.cuh"
#include "sm90/common/tile_scheduler.cuh"
#include "sm90/w4a8/shared_storage.cuh"

namespace fp8moe::sm90::w4a8 {

// Hopper's TMA cannot gather, so a call's input takes cp.async. A pass copies 8 rows. Instructions here take issue
// slots from the consumers, so each size has a loop of its own, and no copy has a bounds check. Rows past the tile's
// last repeat it, and reach only results that are never stored. Two warps only just keep up with the
// largest tile: without spare registers each copy waits for the one before, which costs the layer 2%.
template <int kTokens>
FP8MOE_DEVICE void gather_tokens(const LayerParams& params, const Work& work, uint32_t thread, StageCursor& stage,
                                 Shared& shared) {
  constexpr int kRowVectors = kBlockK / kVectorBytes, kPassRows = kTokenThreads / kRowVectors;
  static_assert(kPassRows % kSwizzleRows == 0, "a thread keeps one swizzle in all passes");
  const Fp8Rows& input = params.input;
  const int* const gather = params.gemms[warp_uniform(work.gemm)].gather;
  const auto source_of = [&](int token) -> uint32_t {
    const int row = work.first_row + min(token, work.rows - 1);
    return gather ? gather[row] : row;
  };
  uint32_t rows[kTokens / kPassRows], first_scales[ceil_div(kTokens, kTokenThreads)];
#pragma unroll
  for (int i = 0; i < std::size(rows); ++i) rows[i] = source_of(i * kPassRows + thread / kRowVectors);
#pragma unroll
  for (int i = 0; i < std::size(first_scales); ++i)
    first_scales[i] = source_of(i * kTokenThreads + thread) * input.scale_row_stride;

  const uint32_t vector = thread % kRowVectors;
  const uint32_t first_target = ptx::opaque(ptx::shared_address(shared.bytes) + kStageWeightBytes +
                                            swizzled_offset(thread / kRowVectors, vector, kBlockK));
  const int k_end = warp_uniform(work.k_end);
#pragma unroll 1
  for (int block = warp_uniform(work.k_begin); block < k_end; ++block, stage.advance()) {
    const uint32_t target = first_target + stage.index() * stage_bytes(params.schedule.tile_rows);
    const uint8_t* const first_row = input.data + uint32_t(block * kBlockK + vector * kVectorBytes);
    stage.wait_last_lap(shared.stage_empty);
#pragma unroll
    for (int i = 0; i < std::size(first_scales); ++i)
      ptx::copy_float(&shared.token_scales[stage.index()][i * kTokenThreads + scale_index(thread)],
                      input.scale + (first_scales[i] + block));
#pragma unroll
    for (int i = 0; i < std::size(rows); ++i)
      ptx::gather_vector(target + i * kPassRows * kBlockK, first_row, rows[i], input.stride, false);
    shared.stage_full[stage.index()].arrive_after_copies();
  }
}

// TMA loads the codes. The scales lie token by token, so each thread fetches a few blocks' at once and hands them out.
// A call that sorts its input does not split K.
FP8MOE_DEVICE void load_sorted(const LayerParams& params, const Work& work, uint32_t thread, bool copies,
                               StageCursor& stage, Shared& shared) {
  static_assert(kTileGranule % kPaddedRows == 0 && kPaddedRows == kSwizzleRows);
  constexpr int kOwnTokens = ceil_div(kMostTileRows, kTokenThreads);
  const int first_row = warp_uniform(padded_row(work.expert, work.first_row)), rows = warp_uniform(work.rows);
  const int k_end = warp_uniform(work.k_end);
  uint32_t first_scales[kOwnTokens];
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    const int row = work.first_row + min(int(i * kTokenThreads + thread), rows - 1);
    first_scales[i] = params.gemms[0].gather[row] * params.input.scale_row_stride;
  }
  float4 scales[kOwnTokens] = {};  // or they would hold registers through the gather
#pragma unroll 1
  for (int block = 0; block < k_end; ++block, stage.advance()) {
#pragma unroll
    for (int i = 0; i < kOwnTokens && block % kVectorFloats == 0; ++i)
      scales[i] = __ldcg(reinterpret_cast<const float4*>(params.input.scale + (first_scales[i] + block)));
    ptx::Mbarrier& full = shared.stage_full[stage.index()];
    stage.wait_last_lap(shared.stage_empty);
    if (copies && ptx::elect_one()) {
      full.expect(rows * kBlockK);
      ptx::copy_bulk(tokens_of_stage(params, stage.index(), shared), params.sorted_input.codes(block, first_row),
                     rows * kBlockK, full, ptx::l2_policy(false));
    }
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      shared.token_scales[stage.index()][i * kTokenThreads + scale_index(thread)] = scales[i].x;
      scales[i] = {scales[i].y, scales[i].z, scales[i].w};
    }
    full.arrive();
  }
}

// The first GEMM has left its results as a stage holds them, so TMA can load them.
FP8MOE_DEVICE void load_intermediate(const LayerParams& params, const Work& work, bool copies, StageCursor& stage,
                                     Shared& shared) {
  const int first_row = warp_uniform(work.first_row), rows = warp_uniform(work.rows);
  const int token_tile = warp_uniform(work.token_tile), k_end = warp_uniform(work.k_end);
  const uint32_t bytes = rows * kBlockK, scale_bytes = round_up(rows, kTileGranule) * sizeof(float);
#pragma unroll 1
  for (int block = warp_uniform(work.k_begin); block < k_end; ++block, stage.advance()) {
    ptx::Mbarrier& full = shared.stage_full[stage.index()];
    stage.wait_last_lap(shared.stage_empty);
    if (copies && ptx::elect_one()) {
      const IntermediateRows& source = params.intermediate;
      full.expect(bytes + scale_bytes);
      ptx::copy_bulk(tokens_of_stage(params, stage.index(), shared), source.codes(block, first_row), bytes, full,
                     ptx::l2_policy(false));
      ptx::copy_bulk(shared.token_scales[stage.index()], source.scales(block, token_tile, params.schedule.tile_rows),
                     scale_bytes, full, ptx::l2_policy(false));
    }
    full.arrive();
  }
}

FP8MOE_DEVICE void produce_tokens(const LayerParams& params, uint32_t thread, Shared& shared) {
  const bool copies_tiles = warp_uniform(thread / 32) == 0;
  bool is_all_ready = false;
  StageCursor stage(params.stages);
  for (Cursor<kSlots> slot;; slot.advance()) {
    slot.wait_this_lap(shared.slot_full);
    const Work& work = shared.slots[slot.index()].work;
    const int gemm = warp_uniform(work.gemm);
    if (gemm == kGemms) return;
    if (warp_uniform(work.prerequisites)) {
      if (copies_tiles && !is_all_ready) is_all_ready = wait_for_intermediate(params.plan, work, thread);
      load_intermediate(params, work, copies_tiles, stage, shared);
    } else if (params.sorted_input.data) {
      load_sorted(params, work, ptx::thread_index() - kConsumerThreads, copies_tiles, stage, shared);
    } else {
      with_tile_for<kMostTileRows>(warp_uniform(work.rows), [&]<int kTokens>() {
        gather_tokens<kTokens>(params, work, ptx::thread_index() - kConsumerThreads, stage, shared);
      });
    }
  }
}

FP8MOE_DEVICE void produce_weights(const LayerParams& params, Shared& shared) {
  run_tile_scheduler<Tiling, false>(
      params, params.plan.counters + kWorkCounter, StageCursor(params.stages), shared, [&](const Work& work) {
        const uint32_t stride = stage_bytes(params.schedule.tile_rows);
        return WeightStream<Decoder>(params.gemms[work.gemm], work, kBlockChunks, {0, stride}, {kPanelBytes, stride});
      });
}

}  // namespace fp8moe::sm90::w4a8
