// The planning kernel, which here quantizes the tokens meanwhile.
#include "plan/plan.cuh"
#include "quant/rows.cuh"
#include "sm90/arguments.h"

namespace fp8moe::sm90 {

using QuantizeJob = QuantizeRows<kPlanThreads / 32>;

void launch_plan(const SortParams& sort, const QuantizeRowsParams& quantize, Stream stream) {
  launch_planner<Overlap::kEarly>(sort, QuantizeJob{quantize}, stream);
}

void launch_plan(const CountParams& count, const QuantizeRowsParams& quantize, Stream stream) {
  launch_planner<Overlap::kEarly>(count, QuantizeJob{quantize}, stream);
}

}  // namespace fp8moe::sm90
