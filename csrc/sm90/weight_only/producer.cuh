// The producer warps: two load token rows, and the tile scheduler's loads packed blocks with TMA. Rows past a tile's
// last repeat it or keep stale bytes, and reach only results that are never stored.
#pragma once

#include "dequant/accumulators.cuh"
#include "sm90/common/tile_scheduler.cuh"
#include "sm90/weight_only/shared_storage.cuh"

namespace fp8moe::sm90::weight_only {

// Hopper's TMA cannot gather, so a call's input takes cp.async. A pass copies 8 rows.
FP8MOE_DEVICE void gather_tokens(const LayerParams& params, const Work& work, uint32_t thread, StageCursor& stage,
                                 Shared& shared) {
  constexpr int kRowVectors = kChunkBytes / kVectorBytes, kPassRows = kTokenThreads / kRowVectors;
  static_assert(kPassRows % kSwizzleRows == 0, "a thread keeps one swizzle in all passes");
  const int rows = warp_uniform(work.rows), first_row = work.first_row;
  const int vector = thread % kRowVectors, row_in_pass = thread / kRowVectors;
  const auto for_each_pass = [&](auto apply) {
#pragma unroll
    for (int pass = 0; pass < kWeightOnlyRows / kPassRows; ++pass) {
      if ((pass == 1 || pass % 2 == 0) && pass > 0 && pass * kPassRows >= rows) break;
      apply(pass);
    }
  };
  const int* const gather = params.gemms[warp_uniform(work.gemm)].gather;
  uint32_t sources[kWeightOnlyRows / kPassRows];
  for_each_pass([&](int pass) {
    sources[pass] = first_row + min(pass * kPassRows + row_in_pass, rows - 1);
    if (gather) sources[pass] = gather[sources[pass]];
  });

  const HalfRows& input = params.input;
  const uint32_t first_target = ptx::shared_address(shared.bytes) + swizzled_offset(row_in_pass, vector, kChunkBytes);
  const int k_end = warp_uniform(work.k_end);
#pragma unroll 1
  for (int chunk = warp_uniform(work.k_begin); chunk < k_end; ++chunk, stage.advance()) {
    const int column = chunk * kChunk + vector * kLaneValues;
    const uint32_t target = first_target + tokens_of_stage(params, stage.index());
    stage.wait_last_lap(shared.stage_empty);
    for_each_pass([&](int pass) {
      ptx::gather_vector(target + pass * kPassRows * kChunkBytes, static_cast<const uint16_t*>(input.data) + column,
                         sources[pass], input.stride * sizeof(uint16_t), column >= input.width);
    });
    shared.stage_full[stage.index()].arrive_after_copies();
  }
}

// The first GEMM has left its results as a stage holds them, so TMA can load them.
FP8MOE_DEVICE void load_intermediate(const LayerParams& params, const Work& work, bool copies, StageCursor& stage,
                                     Shared& shared) {
  const int first_row = warp_uniform(work.first_row), k_end = warp_uniform(work.k_end);
  const uint32_t bytes = warp_uniform(work.rows) * kChunkBytes;
#pragma unroll 1
  for (int chunk = warp_uniform(work.k_begin); chunk < k_end; ++chunk, stage.advance()) {
    ptx::Mbarrier& full = shared.stage_full[stage.index()];
    stage.wait_last_lap(shared.stage_empty);
    if (copies && ptx::elect_one()) {
      full.expect(bytes);
      ptx::copy_bulk(shared.bytes + tokens_of_stage(params, stage.index()), params.intermediate.at(chunk, first_row),
                     bytes, full, ptx::l2_policy(false));
    }
    full.arrive();
  }
}

FP8MOE_DEVICE void produce_tokens(const LayerParams& params, uint32_t thread, Shared& shared) {
  const bool copies_intermediate = warp_uniform(thread / 32) == 0;
  bool is_all_ready = false;
  StageCursor stage(params.stages);
  for (Cursor<kSlots> slot;; slot.advance()) {
    slot.wait_this_lap(shared.slot_full);
    const Work& work = shared.slots[slot.index()].work;
    const int gemm = warp_uniform(work.gemm);
    if (gemm == kGemms) return;
    if (params.reads_intermediate(gemm)) {
      if (copies_intermediate && !is_all_ready) is_all_ready = wait_for_intermediate(params.plan, work, thread);
      load_intermediate(params, work, copies_intermediate, stage, shared);
    } else {
      gather_tokens(params, work, thread, stage, shared);
    }
  }
}

template <class Decoder>
class WeightStream {
 public:
  FP8MOE_DEVICE WeightStream(const LayerParams& params, const Work& work)
      : params_(params), weights_(params.gemms[work.gemm].weights), policy_(ptx::l2_policy(!work.shares_weights)) {
    const dequant::BlockOrder& order = params.gemms[work.gemm].order;
    first_slab_ = int64_t{work.expert} * order.slabs + work.column_tile * kTileSlabs;
#pragma unroll
    for (int half = 0; half < kPanels; ++half) {
      slabs_[half] = order.slabs_from(work.column_tile * kTileSlabs + half * kPanelSlabs);
      const int64_t block = (first_slab_ + half * kPanelSlabs) * order.chunks + work.k_begin * slabs_[half];
      panels_[half] = weights_.blocks + block * Decoder::kBlockBytes;
    }
  }

  FP8MOE_DEVICE void load_tables(Slot& slot, ptx::Mbarrier& full) const {
    const auto load = [&](void* target, const void* table, uint32_t slab_bytes) {
      const uint32_t bytes = (slabs_[0] + slabs_[1]) * slab_bytes;
      full.expect(bytes);
      ptx::copy_bulk(target, static_cast<const uint8_t*>(table) + first_slab_ * slab_bytes, bytes, full, policy_);
    };
    if (ptx::elect_one()) {
      load(slot.row_scale, weights_.row_scale, weights_.row_scale_groups * sizeof(dequant::RowScales<Decoder>));
      if (weights_.bias) load(slot.bias, weights_.bias, kSlabRows * sizeof(float));
    }
  }

  FP8MOE_DEVICE void load_block(int /*chunk*/, bool /*multicasts*/, uint32_t stage, Shared& shared) {
    const uint32_t bytes[kPanels] = {slabs_[0] * Decoder::kBlockBytes, slabs_[1] * Decoder::kBlockBytes};
    uint8_t* const target = shared.bytes + weights_of_stage<Decoder>(params_, stage);
    ptx::Mbarrier& full = shared.stage_full[stage];
    if (ptx::elect_one()) {
      full.arrive_expecting(bytes[0] + bytes[1]);
      ptx::copy_bulk(target, panels_[0], bytes[0], full, policy_);
      if (bytes[1]) ptx::copy_bulk(target + bytes[0], panels_[1], bytes[1], full, policy_);
    }
    panels_[0] += bytes[0], panels_[1] += bytes[1];
  }

 private:
  const LayerParams& params_;
  const dequant::Weights& weights_;
  uint64_t policy_;
  int64_t first_slab_;  // among all experts'
  const uint8_t* panels_[kPanels];
  uint32_t slabs_[kPanels];
};

template <class Decoder>
FP8MOE_DEVICE void produce_weights(const LayerParams& params, Shared& shared) {
  int* const work_counter = params.plan.counters + kWorkCounter + (params.schedule.gemms[0].column_tiles == 0);
  run_tile_scheduler<Tiling, false>(params, work_counter, StageCursor(params.stages), shared,
                                    [&](const Work& work) { return WeightStream<Decoder>(params, work); });
}

}  // namespace fp8moe::sm90::weight_only
