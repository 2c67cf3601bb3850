// Both GEMMs of a layer as one persistent kernel. All warps load and multiply: an A100 cannot move registers from warps
// that only load to those that need them.
#pragma once

#include "common/launch.cuh"
#include "sm80/epilogue.cuh"
#include "sm80/mainloop.cuh"

namespace fp8moe::sm80 {

template <class Tile>
struct alignas(kHeaderBytes) Header {
  Work work[2];
  TileScheduler<Tile> scheduler;
};

template <class Decoder, class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kCtasPerSm) layer_kernel(const __grid_constant__ LayerParams params) {
  static_assert(sizeof(Header<Tile>) == kHeaderBytes);
  // Where no other CTA hides the next item's first loads, this item's epilogue must.
  constexpr bool kOverlapsItems = Tile::kCtasPerSm == 1;
  extern __shared__ __align__(kHeaderBytes) float4 memory[];
  Header<Tile>* const header = reinterpret_cast<Header<Tile>*>(memory);
  const Plan& plan = params.plan;
  const bool is_leader = threadIdx.x == 0;
  int* const work_counter = plan.counters + kWorkCounters + (params.schedule.gemms[0].slabs == 0);

  int work_index = ptx::increment_relaxed_if(is_leader, work_counter);
  if (threadIdx.x < plan.counter_count - kReadyCounters) ptx::prefetch_to_l1(plan.raster_groups + threadIdx.x);
  if (is_leader) header->scheduler = TileScheduler<Tile>(params.schedule, *plan.tile_count, *plan.most_rows);
  // Its barrier also frees the stages.
  const auto fetch = [&](Work& work) {
    if (is_leader) work = header->scheduler.work(params.schedule, work_index, plan.raster_groups);
    __syncthreads();
  };

  Producer<Decoder, Tile> producer(ptx::shared_address(header + 1));
  bool is_fetched = false, is_started = false;
  for (int turn = 0;; turn ^= kOverlapsItems) {
    Work &work = header->work[turn], &next = header->work[turn ^ 1];
    if (!is_fetched) fetch(work);
    if (work.gemm == kGemms) return;
    if (!is_started) producer.start(params, work);
    const auto looks_ahead = [&] { return kOverlapsItems && work.looks_ahead; };
    if (looks_ahead()) work_index = ptx::increment_relaxed_if(is_leader, work_counter);
    producer.wait_for_first_chunk();

    for (int round = 0;; ++round) {
      const auto own_share = [&] {
        const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so the compiler knows that the lanes agree
        WarpShare<Tile> share = WarpShare<Tile>::multiplied(work, warp, round);
        if (share.slab >= params.schedule.gemms[work.gemm].slabs) share.tokens = 0;
        return share;
      };
      Epilogue<Decoder, Tile> epilogue;
      epilogue.before_mainloop(params, work, own_share());
      Accumulators<Tile> accum = {};
      multiply_round(params, work, own_share(), producer, accum, typename Tile::BlockCounts{});
      const bool is_last = round == work.rounds - 1;
      if (!looks_ahead()) work_index = ptx::increment_relaxed_if(is_leader && is_last, work_counter);

      const WarpShare<Tile> share = own_share();
      if constexpr (Tile::kSplitsK) {
        if (work.log2_parts > 0) join_parts(work, share, reinterpret_cast<float4*>(header + 1), accum);
      }
      if constexpr (kOverlapsItems) {
        is_fetched = is_last && looks_ahead();
        if (is_fetched) fetch(next);
        is_started = is_fetched && next.gemm == work.gemm;  // or the loads might wait for this very item
        if (is_started) producer.start(params, next);
      }
      if (share.part == 0) epilogue.store(params, work, share, accum);
      if (is_last) break;
    }
    // After this barrier the results are all written, and `work` may be replaced.
    const int written_tile = work.gemm == 0 ? work.token_tile : -1;
    if (written_tile >= 0 || !kOverlapsItems) __syncthreads();
    if (written_tile >= 0 && threadIdx.x == kThreads - 1) {
      ptx::increment_release(plan.counters + kReadyCounters + written_tile);
    }
  }
}

template <class Decoder>
void launch_layer_kernel(LayerParams params, TileId tile, const Gpu& gpu, Stream stream) {
  with_tile(tile, [&]<class Tile>(Tile) {
    if constexpr (kHasWideTile<Decoder> || !std::is_same_v<Tile, Wide>) {
      const auto kernel = layer_kernel<Decoder, Tile>;
      constexpr int kSharedBytes = Pipeline<Decoder, Tile>::kSharedBytes;
      params.schedule.ctas = resident_ctas<Decoder, Tile>(gpu);
      allow_shared_bytes<layer_kernel<Decoder, Tile>>(kSharedBytes, gpu.device);
      launch<Overlap::kNone>(kernel, {params.schedule.ctas}, kThreads, kSharedBytes, stream, params);
    }
  });
}

}  // namespace fp8moe::sm80
