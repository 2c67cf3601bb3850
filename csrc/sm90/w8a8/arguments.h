// Arguments and launchers of Hopper's W8A8 kernels: FP8 weights times FP8 tokens.
#pragma once

#include "sm90/common/arguments.h"
#include "sm90/w8a8/layout.h"

namespace fp8moe::sm90::w8a8 {

struct Tiling {
  static constexpr int kBlockDepth = kBlockK;
  static constexpr int kRowGranule = 0;  // evening an expert's tiles gains at most 1% on an H100
  static constexpr bool kStagesEpilogue = true;
  static constexpr bool kSplitsLastWave = false;
  static constexpr bool kPrefersTwoWaves = false;  // the second costs more in joins than it gains
  static constexpr int kMostSplitRows = kWideRows;

  static constexpr int stages_for(int blocks, int /*rows*/) { return blocks; }
};

// Tables "by column" are [experts, tiles, 256], in the order of a tile's two panels.
struct Weights {
  const uint8_t* data;
  // Coarse: [experts, tiles, k_blocks, 4], of which the first two are the panels' scales.
  // Fine: [experts, scale_rows, k_blocks, 4], one for each 32 of K.
  const float* block_scale;
  const int* scale_row;    // fine only, by column
  const float* row_scale;  // optional, by column
  const float* bias;       // optional, by column
  WeightLayout layout;
  int scale_rows;

  // Without a bias or a half block.
  FP8MOE_HOST_DEVICE bool is_plain() const { return !bias && layout.matrix.depth % kBlockK == 0; }
};

struct TokenSource {
  HalfRows halves;
  Fp8Rows quantized;  // if its data is set, stands in for `halves`
};

// What the first GEMM leaves for the second, and the staging kernel for a GEMM: for each group of columns, every
// token tile as wgmma reads it.
struct IntermediateRows {
  uint8_t* data;  // [groups, rows, 128]
  float* scale;   // [groups, rows]
  int64_t rows;   // whole vectors of scales

  FP8MOE_HOST_DEVICE uint8_t* codes(int group, int row) const { return data + (group * rows + row) * kGroup; }
  FP8MOE_HOST_DEVICE float* scales(int group, int row) const { return scale + group * rows + row; }
};

struct StagingParams {
  TokenSource source;
  IntermediateRows staged;
  int tokens;
  Divisor groups;
  bool next_reads_early;    // the next kernel reads the call's operands before it waits for this one
  int* padded_row_of_pair;  // if set, each pair gets a copy of its token
  int top_k;
};

struct Gemm {
  Weights weights;
  const int* gather;          // optional: the input row that each sorted row reads
  const float* input_weight;  // optional: a factor for each sorted row
};

// The second GEMM may run alone.
struct LayerParams : CommonParams {
  Gemm gemms[kGemms];
  Fp8Rows input;
  IntermediateRows sorted_input;  // if set, stands in for the input, by padded_row
  IntermediateRows intermediate;
  bool fine_scales;

  FP8MOE_HOST_DEVICE bool gathers(const Work& work) const { return !work.prerequisites && !sorted_input.data; }
};

struct PackParams {
  const uint8_t* source;
  int64_t expert_stride, row_stride, column_stride;
  int experts, rows, depth;
  uint8_t* packed;
  int64_t packed_stride;
};

void launch_staging(const StagingParams& params, Stream stream);
void launch_plan(SortParams sort, const StagingParams& sorting, Stream stream);
void launch_layer(const LayerParams& params, int device, Stream stream);
void launch_pack(const PackParams& params, Stream stream);

}  // namespace fp8moe::sm90::w8a8
