// Bit operations, which the host can run too.
#pragma once

#include <type_traits>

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

// Byte i of the result is the one among these eight that nibble i of `indices` names. Each of those four is below 8.
FP8MOE_HOST_DEVICE constexpr uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t indices) {
#ifdef __CUDA_ARCH__
  if (!std::is_constant_evaluated()) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(indices));
    return low;
  }
#endif
  uint32_t selected = 0;
  for (int i = 0; i < 4; ++i) selected |= ((uint64_t{high} << 32 | low) >> 8 * (indices >> 4 * i & 7) & 0xff) << 8 * i;
  return selected;
}

// The bits of `chosen` where `mask` is set, and of `other` elsewhere. As above, it is one instruction.
FP8MOE_HOST_DEVICE constexpr uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t other) {
#ifdef __CUDA_ARCH__
  if (!std::is_constant_evaluated()) {
    asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(chosen) : "r"(other), "r"(mask));
    return chosen;
  }
#endif
  return (chosen & mask) | (other & ~mask);
}

// Decoding is bound by the logic unit, which gets every plain shift in a kernel whose epilogues are full of
// multiplications. These two run on the multiplier.

// A left shift that also flips the top bit if `word` is odd, or ptxas would know it for a shift.
template <int kBits>
FP8MOE_HOST_DEVICE constexpr uint32_t shift_and_flip(uint32_t word) {
  constexpr uint32_t kFactor = 1u << 31 | 1u << kBits;
#ifdef __CUDA_ARCH__
  if (!std::is_constant_evaluated()) {
    asm("mul.lo.u32 %0, %0, %1;" : "+r"(word) : "n"(kFactor));
    return word;
  }
#endif
  return word * kFactor;
}

// The low half of the result is the high half of `word`, which as fp16 must not be NaN.
FP8MOE_HOST_DEVICE uint32_t move_down(uint32_t word) {
#ifdef __CUDA_ARCH__
  asm("{ .reg .b16 low, high; .reg .b32 both; mov.b32 {low, high}, %0; mov.b32 both, {high, high}; mul.f16x2 %0, both, "
      "%1; }"
      : "+r"(word)
      : "r"(0x3c003c00));
  return word;
#else
  return word >> 16;
#endif
}

}  // namespace fp8moe::ptx
