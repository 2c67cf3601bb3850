// Either GEMM of a small batch. All warps are alike, and meet only at the end of a tile.
#include "common/launch.cuh"
#include "sm90/weight_only/direct/math.cuh"

namespace fp8moe::sm90::weight_only {
namespace {

template <class Decoder, Scalar kType>
__global__ void __launch_bounds__(kDirectThreads, 2)
    direct_kernel(const __grid_constant__ DirectParams params, const __grid_constant__ direct::ScheduleShape shape) {
  extern __shared__ __align__(kChunkBytes) uint8_t dynamic_shared[];
  auto& shared = *reinterpret_cast<DirectShared<Decoder>*>(dynamic_shared);
  static_assert(2 * (sizeof(shared) + 1024) <= 228 * 1024, "an SM must hold a CTA of each GEMM");
  const int cluster = 1 << shape.log2_cluster, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (cluster > 1) {
    if (threadIdx.x == kDirectThreads - 1) {
      shared.cta_sums_landed.init(1);
      shared.cta_sums_landed.arrive_expecting((cluster - 1) * sizeof(shared.cta_sums[0]));
      ptx::publish_barriers_to_cluster();
    }
    ptx::cluster_arrive();
  }
  // The second GEMM starts only when the first is past this wait, so it can read the routing at once.
  shape.gemm == 0 ? ptx::wait_for_previous_kernel() : ptx::let_next_kernel_start();
  if (warp == 0) shared.teams.form(params.pairs);
  if (threadIdx.x == 32 && shape.gemm == 0 && cluster == 1) prefetch_first_tile<Decoder>(params, shape);
  __syncthreads();
  const int teams = __shfl_sync(~0u, shared.teams.count, 0);
  const direct::Schedule schedule(shape, teams, blockIdx.x);
  const Stretch stretch(shape, teams, blockIdx.x, warp);
  DirectRing<Decoder> ring({params, shape.gemm, schedule, stretch, shared.teams}, shape.gemm, shared.stages[warp]);
  if (cluster > 1) ptx::cluster_wait();

#pragma unroll 1
  for (int turn = 0; turn < schedule.tiles; ++turn) {
    const direct::Tile tile = schedule.tile(turn);
    Totals totals = {};
    Run run = stretch.first_run(tile);
#pragma unroll 1
    for (int left = stretch.blocks; left > 0; run = stretch.run_after(run.team, left)) {
      add_run<Decoder, kType>(params, shape.gemm, shared.teams, run, ring, totals);
      left -= run.end_chunk - run.first_chunk;
    }
    if (float2 sum = {}; join_totals(totals, turn, cluster, shared, sum))
      write_sums(params, shape.gemm, shared.teams, tile, sum);
  }
}

template <class Decoder, Scalar kType>
void launch_as(const DirectParams& params, const direct::ScheduleShape& shape, int device, Stream stream) {
  constexpr auto kKernel = direct_kernel<Decoder, kType>;
  allow_shared_bytes<kKernel>(sizeof(DirectShared<Decoder>), device);
  launch<Overlap::kEarly>(kKernel, Grid{shape.ctas(), 1 << shape.log2_cluster}, kDirectThreads,
                          sizeof(DirectShared<Decoder>), stream, params, shape);
}

}  // namespace

void launch_direct(int gemm, const DirectParams& params, int multiprocessors, int device, Stream stream) {
  const direct::ScheduleShape shape = choose_direct_schedule(gemm, params.order.slabs, params.order.chunks,
                                                             params.pairs.routing.pairs, multiprocessors);
  dequant::with_decoder(params.weights.decoder, [&]<class Decoder>(Decoder) {
    params.input.type == Scalar::kBf16 ? launch_as<Decoder, Scalar::kBf16>(params, shape, device, stream)
                                       : launch_as<Decoder, Scalar::kFp16>(params, shape, device, stream);
  });
}

}  // namespace fp8moe::sm90::weight_only
