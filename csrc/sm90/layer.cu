// Both GEMMs of a layer as one persistent, warp-specialized kernel. Two warpgroups compute. In the third, two warps
// load tokens, one draws the work and loads weights, and one publishes results.
#include "common/launch.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/prefetch.cuh"
#include "sm90/token_loader.cuh"
#include "sm90/weight_loader.cuh"

namespace fp8moe::sm90 {
namespace {

constexpr int kMathRegisters = 224;
constexpr int kProducerRegisters = 56;

// Each item gets the smallest tile that holds its rows.
template <bool kFine>
FP8MOE_DEVICE void compute(const LayerParams& params, int warpgroup, Shared& shared) {
  if (warpgroup == 1) WideTile{warpgroup}.end_turn();  // gives the other one the first turn
  Cursor<kStages> stage;
  for (Cursor<kSlots> cursor;; cursor.advance()) {
    cursor.wait_this_lap(shared.slot_full);
    const Slot& slot = shared.slots[cursor.index()];
    const int gemm = warp_uniform(slot.work.gemm), rows = warp_uniform(slot.work.rows);
    if (gemm == kGemms) break;

    const auto run = [&]<class Tile>(const Tile& tile) {
      Sums<Tile> sums = {};
      if constexpr (kFine) {
        sum_over_k<FineScales>(tile, params.gemms[gemm].weights, slot.work, shared, stage, sums);
      } else {
        sum_over_k<CoarseScales>(tile, params.gemms[gemm].weights, slot.work, shared, stage, sums);
      }
      finish_tile<Tile>(params, slot, sums, shared);
    };
    if constexpr (kFine) {
      rows <= 16 ? run(NarrowTile<16>{warpgroup}) : run(NarrowTile<kNarrowRows>{warpgroup});
    } else if (rows <= 8) {
      run(NarrowTile<8>{warpgroup});
    } else if (rows <= 16) {
      run(NarrowTile<16>{warpgroup});
    } else if (rows <= 32) {
      run(NarrowTile<32>{warpgroup});
    } else if (rows <= kNarrowRows) {
      run(NarrowTile<kNarrowRows>{warpgroup});
    } else {
      run(WideTile{warpgroup});
    }
    shared.slot_done[cursor.index()].arrive();
  }
  if (warpgroup == 0) WideTile{warpgroup}.wait_for_turn();  // leaves no barrier half complete
}

// One thread announces finished items of the first GEMM. The release waits for their stores to reach L2, which would
// otherwise stall the math warps.
FP8MOE_DEVICE void publish_results(const LayerParams& params, Shared& shared) {
  for (Cursor<kSlots> slot;; slot.advance()) {
    slot.wait_this_lap(shared.slot_full);
    const Work& work = shared.slots[slot.index()].work;
    if (work.gemm == kGemms) return;
    slot.wait_this_lap(shared.slot_done);
    if (work.gemm == 0) ptx::increment_release(params.plan.counters + kReadyCounters + work.token_tile);
    shared.slot_empty[slot.index()].arrive();
  }
}

template <bool kFine>
__global__ void __launch_bounds__(kThreads, 1) layer_kernel(const __grid_constant__ LayerParams params) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  if (threadIdx.x == 32 && params.prefetch.weights) prefetch_weights(params.prefetch);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();  // only now, because the combine reads the plan before its own wait

  const int warpgroup = warp_uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup < kMathThreads / kWarpgroupThreads) {
    ptx::grow_registers<kMathRegisters>();
    compute<kFine>(params, warpgroup, shared);
  } else {
    ptx::shrink_registers<kProducerRegisters>();
    const int thread = threadIdx.x - kMathThreads;
    const int warp = warp_uniform(thread / 32);
    if (warp < kTokenThreads / 32) {
      load_tokens(params, thread, shared);
    } else if (warp == kTokenThreads / 32) {
      load_weights<kFine>(params, shared);
    } else if (thread == kTokenThreads + 32) {
      publish_results(params, shared);
    }
  }
}

}  // namespace

void launch_layer(LayerParams params, int device, Stream stream) {
  const auto kernel = params.fine_scales ? layer_kernel<true> : layer_kernel<false>;
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount, device);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  params.schedule.ctas = multiprocessors;
  params.prefetch.spacing = params.prefetch.expert_bytes / multiprocessors / kBlockK * kBlockK;
  launch<Overlap::kEarly>(kernel, multiprocessors, kThreads, sizeof(Shared), stream, params);
}

}  // namespace fp8moe::sm90
