// What the CUDA kernels around the Triton GEMMs take.
#pragma once

#include "common/params.h"

namespace fp8moe::triton {

constexpr bool has_float_scales(Mainloop mainloop) { return traits_of(mainloop).scale_width == 0; }

constexpr int kTileColumns = kPanels * kPanelRows;
constexpr int kMaxPrograms = 512;

// Contiguous MXFP8 or NVFP4 rows with plain scales. `width` is whole groups, padded with zeros.
struct BlockScaledRows {
  uint8_t* codes;
  uint8_t* scales;
  float* factors;  // a further scale for each row
  int width;
};

struct BlockScaleParams {
  HalfRows input;
  Fp8Rows quantized;  // replaces `input` if it has data
  BlockScaledRows output;
  bool is_nvfp4;
  int rows;
  const int* counts;  // if set, only the first counts[e] of each `capacity` rows are read
  int capacity;
  const RasterGroup* raster_groups;  // if set, rows after the last group are not read
  const int* tile_count;
};

// At most one of the two has rows.
struct QuantizeJobs {
  QuantizeRowsParams groups;
  BlockScaleParams blocks;
};

void launch_plan(const SortParams& sort, const QuantizeJobs& jobs, Stream stream);
void launch_plan(const CountParams& count, const QuantizeJobs& jobs, Stream stream);
void launch_quantize(const QuantizeJobs& jobs, Stream stream);

}  // namespace fp8moe::triton
