// Ordering between kernels, and between the CTAs of one kernel.
#pragma once

#include "ptx/base.h"

namespace fp8moe::ptx {

// Before Hopper these do nothing, as no kernel starts early.
FP8MOE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FP8MOE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Unlike atomicAdd, this is not aggregated over the warp, so nothing waits until the result is used.
FP8MOE_DEVICE int increment_relaxed_if(bool condition, int* counter) {
  int work_index = -1;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff; }"
               : "+r"(work_index)
               : "l"(counter), "r"(uint32_t{condition})
               : "memory");
  return work_index;
}

FP8MOE_DEVICE void increment_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// Gives the count before, or -1 where `condition` is false. After a branch around the atomic, ptxas would treat the
// warp as diverged for good, and keep wgmma's descriptors out of the uniform registers.
FP8MOE_DEVICE int increment_acquire_release_if(bool condition, int* counter) {
  int before = -1;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p atom.acq_rel.gpu.global.inc.u32 %0, [%1], 0x7fffffff; }"
               : "+r"(before)
               : "l"(counter), "r"(uint32_t{condition})
               : "memory");
  return before;
}

FP8MOE_DEVICE int load_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

}  // namespace fp8moe::ptx
