// Both GEMMs of a layer as one persistent kernel. All warps load and multiply: an A100 cannot move registers from warps
// that only load to those that need them.
#pragma once

#include "common/launch.cuh"
#include "sm80/epilogue.cuh"
#include "sm80/mainloop.cuh"

namespace fp8moe::sm80 {

struct alignas(128) Header {
  Work work[2];
  Schedule schedule;
};
static_assert(sizeof(Header) == kHeaderBytes);

template <class Decoder, class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kCtasPerSm) layer_kernel(const __grid_constant__ LayerParams params) {
  extern __shared__ Header header[];
  const Plan& plan = params.plan;
  const uint32_t first_stage = ptx::shared_address(header + 1);
  const bool is_leader = threadIdx.x == 0;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  int* const tickets = plan.counters + kTicketCounters + (params.schedule.gemms[0].slabs == 0);

  int ticket = ptx::take_ticket_if(is_leader, tickets);
  if (is_leader) header->schedule = Schedule(params.schedule, plan.tile_rows, *plan.tile_count, *plan.most_rows);
  // Its barrier also frees the stages.
  const auto fetch = [&](Work& work) {
    if (is_leader) work = header->schedule.work(ticket, plan.bands);
    CtaBarrier::sync();
  };

  Loader<Decoder, Tile> loader;
  bool is_fetched = false, is_started = false;
  for (int turn = 0;; turn ^= 1) {
    Work &work = header->work[turn], &next = header->work[turn ^ 1];
    if (!is_fetched) fetch(work);
    if (work.gemm == kGemms) return;
    if (!is_started) loader.start(params, work, first_stage);
    if (work.looks_ahead) ticket = ptx::take_ticket_if(is_leader, tickets);

    const auto own_share = [&] {
      WarpShare share = WarpShare::of<Tile>(work, warp);
      if (work.first_slab + share.slab >= params.schedule.gemms[work.gemm].slabs) share.tokens = 0;
      return share;
    };
    Epilogue<Decoder, Tile>::prefetch(params, work, own_share());
    Sums<Tile> sums = {};
    multiply_item(params, work, own_share(), loader, first_stage, sums, typename Tile::BlockCounts{});
    if (!work.looks_ahead) ticket = ptx::take_ticket_if(is_leader, tickets);

    const WarpShare share = own_share();
    const Epilogue<Decoder, Tile> epilogue(params, work, share);
    if constexpr (Tile::kWarpSlabs == 1) {
      if (work.log2_parts > 0) join_parts(work, share, reinterpret_cast<float4*>(header + 1), sums);
    }
    if constexpr (Tile::kCtasPerSm == 1) {
      // No other CTA hides the next item's first loads, so this one's epilogue must, unless they might wait for it.
      is_fetched = work.looks_ahead;
      if (is_fetched) fetch(next);
      is_started = is_fetched && next.gemm == work.gemm;
      if (is_started) loader.start(params, next, first_stage);
    }
    if (share.part == 0) epilogue.store(params, work, share, sums);
    if (work.gemm == 0) {
      CtaBarrier::sync();
      if (threadIdx.x == kThreads - 1) ptx::increment_release(plan.counters + kReadyCounters + work.token_tile);
    }
  }
}

template <class Decoder>
void launch_layer_kernel(const LayerParams& params, bool is_wide, Stream stream) {
  const auto launch_tile = [&]<class Tile>(Tile) {
    const auto kernel = layer_kernel<Decoder, Tile>;
    // Always the same limit, or a call on another thread could lower it before this launch.
    int device;
    check_cuda(cudaGetDevice(&device));
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, describe_gpu(device).shared_bytes));
    launch<Overlap::kNone>(kernel, params.schedule.ctas, kThreads, params.ring.shared_bytes(), stream, params);
  };
  if constexpr (kHasWideTile<Decoder>) {
    if (is_wide) return launch_tile(Wide{});
  }
  launch_tile(Narrow{});
}

}  // namespace fp8moe::sm80
