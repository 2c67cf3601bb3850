// Arguments and launchers of sm80's weight-only kernels (W8A16, W4A16).
#pragma once

#include "common/params.h"
#include "sm80/schedule.h"

namespace fp8moe::sm80 {

struct Gemm {
  Weights weights;
  HalfRows input;
  HalfRows output;
  const int* gather;          // optional: the input row that each sorted row reads
  const float* input_weight;  // optional: a factor for each sorted row
};

// Indices into Plan::counters.
constexpr int kWorkCounters = 0;    // by the first GEMM of the launch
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

Gpu describe_gpu(int device);
void launch_plan(const SortParams& sort, const SideJobs& jobs, Stream stream);
void launch_plan(const CountParams& count, const SideJobs& jobs, Stream stream);
// Fills in the CTAs. GEMMs with different decoders get a launch each.
void launch_layer(const LayerParams& params, TileId tile, const Gpu& gpu, Stream stream);

// Each decoder's is compiled in its own file of kernels/.
template <class Decoder>
void launch_layer_kernel(LayerParams params, TileId tile, const Gpu& gpu, Stream stream);

}  // namespace fp8moe::sm80
