// The persistent dense kernel: two consumer warpgroups, two producer warps and two store warps.
#include "common/dispatch.h"
#include "common/launch.cuh"
#include "sm90/common/warp_roles.cuh"
#include "sm90/w8a8/dense/persistent/consumer.cuh"
#include "sm90/w8a8/dense/persistent/producer.cuh"
#include "sm90/w8a8/dense/persistent/store.cuh"

namespace fp8moe::sm90::w8a8::persistent {
namespace {

template <int kColumns>
__global__ void __launch_bounds__(kThreads, 1) persistent_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  auto& shared = *reinterpret_cast<Shared<kColumns>*>(dynamic_shared);
  const int warp = warp_uniform(threadIdx.x / 32);
  init_stages(Shared<kColumns>::kStages, warp, [&](int stage) {
    shared.init_stage(stage);
    ptx::publish_barriers_to_cluster();
  });
  __syncthreads();
  ptx::cluster_arrive();
  ptx::cluster_wait();

  if (warp < kConsumerWarps) {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<kColumns>(params, warp / 4, shared).run();
  } else {
    ptx::shrink_registers<producer_registers(kConsumerRegisters)>();
    // The staging kernel lets this one start once the weights may be read.
    if (warp == kConsumerWarps) return produce<WeightStream>(params, params.shape.shares_weights, shared);
    ptx::wait_for_previous_kernel();
    if (warp == kConsumerWarps + 1) return produce<TokenStream>(params, !params.shape.shares_weights, shared);
    run_store_warps(params, threadIdx.x - kConsumerThreads - 32 * kProducerWarps, shared);
  }
}

}  // namespace

void launch_dense(const Params& params, int device, Stream stream) {
  with_first_to_hold<kTileWidths>(params.shape.tile_columns, [&]<int kColumns>() {
    static_assert(sizeof(Shared<kColumns>) <= 227 * 1024, "Hopper gives a CTA 227 KB");
    allow_shared_bytes<persistent_kernel<kColumns>>(sizeof(Shared<kColumns>), device);
    launch<Overlap::kEarly>(persistent_kernel<kColumns>, {2 * params.shape.pairs, 2}, kThreads,
                            sizeof(Shared<kColumns>), stream, params);
  });
}

}  // namespace fp8moe::sm90::w8a8::persistent
