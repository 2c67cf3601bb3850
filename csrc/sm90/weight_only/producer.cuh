// The producer warps: two load token rows, and the tile scheduler's loads packed blocks with TMA. Rows past a tile's
// last repeat it or keep stale bytes, and reach only results that are never stored.
#pragma once

#include "sm90/common/slabs/weight_stream.cuh"
#include "sm90/common/tile_scheduler.cuh"
#include "sm90/weight_only/shared_storage.cuh"

namespace fp8moe::sm90::weight_only {

// Hopper's TMA cannot gather, so a call's input takes cp.async. A pass copies 8 rows.
template <int kChunks>
FP8MOE_DEVICE void gather_tokens(const LayerParams& params, const Work& work, uint32_t thread, StageCursor& stage,
                                 Shared& shared) {
  constexpr int kRowVectors = kChunkBytes / kVectorBytes, kPassRows = kTokenThreads / kRowVectors;
  constexpr int kPasses = (kChunks == 1 ? kWeightOnlyRows : kShortRows) / kPassRows;
  static_assert(kPassRows % kSwizzleRows == 0, "a thread keeps one swizzle in all passes");
  const int rows = warp_uniform(work.rows), first_row = work.first_row;
  const int vector = thread % kRowVectors, row_in_pass = thread / kRowVectors;
  const auto for_each_pass = [&](auto apply) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if ((pass == 1 || pass % 2 == 0) && pass > 0 && pass * kPassRows >= rows) break;
      apply(pass);
    }
  };
  const int* const gather = params.gemms[warp_uniform(work.gemm)].gather;
  uint32_t sources[kPasses];
  for_each_pass([&](int pass) {
    sources[pass] = first_row + min(pass * kPassRows + row_in_pass, rows - 1);
    if (gather) sources[pass] = gather[sources[pass]];
  });

  const HalfRows& input = params.input;
  const uint32_t first_target = ptx::shared_address(shared.bytes) + swizzled_offset(row_in_pass, vector, kChunkBytes);
  const int k_end = warp_uniform(work.k_end);
#pragma unroll 1
  for (int block = warp_uniform(work.k_begin); block < k_end; ++block, stage.advance()) {
    const uint32_t target = first_target + tokens_of_stage(params, stage.index());
    stage.wait_last_lap(shared.stage_empty);
    for_each_pass([&](int pass) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int column = (block * kChunks + i) * kChunk + vector * kLaneValues;
        ptx::gather_vector(target + i * kShortChunkBytes + pass * kPassRows * kChunkBytes,
                           static_cast<const uint16_t*>(input.data) + column, sources[pass],
                           input.stride * sizeof(uint16_t), column >= input.width);
      }
    });
    shared.stage_full[stage.index()].arrive_after_copies();
  }
}

// The first GEMM has left its results as a stage holds them, so TMA can load them.
template <int kChunks>
FP8MOE_DEVICE void load_intermediate(const LayerParams& params, const Work& work, bool copies, StageCursor& stage,
                                     Shared& shared) {
  const int first_row = warp_uniform(work.first_row), k_end = warp_uniform(work.k_end);
  const uint32_t bytes = warp_uniform(work.rows) * kChunkBytes;
#pragma unroll 1
  for (int block = warp_uniform(work.k_begin); block < k_end; ++block, stage.advance()) {
    ptx::Mbarrier& full = shared.stage_full[stage.index()];
    stage.wait_last_lap(shared.stage_empty);
    if (copies && ptx::elect_one()) {
#pragma unroll
      for (int i = 0; i < kChunks && (i == 0 || block * kChunks + i < params.gemms[1].order.chunks); ++i) {
        full.expect(bytes);
        ptx::copy_bulk(shared.bytes + tokens_of_stage(params, stage.index()) + i * kShortChunkBytes,
                       params.intermediate.at(block * kChunks + i, first_row), bytes, full, ptx::l2_policy(false));
      }
    }
    full.arrive();
  }
}

template <class Decoder, class Occupancy>
FP8MOE_DEVICE void produce_tokens(const LayerParams& params, uint32_t thread, Shared& shared) {
  const bool copies_intermediate = warp_uniform(thread / 32) == 0;
  bool is_all_ready = false;
  StageCursor stage(params.stages);
  for (Cursor<kSlots> slot;; slot.advance()) {
    slot.wait_this_lap(shared.slot_full);
    const Work& work = shared.slots[slot.index()].work;
    const int gemm = warp_uniform(work.gemm);
    if (gemm == kGemms) return;
    const auto load = [&]<int kChunks>() {
      if (!params.reads_intermediate(gemm)) return gather_tokens<kChunks>(params, work, thread, stage, shared);
      if (copies_intermediate && !is_all_ready) is_all_ready = wait_for_intermediate(params.plan, work, thread);
      load_intermediate<kChunks>(params, work, copies_intermediate, stage, shared);
    };
    const bool is_short = TilingFor<Decoder>::stage_chunks(min(warp_uniform(work.rows), Occupancy::kMostRows)) == 2;
    is_short ? load.template operator()<2>() : load.template operator()<1>();
  }
}

template <class Decoder>
FP8MOE_DEVICE WeightStream<Decoder> stream_weights(const LayerParams& params, const Work& work, int chunks) {
  return {params.gemms[work.gemm], work, chunks, place_of_panel<Decoder>(params, chunks, 0),
          place_of_panel<Decoder>(params, chunks, 1)};
}

template <class Decoder>
FP8MOE_DEVICE void produce_weights(const LayerParams& params, Shared& shared) {
  int* const work_counter = params.plan.counters + kWorkCounter + (params.schedule.gemms[0].column_tiles == 0);
  run_tile_scheduler<TilingFor<Decoder>, false>(
      params, work_counter, StageCursor(params.stages), shared, [&](const Work& work) {
        return stream_weights<Decoder>(params, work, TilingFor<Decoder>::stage_chunks(work.rows));
      });
}

}  // namespace fp8moe::sm90::weight_only
