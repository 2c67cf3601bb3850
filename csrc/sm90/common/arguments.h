// What the layer kernels of every Hopper family take, and the planning kernel's launchers.
#pragma once

#include "common/params.h"
#include "sm90/common/layout.h"
#include "sm90/common/schedule.h"

namespace fp8moe::sm90 {

// What is known of the weights in use before the plan is.
struct Prefetch {
  const uint8_t* weights;  // null when the call is too large to gain
  int64_t expert_bytes;
  int64_t spacing;  // between the CTAs' pieces
  Routing routing;
  const int* counts;  // if set, stands in for the ids
};

// What every family's LayerParams has. The first GEMM activates into the second one's input, and the second writes
// `output`.
struct CommonParams {
  Activation activation;
  StripRows output;
  int* strips_done;  // optional: the finished token tiles of each of the output's strips
  Plan plan;
  ScheduleShape schedule;
  float* partials;  // if K may be split: kPartialFloats for the second GEMM, and then the first's
  Prefetch prefetch;
};

// Indices into Plan::counters.
constexpr int kWorkCounter = 0;       // and the next, for a launch that has only the second GEMM
constexpr int kFinishedCounter = 32;  // of the first GEMM's tiles
constexpr int kSplitCounters = 64;    // one for each split tile of each GEMM
constexpr int kReadyCounters = kSplitCounters + kGemms * kMaxSplitItems;  // one for each token tile

constexpr int kPartialFloats = kSplitRows * kTileColumns;

void launch_plan(const SortParams& sort, const QuantizeRowsParams& quantize, Stream stream);
void launch_plan(const CountParams& count, const QuantizeRowsParams& quantize, Stream stream);
void launch_plan(const SortParams& sort, const DequantizeRowsParams& dequantize, Stream stream);
void launch_plan(const CountParams& count, const DequantizeRowsParams& dequantize, Stream stream);

}  // namespace fp8moe::sm90
