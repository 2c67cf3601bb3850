// The weight-only small-batch kernel, which runs either GEMM. All warps are alike: each fills a pipeline of its own,
// multiplies its stretch of the blocks, and meets the others only at the end.
#include "common/launch.cuh"
#include "sm90/weight_only/small_batch/sums.cuh"

namespace fp8moe::sm90::weight_only {
namespace {

template <class Decoder, Scalar kType>
__global__ void __launch_bounds__(kSmallBatchThreads, 2)
    small_batch_kernel(const __grid_constant__ SmallBatchParams params,
                       const __grid_constant__ small_batch::ScheduleShape shape) {
  extern __shared__ __align__(kChunkBytes) uint8_t dynamic_shared[];
  auto& shared = *reinterpret_cast<SmallBatchShared<Decoder>*>(dynamic_shared);
  static_assert(2 * (sizeof(shared) + 1024) <= 228 * 1024, "an SM must hold a CTA of each GEMM");
  const int cluster = 1 << shape.log2_cluster, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (cluster > 1) {
    if (threadIdx.x == kSmallBatchThreads - 1)
      shared.cluster_sums.init(shape.log2_cluster, params.pairs.columns(shape.gemm));
    ptx::cluster_arrive();
  }
#pragma unroll
  for (int i = 0; i < sizeof(Sums) / sizeof(float4); i += kSmallBatchThreads)
    reinterpret_cast<float4*>(shared.sums)[i + threadIdx.x] = {};
  // The second GEMM starts only when the first is past this wait, so it can read the routing at once.
  shape.gemm == 0 ? ptx::wait_for_previous_kernel() : ptx::let_next_kernel_start();
  const int expert_groups = shared.expert_groups.form(params.pairs, shared.grouping, [&](uint32_t pair, int expert) {
    if (const int tile = shape.tile_to_prefetch(blockIdx.x, pair); tile >= 0)
      prefetch_first_tile<Decoder>(params, expert, tile);
  });
  const Share share(shape, expert_groups, blockIdx.x);
  const Stretch stretch = share.stretch(warp);
  WarpPipeline<Decoder> pipeline({params, shape.gemm, share, stretch, shared.expert_groups}, shape.gemm,
                                 shared.stages[warp]);
  ptx::let_next_kernel_start();  // any later, and SMs that finish early would get two of its CTAs, and others none
  Result result(params, shape, share, shared.expert_groups, threadIdx.x / kRowPairs);  // while the first blocks load
  if (cluster > 1) ptx::cluster_wait();
  if (shape.gemm == 1) pipeline.wait_for_first_gemm();

  Run run = stretch.first_run;
#pragma unroll 1
  for (int left = stretch.blocks; left > 0; run = share.run_after(run, left)) {
    add_run<Decoder, kType>(params, shape.gemm, shared.expert_groups, run, share.first_column(warp, run.index),
                            pipeline, shared.sums);
    left -= run.blocks();
  }
  __syncthreads();
#pragma unroll 1
  for (int done = 0;;) {
    result.finish(params, shape, share, shared);
    if ((done += kSmallBatchThreads / kRowPairs) >= share.results() * params.pairs.columns(shape.gemm)) break;
    __syncwarp();
    result = Result(params, shape, share, shared.expert_groups, done + threadIdx.x / kRowPairs);
  }
}

template <class Decoder, Scalar kType>
void launch_as(const SmallBatchParams& params, const small_batch::ScheduleShape& shape, int device, Stream stream) {
  constexpr auto kKernel = small_batch_kernel<Decoder, kType>;
  allow_shared_bytes<kKernel>(sizeof(SmallBatchShared<Decoder>), device);
  launch<Overlap::kEarly>(kKernel, Grid{shape.ctas(), 1 << shape.log2_cluster}, kSmallBatchThreads,
                          sizeof(SmallBatchShared<Decoder>), stream, params, shape);
}

}  // namespace

void launch_small_batch(int gemm, const SmallBatchParams& params, int multiprocessors, int device, Stream stream) {
  const small_batch::ScheduleShape shape = choose_small_batch_schedule(gemm, params.order.slabs, params.order.chunks,
                                                                       params.pairs.routing.pairs, multiprocessors);
  dequant::with_decoder(params.weights.decoder, [&]<class Decoder>(Decoder) {
    params.input.type == Scalar::kBf16 ? launch_as<Decoder, Scalar::kBf16>(params, shape, device, stream)
                                       : launch_as<Decoder, Scalar::kFp16>(params, shape, device, stream);
  });
}

}  // namespace fp8moe::sm90::weight_only
