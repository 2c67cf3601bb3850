// Packed weights as the weight-only kernels take them, and what packs them.
#pragma once

#include "dequant/decoders.h"

namespace fp8moe::dequant {

struct GemmShape {
  int slabs;  // 0 for a GEMM that the launch lacks
  int chunks;
};

// Tables "by row" are [experts, slabs, 8 groups, 4 members].
struct Weights {
  const uint8_t* blocks;
  const void* row_scale;  // by row: e8m0 or float, as the decoder has it
  const float* bias;      // optional, by row
  int row_scale_groups;   // 1 where a slab's groups share their row scales, else 8
  int scale_period;       // float scales along K change only every this many spans: 1, 2 or 4
  DecoderId decoder;
  Records records;
};

struct Strided {
  const void* data;
  int64_t expert_stride, row_stride, column_stride;
};

constexpr int kMostPanelSlabs = 8;

// One piece of a matrix, for every expert.
struct PackParams {
  Strided codes;        // bytes
  Strided scales;       // floats or bytes, as the decoder has them
  Strided zero_points;  // optional: a byte for each scale
  int scale_height, scale_width;
  int experts, rows, columns;
  int first_row, gate_rows;
  int panel_slabs;
  GemmShape shape;
  uint8_t* blocks;        // zeroed
  uint8_t* row_exponent;  // by row, if the decoder has them
  uint8_t* records;       // zeroed, likewise
  int slab_records;
};

void launch_pack(const PackParams& params, DecoderId decoder, Stream stream);

}  // namespace fp8moe::dequant
