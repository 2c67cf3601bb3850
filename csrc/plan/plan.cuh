// A call's first kernel: a few blocks plan, and the rest do the back end's side job meanwhile.
#pragma once

#include "common/launch.cuh"
#include "plan/planners.cuh"
#include "ptx/grid.cuh"

namespace fp8moe {

template <Overlap kOverlap, class Planner, class SideJob>
__global__ void __launch_bounds__(kPlanThreads, 2)
    plan_kernel(const __grid_constant__ Planner planner, const __grid_constant__ SideJob side_job,
                const int planning_blocks) {
  if constexpr (kOverlap != Overlap::kNone) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();  // only now, because the GEMM kernel reads the routing before its own wait
  }
  if (blockIdx.x < planning_blocks) {
    planner.run();
  } else {
    side_job.run(blockIdx.x - planning_blocks);
  }
}

template <Overlap kOverlap, class Planner, class SideJob>
void launch_plan_kernel(const Planner& planner, const SideJob& side_job, Stream stream) {
  launch<kOverlap>(plan_kernel<kOverlap, Planner, SideJob>, {planner.blocks() + side_job.blocks()}, kPlanThreads, 0,
                   stream, planner, side_job, planner.blocks());
}

template <Overlap kOverlap, class SideJob>
void launch_planner(const SortParams& sort, const SideJob& side_job, Stream stream) {
  if (sort.routing.pairs <= WarpPlanner::kMaxPairs) {
    launch_plan_kernel<kOverlap>(WarpPlanner{sort}, side_job, stream);
  } else if (sort.routing.ids.type == Scalar::kInt32) {
    launch_plan_kernel<kOverlap>(SortPlanner<int>{sort}, side_job, stream);
  } else {
    launch_plan_kernel<kOverlap>(SortPlanner<int64_t>{sort}, side_job, stream);
  }
}

template <Overlap kOverlap, class SideJob>
void launch_planner(const CountParams& count, const SideJob& side_job, Stream stream) {
  launch_plan_kernel<kOverlap>(CountPlanner{count}, side_job, stream);
}

}  // namespace fp8moe
