// The two consumer warpgroups, which take each item through the mainloop and the epilogue.
#pragma once

#include "sm90/common/split_k.cuh"
#include "sm90/w8a8/epilogue.cuh"
#include "sm90/w8a8/mainloop.cuh"

namespace fp8moe::sm90::w8a8 {

// `mainloop` fills the accumulators. Each call has its own code, and so its own choice of registers.
template <class Tile, class Mainloop>
FP8MOE_DEVICE void consume_item(const Tile& tile, const LayerParams& params, int gemm, Cursor<kSlots> cursor,
                                Cursor<kStages>& stage, Shared& shared, Mainloop mainloop) {
  Slot& slot = shared.slots[cursor.index()];
  Accumulators<Tile> accum = {};
  mainloop(tile, params.gemms[gemm].weights, slot, warp_uniform(params.gathers(slot.work)), shared, stage, accum);

  const bool borrows_stage = gemm == 1 && warp_uniform(slot.work.borrows_stage());
  const auto wait_for_staging = [&] {
    Cursor<kSlots>{cursor.count - 1}.wait_this_lap(shared.slot_empty);
    if (borrows_stage) stage.wait_this_lap(shared.stage_full);
  };
  bool has_results = !warp_uniform(slot.work.is_spare);
  if (warp_uniform(slot.work.splits) > 1) [[unlikely]] {
    has_results = join_splits<kPanels * Tile::kValues / 4, true>(tile.thread, params, slot.work, [&](int vector) {
      return &accum[4 * vector / Tile::kValues][4 * vector % Tile::kValues];
    });
    if (tile.thread == 0) slot.has_results = has_results;
  }
  if (has_results) [[likely]] {
    finish_tile(tile, params, gemm, slot, accum, shared, wait_for_staging);
  } else {
    wait_for_staging();
  }
  if (borrows_stage) stage.advance();
}

// Each item gets the smallest tile that holds its rows.
template <LayerKind kKind>
FP8MOE_DEVICE void consume(const LayerParams& params, int warpgroup, Shared& shared) {
  constexpr bool kFine = kKind == LayerKind::kFineScales, kHasHalfPanels = kKind == LayerKind::kHalfPanels;
  if (warpgroup == 1) Fragment{warpgroup}.end_turn();  // gives the other one the first turn
  Cursor<kStages> stage;
  for (Cursor<kSlots> cursor;; cursor.advance()) {
    cursor.wait_this_lap(shared.slot_full);
    const Work& work = shared.slots[cursor.index()].work;
    const int gemm = warp_uniform(work.gemm), rows = warp_uniform(work.rows);
    if (gemm == kGemms) break;

    const Fragment place{warpgroup, ptx::thread_index()};
    const auto narrow = [&]<class Tile>(const Tile& tile, int known_gemm) {
      using Scales = std::conditional_t<kFine, FineScales<Tile>, CoarseScales<Tile>>;
      consume_item(tile, params, known_gemm, cursor, stage, shared,
                   [](auto&&... all) { narrow_mainloop<Scales>(all...); });
    };
    const auto wide = [&](int known_gemm) {
      consume_item(WideTile{place}, params, known_gemm, cursor, stage, shared,
                   [](auto&&... all) { wide_mainloop(all...); });
    };
    if (kHasHalfPanels && gemm == 0 && warp_uniform(shares_panel<kKind>(params.gemms[0].weights, work))) {
      if constexpr (kHasHalfPanels) narrow(HalfPanelTile{place}, 0);
    } else if (!kFine && rows <= 8) {
      narrow(SwapAbTile<8>{place}, gemm);
    } else if (rows <= 16) {
      narrow(SwapAbTile<16>{place}, gemm);
    } else if (rows <= kStagedRows) {
      narrow(SwapAbTile<kStagedRows>{place}, gemm);
    } else if (kFine || rows <= kHalfWideRows) {
      narrow(std::conditional_t<kFine, SwapAbTile<kSwapAbRows>, HalfWideTile>{place}, gemm);
    } else if (gemm == 1) {
      wide(1);
    } else {
      wide(0);
    }
    shared.slot_done[cursor.index()].arrive();
  }
  if (warpgroup == 0) Fragment{warpgroup}.wait_for_turn();  // leaves no barrier half complete
}

}  // namespace fp8moe::sm90::w8a8
