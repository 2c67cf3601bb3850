// The planning kernel with this back end's side jobs.
#include "plan/plan.cuh"
#include "ptx/copy.cuh"
#include "quant/dequantize.cuh"
#include "sm80/arguments.h"

namespace fp8moe::sm80 {
namespace {

constexpr int kPrefetchBlocks = 96;
constexpr int kPrefetchBytes = 64 << 10;  // by each
constexpr int kLineBytes = 128;

struct PlanSideJob {
  SideJobs jobs;

  FP8MOE_HOST_DEVICE int prefetch_blocks() const { return jobs.weights ? kPrefetchBlocks : 0; }

  FP8MOE_HOST_DEVICE DequantizeRows<kPlanThreads> dequantize() const { return {jobs.dequantize}; }

  int64_t blocks() const { return prefetch_blocks() + dequantize().blocks(); }

  FP8MOE_DEVICE void run(int block) const {
    block < prefetch_blocks() ? prefetch(block) : dequantize().run(block - prefetch_blocks());
  }

  // Keeps DRAM busy until the layer kernel's own loads begin. Which piece of an expert hardly matters: all will be
  // read.
  FP8MOE_DEVICE void prefetch(int block) const {
    const int expert = some_expert_in_use(jobs.routing, jobs.counts, block);
    if (expert < 0) return;
    const int64_t start = jobs.expert_bytes / kLineBytes * block / kPrefetchBlocks * kLineBytes;
    const int bytes = min(jobs.expert_bytes - start, int64_t{kPrefetchBytes});
    for (int offset = threadIdx.x * kLineBytes; offset < bytes; offset += kPlanThreads * kLineBytes) {
      ptx::prefetch_line(jobs.weights + expert * jobs.expert_bytes + start + offset);
    }
  }
};

}  // namespace

void launch_plan(const SortParams& sort, const SideJobs& jobs, Stream stream) {
  launch_planner<Overlap::kNone>(sort, PlanSideJob{jobs}, stream);
}

void launch_plan(const CountParams& count, const SideJobs& jobs, Stream stream) {
  launch_planner<Overlap::kNone>(count, PlanSideJob{jobs}, stream);
}

}  // namespace fp8moe::sm80
