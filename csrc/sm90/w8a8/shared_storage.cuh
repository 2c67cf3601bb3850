// The W8A8 layer kernel's shared memory.
#pragma once

#include "sm90/common/pipeline.cuh"
#include "sm90/w8a8/arguments.h"

namespace fp8moe::sm90::w8a8 {

constexpr int kStages = 4;
constexpr int kDrainRows = 8;  // tokens that a warp writes out at a time
constexpr int kRowVectors = kPanelRows * 2 / kVectorBytes;

constexpr int kFirstTurnBarrier = 2;  // one for each consumer warpgroup

// Each kind of layer has a kernel of its own, since a tile that a layer never uses still costs it about 3 us.
enum class LayerKind { kPlain, kHalfPanels, kFineScales };

// Whether an item's gate and up share one panel of the stage. The CTAs of a multicast agree.
template <LayerKind kKind>
FP8MOE_DEVICE bool shares_panel(const Weights& weights, const Work& work) {
  return kKind == LayerKind::kHalfPanels && weights.layout.has_half_panels(work.column_tile) &&
         (work.rows > kHalfWideRows || work.multicasts);
}

// One block of K.
struct alignas(1024) Stage {
  uint8_t weights[kTileColumns * kBlockK];
  uint8_t tokens[kWideRows * kBlockK];
};

struct alignas(16) StageScales {
  float panels[kBlockScales];
  float tokens[kWideRows + kVectorFloats];  // from Slot::first_scale on
};

// A panel's 16-bit results for a few tokens, on their way from accumulator order to rows.
struct Staging {
  uint4 vectors[kDrainRows][kRowVectors];

  // The XOR spreads a column's vectors over the banks.
  FP8MOE_DEVICE uint4& at(int row, int vector) { return vectors[row][vector ^ row]; }
};

struct Shared : Pipelines<kStages> {
  Stage stages[kStages];
  Staging staging[kConsumerWarps];
  float staged_scales[kWideRows];
  StageScales scales[kStages];
};

constexpr int kOutputRowBytes = 2 * kTileColumns;

static_assert(sizeof(Shared::staging) == kStagedRows * kOutputRowBytes);
static_assert(sizeof(Stage) == (kWideRows - kStagedRows) * kOutputRowBytes);
static_assert(sizeof(Shared::staging) == sizeof(Stage::tokens));
static_assert(sizeof(Shared) <= 227 * 1024, "Hopper gives a CTA 227 KB");

}  // namespace fp8moe::sm90::w8a8
