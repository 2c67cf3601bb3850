// Arguments and launchers of Hopper's W4A8 kernels: MXFP4 weights, decoded to e4m3 in registers, times FP8 tokens.
#pragma once

#include "sm90/w4a8/layout.h"

namespace fp8moe::sm90::w4a8 {

// Registers then just hold a tile's accumulators, half as many products, and the token scales.
constexpr int kMostTileRows = 112;

struct Tiling {
  static constexpr int kBlockDepth = kBlockK;
  static constexpr int kRowGranule = kTileGranule;
  static constexpr bool kStagesEpilogue = false;  // its staging area holds a whole tile, so it borrows no stage
  static constexpr bool kSplitsLastWave = false;
  static constexpr bool kPrefersTwoWaves = true;
  static constexpr int kMostSplitRows = kSplitTileRows;

  static constexpr int stages_for(int blocks, int /*rows*/) { return blocks; }
};

// Codes as TMA can load them: for each group of columns, every token tile as a stage holds it.
struct TiledCodes {
  uint8_t* data;  // [groups, rows, 128]; null when the call has none
  int64_t rows;

  FP8MOE_HOST_DEVICE uint8_t* codes(int group, int row) const { return data + (group * rows + row) * kGroup; }
};

// What the first GEMM leaves for the second.
struct IntermediateRows : TiledCodes {
  float* scale;  // [groups, scale_rows], in which every token tile has the largest one's length
  int64_t scale_rows;

  FP8MOE_HOST_DEVICE float* scales(int group, int token_tile, int tile_rows) const {
    return scale + group * scale_rows + int64_t{token_tile} * tile_rows;
  }
};

// The second GEMM may run alone.
struct LayerParams : CommonParams {
  Gemm gemms[kGemms];
  Fp8Rows input;            // in the order of layout.h
  TiledCodes sorted_input;  // if set, stands in for the input's codes, by padded_row
  IntermediateRows intermediate;
  int stages;  // the launcher's to fill in
};

// What makes LayerParams::input and sorted_input.
struct ArrangeRowsParams {
  QuantizeRowsParams rows;
  Fp8Rows quantized;  // if its data is set, stands in for the 16-bit input
  TiledCodes sorted;
  int* padded_row_of_pair;
};

void launch_plan(const SortParams& sort, const ArrangeRowsParams& arrange, Stream stream);
void launch_plan(const CountParams& count, const ArrangeRowsParams& arrange, Stream stream);
void launch_layer(LayerParams params, int device, Stream stream);

}  // namespace fp8moe::sm90::w4a8
