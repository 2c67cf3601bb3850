// The W8A8 small-batch kernel, which runs either GEMM. One warpgroup is the consumer, and writes the results. Each of
// the other warps is the producer of one stage.
#include "common/launch.cuh"
#include "sm90/w8a8/small_batch/consumer.cuh"
#include "sm90/w8a8/small_batch/producer.cuh"

namespace fp8moe::sm90::w8a8 {
namespace few_tokens {
namespace {

__global__ void __launch_bounds__(kThreads, 2)
    small_batch_kernel(const __grid_constant__ SmallBatchParams params, const __grid_constant__ ScheduleShape shape) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  if (threadIdx.x == kThreads - 1) {
    shared.init_barriers();
    shared.cluster_sums.init(shape.log2_cluster, params.columns(shape.gemm));
  }
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (shape.log2_cluster > 0) ptx::cluster_arrive();
  // The second GEMM starts only when the first is past this wait, so it can read the routing at once.
  shape.gemm == 0 ? ptx::wait_for_previous_kernel() : ptx::let_next_kernel_start();
  const int expert_groups = shared.expert_groups.form(params, shared.grouping, [&](uint32_t pair, int expert) {
    if (const int tile = shape.tile_to_prefetch(blockIdx.x, pair); tile >= 0)
      prefetch_first_blocks(params.weights, expert, tile);
  });
  const Schedule schedule(shape, expert_groups, blockIdx.x);
  if (shape.log2_cluster > 0) ptx::cluster_wait();

  if (warp < kConsumerThreads / 32) {
    consume(params, shape, schedule, shared);
  } else {
    fill_stage(params, shape, schedule, warp - kConsumerThreads / 32, shared);
  }
}

}  // namespace
}  // namespace few_tokens

void launch_small_batch(int gemm, const SmallBatchParams& params, int multiprocessors, int device, Stream stream) {
  using namespace few_tokens;
  const small_batch::ScheduleShape shape =
      choose_small_batch_schedule(gemm, params.weights.layout, params.routing.pairs, multiprocessors);
  allow_shared_bytes<small_batch_kernel>(sizeof(Shared), device);
  launch<Overlap::kEarly>(small_batch_kernel, Grid{shape.ctas(), 1 << shape.log2_cluster}, few_tokens::kThreads,
                          sizeof(Shared), stream, params, shape);
}

}  // namespace fp8moe::sm90::w8a8
