// A call's first kernel: a few blocks plan, and the rest quantize the tokens meanwhile.
#include "common/launch.cuh"
#include "plan/planners.cuh"
#include "ptx/grid.cuh"
#include "quant/rows.cuh"

namespace fp8moe {
namespace {

constexpr int kPlanWarps = kPlanThreads / 32;

template <class Planner>
__global__ void __launch_bounds__(kPlanThreads, 2)
    plan_kernel(const __grid_constant__ Planner planner, const __grid_constant__ QuantizeRowsParams quantize,
                const int planning_blocks) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // only now, because the GEMM kernel reads the routing before its own wait
  if (blockIdx.x < planning_blocks) {
    planner.run();
  } else {
    quantize_span(quantize, int64_t{blockIdx.x - planning_blocks} * kPlanWarps + threadIdx.x / 32);
  }
}

template <class Planner>
void launch_planner(const Planner& planner, const QuantizeRowsParams& quantize, Stream stream) {
  const int64_t blocks = planner.blocks() + ceil_div(int64_t{quantize.rows} * spans_per_row(quantize), kPlanWarps);
  launch_early(plan_kernel<Planner>, blocks, kPlanThreads, 0, stream, planner, quantize, planner.blocks());
}

}  // namespace

void launch_plan(const SortParams& sort, const QuantizeRowsParams& quantize, Stream stream) {
  if (sort.routing.ids.type == Scalar::kInt32) {
    launch_planner(SortPlanner<int>{sort}, quantize, stream);
  } else {
    launch_planner(SortPlanner<int64_t>{sort}, quantize, stream);
  }
}

void launch_plan(const CountParams& count, const QuantizeRowsParams& quantize, Stream stream) {
  launch_planner(CountPlanner{count}, quantize, stream);
}

}  // namespace fp8moe
