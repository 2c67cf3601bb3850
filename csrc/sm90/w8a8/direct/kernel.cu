// Either GEMM of a small batch. One warpgroup computes, and each of the other warps fills a stage.
#include "common/launch.cuh"
#include "sm90/w8a8/direct/loader.cuh"
#include "sm90/w8a8/direct/math.cuh"

namespace fp8moe::sm90::w8a8 {
namespace {

__global__ void __launch_bounds__(kThreads, 2)
    direct_kernel(const __grid_constant__ DirectParams params, const __grid_constant__ ScheduleShape shape) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  if (threadIdx.x == kThreads - 1) {
    shared.init_barriers();
    shared.all_handed_over.arrive_expecting(((1 << shape.log2_cluster) - 1) * sizeof(shared.handed_over[0]));
    ptx::publish_barriers_to_cluster();
  }
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (shape.log2_cluster > 0) ptx::cluster_arrive();
  // The second GEMM starts only when the first is past this wait, so it can read the routing at once.
  shape.gemm == 0 ? ptx::wait_for_previous_kernel() : ptx::let_next_kernel_start();
  if (warp == 0) shared.teams.form(params);
  if (warp == 1 && blockIdx.x < shape.prefetching_ctas) prefetch_first_blocks(params, shape);
  __syncthreads();
  const Schedule schedule(shape, __shfl_sync(~0u, shared.teams.count, 0), blockIdx.x);
  if (shape.log2_cluster > 0) ptx::cluster_wait();

  if (warp < kMathThreads / 32) {
    compute(params, shape, schedule, shared);
  } else {
    fill_stage(params, shape, schedule, warp - kMathThreads / 32, shared);
  }
}

}  // namespace

void launch_direct(int gemm, const DirectParams& params, int multiprocessors, int device, Stream stream) {
  const ScheduleShape shape =
      choose_direct_schedule(gemm, params.weights.layout, params.routing.pairs, multiprocessors);
  allow_shared_bytes<direct_kernel>(sizeof(Shared), device);
  launch<Overlap::kEarly>(direct_kernel, Grid{shape.ctas(), 1 << shape.log2_cluster}, kThreads, sizeof(Shared), stream,
                          params, shape);
}

}  // namespace fp8moe::sm90::w8a8
