// Arguments and launchers of the weight-only kernels.
#pragma once

#include "params.h"
#include "sm80/schedule.h"

namespace fp8moe::sm80 {

// Tables "by row" are [experts, slabs, 8 groups, 4 members].
struct Weights {
  const uint8_t* blocks;
  const void* row_scale;  // by row: e8m0 for MX formats, else float
  const float* bias;      // optional, by row
  int row_scale_groups;   // 1 where a slab's groups share their row scales, else 8
  int scale_period;       // float scales along K change only every this many times 32 columns: 1, 2 or 4
  DecoderId decoder;
};

struct Gemm {
  Weights weights;
  HalfRows input;
  HalfRows output;
  const int* gather;          // optional: the input row that each sorted row reads
  const float* input_weight;  // optional: a factor for each sorted row
};

// Indices into Plan::counters.
constexpr int kTicketCounters = 0;  // by the first GEMM of the launch
constexpr int kReadyCounters = 32;  // one for each token tile

// The first GEMM activates into the second one's input. Either may run alone.
struct LayerParams {
  Gemm gemms[kGemms];
  Activation activation;
  Plan plan;
  ScheduleShape schedule;
};

// What the planning kernel does besides.
struct SideJobs {
  DequantizeRowsParams dequantize;
  // Weights that will be needed are brought into L2.
  const uint8_t* weights;  // null when the call is too large to gain
  int64_t expert_bytes;
  Routing routing;
  const int* counts;  // if set, stands in for the ids
};

struct Strided {
  const void* data;
  int64_t expert_stride, row_stride, column_stride;
};

// One piece of a matrix, for every expert.
struct PackParams {
  Strided codes;   // bytes
  Strided scales;  // floats or bytes, as the decoder has them
  int scale_height, scale_width;
  int experts, rows, columns;
  int first_row, gate_rows;
  int panel_slabs;
  GemmShape shape;
  uint8_t* blocks;        // zeroed
  uint8_t* row_exponent;  // MX only, by row
};

Gpu describe_gpu(int device);
void launch_plan(const SortParams& sort, const SideJobs& jobs, Stream stream);
void launch_plan(const CountParams& count, const SideJobs& jobs, Stream stream);
// Fills in the CTAs. GEMMs with different decoders get a launch each.
void launch_layer(const LayerParams& params, TileId tile, const Gpu& gpu, Stream stream);
void launch_pack(const PackParams& params, DecoderId decoder, Stream stream);

// Each decoder's is compiled in its own file of kernels/.
template <class Decoder>
void launch_layer_kernel(LayerParams params, TileId tile, const Gpu& gpu, Stream stream);

}  // namespace fp8moe::sm80
