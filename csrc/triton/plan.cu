// The planning kernel, which here quantizes the tokens meanwhile. With no planner, it quantizes the intermediate
// values.
#include "plan/plan.cuh"
#include "triton/block_scale.cuh"

namespace fp8moe::triton {
namespace {

constexpr int kWarps = kPlanThreads / 32;

struct QuantizeJob {
  QuantizeRows<kWarps> groups;
  BlockScaleRows<kWarps> block_scaled;
  bool makes_groups;

  explicit QuantizeJob(const QuantizeJobs& jobs)
      : groups(jobs.groups), block_scaled(jobs.blocks), makes_groups(jobs.groups.rows > 0) {}

  int64_t blocks() const { return groups.blocks() + block_scaled.blocks(); }

  FP8MOE_DEVICE void run(int block) const { makes_groups ? groups.run(block) : block_scaled.run(block); }
};

struct NoPlanner {
  int blocks() const { return 0; }

  FP8MOE_DEVICE void run() const {}
};

}  // namespace

void launch_plan(const SortParams& sort, const QuantizeJobs& jobs, Stream stream) {
  launch_planner<Overlap::kEarlyIfAble>(sort, QuantizeJob(jobs), stream);
}

void launch_plan(const CountParams& count, const QuantizeJobs& jobs, Stream stream) {
  launch_planner<Overlap::kEarlyIfAble>(count, QuantizeJob(jobs), stream);
}

void launch_quantize(const QuantizeJobs& jobs, Stream stream) {
  launch_plan_kernel<Overlap::kEarlyIfAble>(NoPlanner{}, QuantizeJob(jobs), stream);
}

}  // namespace fp8moe::triton
