// Bit operations, which the host can run too.
#pragma once

#include "ptx/base.h"

namespace fp8moe::ptx {

// One instruction, where the compiler would spend one on each constant.
FP8MOE_HOST_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t kept, uint32_t set) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(kept), "r"(set));
  return word;
#else
  return (word & kept) | set;
#endif
}

}  // namespace fp8moe::ptx
