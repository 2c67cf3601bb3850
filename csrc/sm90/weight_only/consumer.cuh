// The two consumer warpgroups, which take each item through the mainloop and the epilogue.
#pragma once

#include "sm90/weight_only/epilogue.cuh"

namespace fp8moe::sm90::weight_only {

// Each size has an epilogue of its own, which runs straight through.
template <class Decoder, class Occupancy, int kTokens>
FP8MOE_DEVICE void consume_item(const LayerParams& params, int gemm, Slot& slot, StageCursor& stage, Shared& shared) {
  constexpr int kChunks = TilingFor<Decoder>::stage_chunks(kTokens);
  const uint32_t thread = ptx::thread_index();
  Accumulators<kTokens> accum = {};
  if (params.input_type(gemm) == Scalar::kBf16) {
    mainloop<Decoder, Occupancy, Scalar::kBf16, kTokens, kChunks>(params, slot.work, thread, stage, shared, accum);
  } else {
    mainloop<Decoder, Occupancy, Scalar::kFp16, kTokens, kChunks>(params, slot.work, thread, stage, shared, accum);
  }
  if (join_if_split<kTokens, false, Occupancy::kJoinLoads>(params, slot, thread, accum))
    finish_item<Decoder, kTokens>(params, gemm, slot, ptx::thread_index(), accum);
}

template <class Decoder, class Occupancy>
FP8MOE_DEVICE void consume(const LayerParams& params, int /*warpgroup*/, Shared& shared) {
  StageCursor stage(params.stages);
  for (Cursor<kSlots> cursor;; cursor.advance()) {
    cursor.wait_this_lap(shared.slot_full);
    Slot& slot = shared.slots[cursor.index()];
    const Work& work = slot.work;
    const int gemm = warp_uniform(work.gemm);
    if (gemm == kGemms) return;
    stage.at = warp_uniform(stage.at), stage.parity = warp_uniform(stage.parity);
    if (warp_uniform(own_panel_slabs(params.gemms[gemm], work, ptx::thread_index()) == 0 && work.splits == 1)) {
      skip_stages(work, stage, shared);
    } else {
      with_tile_for<Occupancy::kMostRows>(warp_uniform(work.rows), [&]<int kTokens>() {
        consume_item<Decoder, Occupancy, kTokens>(params, gemm, slot, stage, shared);
      });
    }
    shared.slot_done[cursor.index()].arrive();
  }
}

}  // namespace fp8moe::sm90::weight_only
