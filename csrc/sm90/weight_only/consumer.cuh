// The two consumer warpgroups, which take each item through the mainloop and the epilogue.
#pragma once

#include "sm90/common/split_k.cuh"
#include "sm90/weight_only/epilogue.cuh"

namespace fp8moe::sm90::weight_only {

// Each size has an epilogue of its own, which runs straight through.
template <class Decoder, int kTokens>
FP8MOE_DEVICE void consume_item(const LayerParams& params, int gemm, Slot& slot, StageCursor& stage, Shared& shared) {
  const uint32_t thread = ptx::thread_index();
  Accumulators<kTokens> accum = {};
  if (params.input_type(gemm) == Scalar::kBf16) {
    mainloop<Decoder, Scalar::kBf16, kTokens>(params, slot.work, thread, stage, shared, accum);
  } else {
    mainloop<Decoder, Scalar::kFp16, kTokens>(params, slot.work, thread, stage, shared, accum);
  }
  bool has_results = true;
  if constexpr (kTokens <= kSplitTileRows) {
    if (warp_uniform(slot.work.splits) > 1) [[unlikely]] {
      has_results = join_splits<kTokens / kTokenBlock * kFragments>(
          thread, params, slot.work, [&](int vector) { return accum[vector / kFragments][0][vector % kFragments]; });
      if (thread == 0) slot.has_results = has_results;
    }
  }
  if (has_results) finish_item<Decoder, kTokens>(params, gemm, slot, ptx::thread_index(), accum);
}

// Each item gets the smallest tile that holds its rows.
template <class Decoder, int kTokens = kTokenBlock>
FP8MOE_DEVICE void consume_rows(int rows, auto&&... item) {
  if constexpr (kTokens < kWeightOnlyRows) {
    if (rows > kTokens) return consume_rows<Decoder, round_up(kTokens + 1, Tiling::kRowGranule)>(rows, item...);
  }
  consume_item<Decoder, kTokens>(item...);
}

template <class Decoder>
FP8MOE_DEVICE void consume(const LayerParams& params, int /*warpgroup*/, Shared& shared) {
  StageCursor stage(params.stages);
  for (Cursor<kSlots> cursor;; cursor.advance()) {
    cursor.wait_this_lap(shared.slot_full);
    Slot& slot = shared.slots[cursor.index()];
    const Work& work = slot.work;
    const int gemm = warp_uniform(work.gemm);
    if (gemm == kGemms) return;
    stage.at = warp_uniform(stage.at), stage.parity = warp_uniform(stage.parity);
    const int first_slab = work.column_tile * kTileSlabs + ptx::thread_index() / kWarpgroupThreads * kPanelSlabs;
    if (warp_uniform(first_slab >= params.gemms[gemm].order.slabs && work.splits == 1)) {
      skip_stages(work, stage, shared);
    } else {
      consume_rows<Decoder>(warp_uniform(work.rows), params, gemm, slot, stage, shared);
    }
    shared.slot_done[cursor.index()].arrive();
  }
}

}  // namespace fp8moe::sm90::weight_only
