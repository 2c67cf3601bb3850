// Both GEMMs of a layer as one persistent, warp-specialized kernel. Two warpgroups compute. In the third, two warps
// load tokens, one draws the work and loads weights, and one publishes results.
#include "common/launch.cuh"
#include "sm90/math.cuh"
#include "sm90/prefetch.cuh"
#include "sm90/publisher.cuh"
#include "sm90/token_loader.cuh"
#include "sm90/weight_loader.cuh"

namespace fp8moe::sm90 {
namespace {

constexpr int kMathRegisters = 224;
constexpr int kProducerRegisters = 56;

template <bool kFine>
__global__ void __launch_bounds__(kThreads, 1) layer_kernel(const __grid_constant__ LayerParams params) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  if (threadIdx.x == 32 && params.prefetch.weights) prefetch_weights(params.prefetch);
  if (threadIdx.x == 0) {
    shared.init_barriers();
    ptx::publish_barriers_to_cluster();
  }
  __syncthreads();
  if (params.schedule.cluster > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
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
    } else {
      publish_results(params, shared);
    }
  }
}

template <bool kFine>
void launch_as(const LayerParams& params, int device, Stream stream) {
  allow_shared_bytes<layer_kernel<kFine>>(sizeof(Shared), device);
  launch<Overlap::kEarly>(layer_kernel<kFine>, {params.schedule.ctas, params.schedule.cluster}, kThreads,
                          sizeof(Shared), stream, params);
}

}  // namespace

int count_multiprocessors(int device) { return device_attribute(cudaDevAttrMultiProcessorCount, device); }

void launch_layer(const LayerParams& params, int device, Stream stream) {
  params.fine_scales ? launch_as<true>(params, device, stream) : launch_as<false>(params, device, stream);
}

}  // namespace fp8moe::sm90
