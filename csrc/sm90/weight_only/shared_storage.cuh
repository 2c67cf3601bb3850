// The layer kernel's shared memory. A stage is a chunk of K, and the fewer tokens a tile has, the more stages fit.
#pragma once

#include "sm90/common/pipeline.cuh"
#include "sm90/weight_only/arguments.h"

namespace fp8moe::sm90::weight_only {

constexpr int kMaxStages = 16;

struct Shared : Pipelines<kMaxStages> {
  alignas(1024) uint8_t bytes[218 * 1024];  // every stage's tokens, and then every stage's weights
};

static_assert(sizeof(Shared) <= 227 * 1024, "Hopper gives a CTA 227 KB");

template <class Decoder>
constexpr int kStageWeightBytes = kTileSlabs * Decoder::kBlockBytes;

template <class Decoder>
constexpr int count_stages(int tile_rows) {
  return std::min<int>(sizeof(Shared::bytes) / (kStageWeightBytes<Decoder> + tile_rows * kChunkBytes), kMaxStages);
}

// These two are offsets into Shared::bytes.
FP8MOE_DEVICE uint32_t tokens_of_stage(const LayerParams& params, uint32_t stage) {
  return stage * (params.schedule.tile_rows * kChunkBytes);
}

template <class Decoder>
FP8MOE_DEVICE uint32_t weights_of_stage(const LayerParams& params, uint32_t stage) {
  return tokens_of_stage(params, params.stages) + stage * kStageWeightBytes<Decoder>;
}

}  // namespace fp8moe::sm90::weight_only
