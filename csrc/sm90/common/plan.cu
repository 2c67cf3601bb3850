// The planning kernel, which here brings the tokens meanwhile to the type that the layer kernel reads.
#include "plan/plan.cuh"
#include "quant/dequantize.cuh"
#include "quant/rows.cuh"
#include "sm90/common/arguments.h"

namespace fp8moe::sm90 {

using QuantizeJob = QuantizeRows<kPlanThreads / 32>;

void launch_plan(const SortParams& sort, const QuantizeRowsParams& quantize, Stream stream) {
  launch_planner<Overlap::kEarly>(sort, QuantizeJob{quantize}, stream);
}

void launch_plan(const CountParams& count, const QuantizeRowsParams& quantize, Stream stream) {
  launch_planner<Overlap::kEarly>(count, QuantizeJob{quantize}, stream);
}

using DequantizeJob = DequantizeRows<kPlanThreads>;

void launch_plan(const SortParams& sort, const DequantizeRowsParams& dequantize, Stream stream) {
  launch_planner<Overlap::kEarly>(sort, DequantizeJob{dequantize}, stream);
}

void launch_plan(const CountParams& count, const DequantizeRowsParams& dequantize, Stream stream) {
  launch_planner<Overlap::kEarly>(count, DequantizeJob{dequantize}, stream);
}

}  // namespace fp8moe::sm90
