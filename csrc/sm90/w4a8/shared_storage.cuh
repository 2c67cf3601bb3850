// The W4A8 layer kernel's shared memory. The fewer tokens a tile has, the more stages fit.
#pragma once

#include "sm90/common/slabs/weight_stream.cuh"
#include "sm90/w4a8/arguments.h"
#include "sm90/w4a8/decoder.h"

namespace fp8moe::sm90::w4a8 {

constexpr int kMaxStages = 10;
constexpr int kPanelBytes = kBlockChunks * kPanelSlabs * Decoder::kBlockBytes;
constexpr int kStageWeightBytes = kPanels * kPanelBytes;
constexpr int kStagedRowBytes = 2 * kTileColumns;

struct Shared : Pipelines<kMaxStages> {
  uint64_t tables[256];  // for each stored scale
  alignas(16) float token_scales[kMaxStages][round_up(kMostTileRows, kTokenThreads)];
  alignas(1024) uint8_t bytes[211 * 1024];  // each stage's weights and tokens, and then a tile's bf16 results
};

static_assert(sizeof(Shared) <= 227 * 1024, "Hopper gives a CTA 227 KB");
static_assert(kStageWeightBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");

FP8MOE_HOST_DEVICE constexpr uint32_t stage_bytes(int tile_rows) { return kStageWeightBytes + tile_rows * kBlockK; }

constexpr int count_stages(int tile_rows) {
  return std::min<int>((sizeof(Shared::bytes) - tile_rows * kStagedRowBytes) / stage_bytes(tile_rows), kMaxStages);
}

FP8MOE_DEVICE uint8_t* tokens_of_stage(const LayerParams& params, uint32_t stage, Shared& shared) {
  return shared.bytes + stage * stage_bytes(params.schedule.tile_rows) + kStageWeightBytes;
}

FP8MOE_DEVICE uint8_t* staging_area(const LayerParams& params, Shared& shared) {
  return shared.bytes + params.stages * stage_bytes(params.schedule.tile_rows);
}

}  // namespace fp8moe::sm90::w4a8
