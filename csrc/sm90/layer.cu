// Both GEMMs of a layer as one persistent, warp-specialized kernel.
#include "common/launch.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/producer.cuh"

namespace fp8moe::sm90 {
namespace {

constexpr int kMathRegisters = 224;
constexpr int kProducerRegisters = 56;

// Each item gets the smallest tile that holds its rows.
template <bool kFine>
FP8MOE_DEVICE void compute(const LayerParams& params, int warpgroup, Shared& shared) {
  Cursor<kStages> stage;
  for (Cursor<kSlots> cursor;; cursor.advance()) {
    cursor.wait_this_lap(shared.slot_full);
    const Slot& slot = shared.slots[cursor.index()];
    const int gemm = warp_uniform(slot.work.gemm), rows = warp_uniform(slot.work.rows);
    if (gemm == kGemms) return;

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
    arrive_as_warp(shared.slot_done[cursor.index()]);
  }
}

template <bool kFine>
__global__ void __launch_bounds__(kThreads, 1)
    layer_kernel(const __grid_constant__ LayerParams params, const int split_target) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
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
    if (warp_uniform(thread) < kTokenThreads) {
      load_tokens(params, thread, shared);
    } else if (thread == kTokenThreads) {
      load_weights<kFine>(params, split_target, shared);
    } else if (thread == kTokenThreads + 32) {
      publish_results(params, shared);
    }
  }
}

}  // namespace

void launch_layer(const LayerParams& params, int device, Stream stream) {
  const auto kernel = params.fine_scales ? layer_kernel<true> : layer_kernel<false>;
  int multiprocessors;
  check_cuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  const int split_target = params.partials ? std::min(multiprocessors, kMaxSplitItems) : 0;
  launch_early(kernel, multiprocessors, kThreads, sizeof(Shared), stream, params, split_target);
}

}  // namespace fp8moe::sm90
