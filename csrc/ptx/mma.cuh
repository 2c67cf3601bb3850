// Warp-level matrix multiplication, and reading its operands from shared memory.
#pragma once

#include <cstdint>

#include "ptx/base.h"

namespace fp8moe::ptx {

// accum[16 x 8] += a[16 x 16] b[16 x 8]
template <Scalar kType>
FP8MOE_DEVICE void mma(float (&accum)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define FP8MOE_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == Scalar::kBf16) {
    FP8MOE_MMA("bf16");
  } else {
    FP8MOE_MMA("f16");
  }
#undef FP8MOE_MMA
}

// accum[16 x 8] += a[16 x 8] b[8 x 8]. Each operand's last 13 bits are ignored.
FP8MOE_DEVICE void mma_tf32(float (&accum)[4], const float (&a)[4], const float (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

// ldmatrix: lane 8m + r names row r of the m-th 8x8 matrix of 16-bit values.
FP8MOE_DEVICE void load_matrices(uint32_t row, uint32_t (&first)[2], uint32_t (&second)[2]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(first[0]), "=r"(first[1]), "=r"(second[0]), "=r"(second[1])
               : "r"(row));
}

FP8MOE_DEVICE void load_matrices(uint32_t row, uint32_t (&only)[2]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(only[0]), "=r"(only[1]) : "r"(row));
}

FP8MOE_DEVICE float load_shared_float(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
  return value;
}

// The vectors lie `stride` bytes apart.
template <int kWords>
FP8MOE_DEVICE void load_shared(uint32_t address, uint32_t (&words)[kWords], int stride = 16) {
  if constexpr (kWords == 2) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address));
  } else {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "r"(address + i / 4 * stride));
    }
  }
}

}  // namespace fp8moe::ptx
