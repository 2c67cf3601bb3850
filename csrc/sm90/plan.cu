// The planning kernel, which here quantizes the tokens meanwhile.
#include "plan/plan.cuh"
#include "quant/rows.cuh"
#include "sm90/arguments.h"

namespace fp8moe::sm90 {
namespace {

constexpr int kPlanWarps = kPlanThreads / 32;

struct QuantizeJob {
  QuantizeRowsParams params;

  int64_t blocks() const { return ceil_div(int64_t{params.rows} * spans_per_row(params), kPlanWarps); }

  FP8MOE_DEVICE void run(uint32_t block) const {
    quantize_span(params, int64_t{block} * kPlanWarps + threadIdx.x / 32);
  }
};

}  // namespace

void launch_plan(const SortParams& sort, const QuantizeRowsParams& quantize, Stream stream) {
  launch_planner<Overlap::kEarly>(sort, QuantizeJob{quantize}, stream);
}

void launch_plan(const CountParams& count, const QuantizeRowsParams& quantize, Stream stream) {
  launch_planner<Overlap::kEarly>(count, QuantizeJob{quantize}, stream);
}

}  // namespace fp8moe::sm90
