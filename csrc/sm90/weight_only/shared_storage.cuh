// The layer kernel's shared memory. A stage is a chunk of K or two, and the fewer tokens a tile has, the more stages
// fit.
#pragma once

#include "sm90/common/slabs/weight_stream.cuh"
#include "sm90/weight_only/occupancy.h"

namespace fp8moe::sm90::weight_only {

constexpr int kMaxStages = 16;

struct Shared : Pipelines<kMaxStages> {
  alignas(1024) uint8_t bytes[218 * 1024];  // every stage's tokens, and then every stage's weights
};

// A CTA that shares its SM has only the start of Shared::bytes.
template <class Occupancy>
constexpr int kSharedBytes = (228 / Occupancy::kCtasPerSm - 1) * 1024;

static_assert(sizeof(Shared) == kSharedBytes<OneCta>);

template <class Decoder>
constexpr int kStageWeightBytes = kTileSlabs * Decoder::kBlockBytes;

constexpr int kShortChunkBytes = kShortRows * kChunkBytes;  // from a stage's first chunk of tokens to its second

// `chunks` is the most that a stage takes.
template <class Decoder, class Occupancy>
constexpr void lay_out_stages(LayerParams& params, int chunks) {
  constexpr int kRoom = kSharedBytes<Occupancy> - (sizeof(Shared) - sizeof(Shared::bytes));
  constexpr int kForTwo = round_up(2 * kShortChunkBytes + kStageWeightBytes<Decoder>, 1024);
  params.stage_token_bytes = std::max(params.schedule.tile_rows * kChunkBytes, chunks == 2 ? kForTwo : 0);
  params.stages = std::min(kRoom / (kStageWeightBytes<Decoder> + params.stage_token_bytes), kMaxStages);
}

FP8MOE_DEVICE uint32_t tokens_of_stage(const LayerParams& params, uint32_t stage) {
  return stage * params.stage_token_bytes;
}

// Two chunks of one panel fill the room for weights, so the other panel's go where a short item has no tokens.
template <class Decoder>
FP8MOE_DEVICE PanelPlace place_of_panel(const LayerParams& params, int chunks, uint32_t half) {
  if (chunks == 2 && half == 1) return {2 * kShortChunkBytes, uint32_t(params.stage_token_bytes)};
  return {tokens_of_stage(params, params.stages) + half * (kStageWeightBytes<Decoder> / kPanels),
          kStageWeightBytes<Decoder>};
}

}  // namespace fp8moe::sm90::weight_only
