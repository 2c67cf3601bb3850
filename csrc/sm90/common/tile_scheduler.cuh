// The tile scheduler's warp, which fetches each item of work and streams its weights with TMA, and the counters by
// which an item learns that its input is stored. schedule.h says what a work index stands for.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/common/arguments.h"
#include "sm90/common/pipeline.cuh"

namespace fp8moe::sm90 {

// The other CTA of a pair.
class Partner {
 public:
  // Returns when the other's tile scheduler has come as far, with the value that it passed.
  template <class Shared>
  FP8MOE_DEVICE int meet(int value, Shared& shared) {
    const int box = meetings_.index();
    if (ptx::elect_one()) {
      shared.mail_landed[box].arrive_expecting(sizeof(int));
      ptx::send(1 - ptx::cluster_rank(), &shared.mail[box], value, shared.mail_landed[box]);
    }
    meetings_.wait_this_lap(shared.mail_landed);
    meetings_.advance();
    return shared.mail[box];
  }

 private:
  Cursor<2> meetings_;
};

// The fields that steer the loads, known to be the same in all lanes.
FP8MOE_DEVICE Work warp_uniform(Work work) {
  for (int* field : {&work.gemm, &work.expert, &work.column_tile, &work.k_begin, &work.k_end, &work.shares_weights,
                     &work.rows, &work.multicasts, &work.stages_epilogue}) {
    *field = warp_uniform(*field);
  }
  return work;
}

// This warp runs ahead of the tokens, so the second GEMM's weights are loading while the first finishes. All lanes
// take part, which lets the addresses live in uniform registers. `stream_of` gives what loads an item's weights.
template <class Tiling, bool kHasPairs, class Params, class StageCursor, class Shared, class StreamOf>
FP8MOE_DEVICE void run_tile_scheduler(const Params& params, int* work_counter, StageCursor stage, Shared& shared,
                                      StreamOf stream_of) {
  constexpr int kEarlyFetchBlocks = 256 / Tiling::kBlockDepth;  // any earlier gains at most 1% on an H100
  const int rank = warp_uniform(ptx::cluster_rank());
  bool leaves = false;
  // A CTA that does not fetch gets -1.
  bool fetches = rank == 0;
  const auto fetch = [&] {
    return ptx::increment_relaxed_if(threadIdx.x % 32 == 0 && fetches && !leaves, work_counter);
  };
  int work_index = fetch();
  const Plan& plan = params.plan;
  const int most_rows = plan.most_rows ? *plan.most_rows : INT32_MAX;
  const TileScheduler<Tiling> scheduler(params.schedule, warp_uniform(*plan.tile_count), warp_uniform(most_rows));
  const bool works_in_pairs = kHasPairs && scheduler.works_in_pairs();
  if (kHasPairs && !works_in_pairs && !fetches) fetches = true, work_index = fetch();
  Partner partner;
  for (Cursor<kSlots> slot;; slot.advance()) {
    work_index = warp_uniform(work_index);
    if (works_in_pairs) work_index = warp_uniform(max(work_index, partner.meet(work_index, shared)));
    leaves = scheduler.is_last_of(blockIdx.x, work_index);
    const Fetch when = Fetch(warp_uniform(int(scheduler.next_fetch(work_index))));
    const Work work = warp_uniform(scheduler.work(work_index, rank, params.plan.raster_groups));
    const uint32_t blocks = work.k_end - work.k_begin;
    slot.wait_last_lap(shared.slot_empty);
    if (ptx::elect_one()) {
      Slot& own = shared.slots[slot.index()];
      own.work = work;
      own.has_results = !work.is_spare;
      if constexpr (Tiling::kStagesEpilogue) {
        own.first_scale = work.prerequisites ? work.first_row % kVectorFloats : 0;
        own.borrowed_stage = (stage.index() + blocks) % stage.length();
      }
      shared.slot_full[slot.index()].arrive();
    }
    if (work.gemm == kGemms) return;

    auto stream = stream_of(work);
    const bool multicasts = kHasPairs && work.multicasts,
               borrows_stage = Tiling::kStagesEpilogue && work.borrows_stage();
    const StageCursor first_stage = stage;
    const int fetch_at = when == Fetch::kEarly ? max(work.k_end - kEarlyFetchBlocks, work.k_begin) : -1;
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block, stage.advance()) {
      if (block == fetch_at) work_index = fetch();
      stage.wait_last_lap(shared.stage_empty);
      if (multicasts) partner.meet(0, shared);  // its stage is free too
      if (block == work.k_begin) stream.load_tables(shared.slots[slot.index()], shared.stage_full[stage.index()]);
      stream.load_block(block, multicasts, stage.index(), shared);
    }
    if (borrows_stage) {
      stage.wait_last_lap(shared.stage_empty);
      if (ptx::elect_one()) shared.stage_full[stage.index()].arrive();
      stage.advance();
    }
    if (when == Fetch::kEarly) continue;

    stage.wait_last_lap(shared.stage_empty);
    if (when == Fetch::kWhenFinished) slot.wait_this_lap(shared.slot_done);
    // A longer item has started already, or no stage would be free.
    if (when == Fetch::kWhenStarted && blocks + borrows_stage < stage.length())
      first_stage.wait_this_lap(shared.stage_empty);
    work_index = fetch();
  }
}

// `by_tma` says that this thread has stored the item's results, with bulk copies.
template <class Params>
FP8MOE_DEVICE void announce(const Params& params, const Work& work, bool by_tma) {
  if (work.gemm == 1 && !params.strips_done) return;
  if (by_tma) {
    ptx::wait_for_stores();
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
  }
  if (work.gemm == 1) return ptx::increment_release(params.strips_done + work.column_tile);
  ptx::increment_release(params.plan.counters + kReadyCounters + work.token_tile);
  ptx::increment_release(params.plan.counters + kFinishedCounter);
}

// A store warp's loop. Telling other CTAs waits for an item's stores to reach L2, which would stall the consumers.
// `store` returns whether it has started bulk copies of the results.
FP8MOE_DEVICE void announce_items(const auto& params, auto& shared, auto store) {
  if (threadIdx.x % 32 > 0) return;
  for (Cursor<kSlots> cursor;; cursor.advance()) {
    cursor.wait_this_lap(shared.slot_full);
    const Slot& slot = shared.slots[cursor.index()];
    const Work work = slot.work;
    if (work.gemm == kGemms) return;
    cursor.wait_this_lap(shared.slot_done);
    const bool has_results = slot.has_results, by_tma = has_results && store(work);
    if (by_tma) ptx::wait_for_store_sources<0>();
    shared.slot_empty[cursor.index()].arrive();
    if (has_results) announce(params, work, by_tma);
  }
}

// A warp waits until TMA can load an item's intermediate rows. Returns whether all of the first GEMM is over, since
// then no later item has to ask.
FP8MOE_DEVICE bool wait_for_intermediate(const Plan& plan, const Work& work, uint32_t lane) {
  const bool asks_all = lane == 0;
  const int* counter = plan.counters + (asks_all ? kFinishedCounter : kReadyCounters + work.token_tile);
  const int wanted = work.prerequisites * (asks_all ? *plan.tile_count : 1);
  uint32_t ready;
  ptx::spin_until([&] { return (ready = __ballot_sync(~0u, ptx::load_acquire(counter) >= wanted)) >> 1 == ~0u >> 1; });
  cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
  return ready & 1;
}

}  // namespace fp8moe::sm90
