// Arguments and launchers of Hopper's weight-only kernels (W8A16, W4A16). They take dequant/'s blocks, in panels of
// four slabs.
#pragma once

#include "dequant/arguments.h"
#include "sm90/common/arguments.h"

namespace fp8moe::sm90::weight_only {

using dequant::kChunk;
using dequant::kSlabRows;

constexpr int kPanelSlabs = kPanelRows / kSlabRows;
constexpr int kTileSlabs = kPanels * kPanelSlabs;
constexpr int kChunkBytes = 2 * kChunk;  // of a token

constexpr int kWeightOnlyRows = 160;  // of the largest tile, whose accumulators are all that registers hold

struct Tiling {
  static constexpr int kBlockDepth = kChunk;
  static constexpr int kRowGranule = 16;
  static constexpr bool kStagesEpilogue = false;
};

struct Gemm {
  dequant::Weights weights;
  dequant::BlockOrder order;
  const int* gather;          // optional: the input row that each sorted row reads
  const float* input_weight;  // optional: a factor for each sorted row
};

// What the first GEMM leaves for the second: for each chunk of columns, every token tile as wgmma reads it.
struct IntermediateRows {
  uint8_t* data;  // bf16 [chunks, rows, 64]; null when there is one GEMM
  int64_t rows;

  FP8MOE_HOST_DEVICE uint8_t* at(int chunk, int row) const { return data + (chunk * rows + row) * kChunkBytes; }
};

// The first GEMM activates into the second one's input. Either may run alone.
struct LayerParams {
  Gemm gemms[kGemms];
  Activation activation;
  HalfRows input;
  IntermediateRows intermediate;
  StripRows output;
  int* strips_done;  // optional: the finished token tiles of each of the output's strips
  Plan plan;
  ScheduleShape schedule;
  float* partials;  // [kGemms, kPartialFloats], if K may be split
  Prefetch prefetch;
  int stages;  // the launcher's to fill in

  FP8MOE_HOST_DEVICE bool reads_intermediate(int gemm) const { return gemm == 1 && intermediate.data; }
  FP8MOE_HOST_DEVICE Scalar input_type(int gemm) const { return reads_intermediate(gemm) ? Scalar::kBf16 : input.type; }
};

// GEMMs with different decoders get a launch each.
void launch_layer(const LayerParams& params, int device, Stream stream);

// Each decoder's is compiled in its own file of kernels/.
template <class Decoder>
void launch_layer_kernel(LayerParams params, int device, Stream stream);

}  // namespace fp8moe::sm90::weight_only
