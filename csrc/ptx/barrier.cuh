// Barriers within a CTA.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "ptx/base.h"

namespace fp8moe::ptx {

FP8MOE_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// threadIdx.x and blockIdx.x, read afresh. What is derived from them then cannot be hoisted out of a loop, where it
// would hold registers.
FP8MOE_DEVICE uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

FP8MOE_DEVICE uint32_t block_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

// True in one lane of a converged warp.
FP8MOE_DEVICE bool elect_one() {
  uint32_t is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

// With -DFP8MOE_BOUNDED_WAITS, a deadlock traps after a few seconds and does not hang the GPU.
template <class Condition>
FP8MOE_DEVICE void spin_until(Condition is_met) {
#ifdef FP8MOE_BOUNDED_WAITS
  const uint32_t start = clock64() >> 30;
  while (!is_met()) {
    if (uint32_t(clock64() >> 30) - start > 4) __trap();
  }
#else
  while (!is_met()) {
  }
#endif
}

struct Mbarrier {
  uint64_t state;

  FP8MOE_DEVICE void init(uint32_t arrivals) { cuda::ptx::mbarrier_init(&state, arrivals); }

  // An arrival does not wait for earlier reads of shared memory, so release a stage only after using what was read.
  FP8MOE_DEVICE void arrive() { cuda::ptx::mbarrier_arrive(&state); }

  FP8MOE_DEVICE void arrive(uint32_t count) { cuda::ptx::mbarrier_arrive(&state, count); }

  FP8MOE_DEVICE void expect(uint32_t bytes) {
    using namespace cuda::ptx;
    mbarrier_expect_tx(sem_relaxed, scope_cta, space_shared, &state, bytes);
  }

  FP8MOE_DEVICE void arrive_expecting(uint32_t bytes) {
    using namespace cuda::ptx;
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &state, bytes);
  }

  // Arrives when all of this thread's cp.async copies so far have landed.
  FP8MOE_DEVICE void arrive_after_copies() { cuda::ptx::cp_async_mbarrier_arrive_noinc(&state); }

  FP8MOE_DEVICE void wait(uint32_t parity) {
    spin_until([&] { return cuda::ptx::mbarrier_try_wait_parity(&state, parity); });
  }
};

// __syncthreads() requires that all threads reach the same instruction. This does not.
FP8MOE_DEVICE void sync_from_anywhere() { asm volatile("barrier.sync 0;" ::: "memory"); }

template <int kThreads>
FP8MOE_DEVICE void barrier_sync(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
FP8MOE_DEVICE void barrier_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kId, int kThreads>
struct NamedBarrier {
  static FP8MOE_DEVICE void sync() { barrier_sync<kThreads>(kId); }

  static FP8MOE_DEVICE bool sync_any(bool vote) {
    uint32_t any = vote;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
                 : "+r"(any)
                 : "n"(kId), "n"(kThreads)
                 : "memory");
    return any;
  }
};

}  // namespace fp8moe::ptx
