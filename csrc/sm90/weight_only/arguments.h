// Arguments and launchers of Hopper's weight-only kernels (W8A16, W4A16).
#pragma once

#include "sm90/common/slabs/arguments.h"

namespace fp8moe::sm90::weight_only {

using namespace slabs;

constexpr int kChunkBytes = 2 * kChunk;  // of a token

constexpr int kWeightOnlyRows = 160;  // of the largest tile, whose accumulators are all that registers hold

template <int kCodeBits>
struct Tiling {
  static constexpr int kBlockDepth = kChunk;
  static constexpr int kRowGranule = kTileGranule;
  static constexpr bool kStagesEpilogue = false;
  static constexpr bool kSplitsLastWave = kCodeBits == 4;
  static constexpr bool kPrefersTwoWaves = true;
  static constexpr int kMostSplitRows = kSplitTileRows;

  // A chunk of 4-bit weights times a short tile is over so soon that its barriers count, so a stage takes two.
  static constexpr int stage_chunks(int rows) { return kCodeBits == 4 && rows <= kShortRows ? 2 : 1; }
  static constexpr int stages_for(int chunks, int rows) {
    return stage_chunks(rows) == 2 ? ceil_div(chunks, 2) : chunks;
  }
};

template <class Decoder>
using TilingFor = Tiling<Decoder::Codes::kBits>;

// What the first GEMM leaves for the second: for each chunk of columns, every token tile as wgmma reads it.
struct IntermediateRows {
  uint8_t* data;  // bf16 [chunks, rows, 64]; null when there is one GEMM
  int64_t rows;

  FP8MOE_HOST_DEVICE uint8_t* at(int chunk, int row) const { return data + (chunk * rows + row) * kChunkBytes; }
};

// Either GEMM may run alone.
struct LayerParams : CommonParams {
  Gemm gemms[kGemms];
  HalfRows input;
  IntermediateRows intermediate;
  int stages;  // this and the next are the launcher's to fill in
  int stage_token_bytes;

  FP8MOE_HOST_DEVICE bool reads_intermediate(int gemm) const { return gemm == 1 && intermediate.data; }
  FP8MOE_HOST_DEVICE Scalar input_type(int gemm) const { return reads_intermediate(gemm) ? Scalar::kBf16 : input.type; }
};

// GEMMs with different decoders get a launch each.
void launch_layer(const LayerParams& params, int device, Stream stream);

// Each decoder's is compiled in its own file of kernels/.
template <class Decoder>
void launch_layer_kernel(LayerParams params, int device, Stream stream);

}  // namespace fp8moe::sm90::weight_only
