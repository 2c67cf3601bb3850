// Between the CTAs of a cluster. Pointers name a place in this CTA's shared memory, and mean the same place in
// another's.
#pragma once

#include "ptx/barrier.cuh"

namespace fp8moe::ptx {

FP8MOE_DEVICE int cluster_rank() { return cuda::ptx::get_sreg_cluster_ctarank(); }

FP8MOE_DEVICE uint32_t address_in(int rank, const void* pointer) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Other CTAs may use this one's mbarriers after this, cluster_arrive, and their own cluster_wait.
FP8MOE_DEVICE void publish_barriers_to_cluster() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

FP8MOE_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

// For all threads of the cluster that have not exited.
FP8MOE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// After this, each CTA sees what the others wrote to their own shared memory. A releasing arrival would also wait for
// global memory.
FP8MOE_DEVICE void share_with_cluster() {
#if CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  cluster_arrive();
  cluster_wait();
}

FP8MOE_DEVICE float4 fetch_or_zero(bool condition, int rank, const float* source) {
  float4 values{};
  asm volatile(
      "{ .reg .pred p; .reg .u32 address; setp.ne.u32 p, %6, 0; @p mapa.shared::cluster.u32 address, %4, %5; "
      "@p ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [address]; }"
      : "+f"(values.x), "+f"(values.y), "+f"(values.z), "+f"(values.w)
      : "r"(shared_address(source)), "r"(rank), "r"(uint32_t{condition})
      : "memory");
  return values;
}

// `landed` must expect the bytes.
FP8MOE_DEVICE void send(int rank, float2* target, float2 values, Mbarrier& landed) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];"
               :
               : "r"(address_in(rank, target)), "r"(address_in(rank, &landed)), "f"(values.x), "f"(values.y)
               : "memory");
}

FP8MOE_DEVICE void send(int rank, int* target, int value, Mbarrier& landed) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.s32 [%0], %2, [%1];"
               :
               : "r"(address_in(rank, target)), "r"(address_in(rank, &landed)), "r"(value)
               : "memory");
}

// Orders no access to memory across the cluster, so it serves to free a stage for TMA.
FP8MOE_DEVICE void arrive_in_if(bool condition, int rank, Mbarrier& barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
               :
               : "r"(address_in(rank, &barrier)), "r"(uint32_t{condition})
               : "memory");
}

// copy_bulk into both CTAs of a pair.
FP8MOE_DEVICE void copy_bulk_to_pair(void* target, const void* source, uint32_t bytes, Mbarrier& landed,
                                     uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4, %5;"
      :
      : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(&landed)), "h"(uint16_t{3}),
        "l"(policy)
      : "memory");
}

}  // namespace fp8moe::ptx
