// The two consumer warpgroups, which take each item through the mainloop and the epilogue.
#pragma once

#include "sm90/w4a8/epilogue.cuh"
#include "sm90/w4a8/mainloop.cuh"

namespace fp8moe::sm90::w4a8 {

template <int kTokens>
FP8MOE_DEVICE void consume_item(const LayerParams& params, Cursor<kSlots> cursor, StageCursor& stage, Shared& shared) {
  Slot& slot = shared.slots[cursor.index()];
  const uint32_t thread = ptx::thread_index();
  Accumulators<kTokens> accum = {};
  if (const int slabs = warp_uniform(own_panel_slabs(params.gemms[slot.work.gemm], slot.work, thread)); slabs > 0) {
    mainloop<kTokens>(params, slot.work, thread, slabs, stage, shared, accum);
  } else {
    skip_stages(slot.work, stage, shared);
  }
  if (!join_if_split<kTokens, true>(params, slot, ptx::thread_index(), accum)) return;
  finish_item<kTokens>(params, warp_uniform(slot.work.gemm), slot, ptx::thread_index(), accum, shared,
                       [&] { Cursor<kSlots>{cursor.count - 1}.wait_this_lap(shared.slot_empty); });
}

FP8MOE_DEVICE void consume(const LayerParams& params, int /*warpgroup*/, Shared& shared) {
  static_assert(std::extent_v<decltype(Shared::tables)> == kConsumerThreads);
  shared.tables[threadIdx.x] = Decoder::table(threadIdx.x);
  ConsumerBarrier::sync();
  StageCursor stage(params.stages);
  for (Cursor<kSlots> cursor;; cursor.advance()) {
    cursor.wait_this_lap(shared.slot_full);
    const Work& work = shared.slots[cursor.index()].work;
    if (warp_uniform(work.gemm) == kGemms) break;
    stage.at = warp_uniform(stage.at), stage.parity = warp_uniform(stage.parity);
    with_tile_for<kMostTileRows>(warp_uniform(work.rows),
                                 [&]<int kTokens>() { consume_item<kTokens>(params, cursor, stage, shared); });
    shared.slot_done[cursor.index()].arrive();
  }
}

}  // namespace fp8moe::sm90::w4a8
