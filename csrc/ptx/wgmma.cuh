// Hopper's warpgroup instructions.
#pragma once

#include <cstdint>

#include "ptx/base.h"

namespace fp8moe::ptx {

template <int kRegisters>
FP8MOE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FP8MOE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Describes swizzled rows of 128 or 64 bytes in shared memory. `start` is their address in units of 16 bytes.
FP8MOE_DEVICE uint64_t matrix_descriptor(uint32_t start, int row_bytes) {
  constexpr uint32_t k128 = 1u << 30 | 8 * 128 / 16;  // the swizzle mode, and the stride between groups of 8 rows
  constexpr uint32_t k64 = 2u << 30 | 8 * 64 / 16;
  return uint64_t{row_bytes == 128 ? k128 : k64} << 32 | start;
}

// Every other group of 8 rows of such a matrix.
FP8MOE_DEVICE uint64_t every_other_group(uint64_t descriptor) {
  return descriptor + (descriptor & uint64_t{0x3fff} << 32);
}

FP8MOE_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

FP8MOE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most kPending committed groups are in flight.
template <int kPending = 0>
FP8MOE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across the neighbouring wgmma instructions.
template <int kCount>
FP8MOE_DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
FP8MOE_DEVICE void pin(uint32_t (&values)[kCount]) {
#pragma unroll
  for (uint32_t& value : values) asm volatile("" : "+r"(value)::"memory");
}

#define FP8MOE_REGISTERS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FP8MOE_REGISTERS_8(i) FP8MOE_REGISTERS_4(i), FP8MOE_REGISTERS_4(i + 4)
#define FP8MOE_REGISTERS_16(i) FP8MOE_REGISTERS_8(i), FP8MOE_REGISTERS_8(i + 8)
#define FP8MOE_REGISTERS_32(i) FP8MOE_REGISTERS_16(i), FP8MOE_REGISTERS_16(i + 16)
#define FP8MOE_REGISTERS_64(i) FP8MOE_REGISTERS_32(i), FP8MOE_REGISTERS_32(i + 32)

// d[64, 2 kCount] (+)= a[64, 32] b[2 kCount, 32]^T, on e4m3 operands in shared memory.
template <bool kAccumulate, int kCount>
FP8MOE_DEVICE void wgmma_e4m3(float (&d)[kCount], uint64_t a, uint64_t b) {
  if constexpr (kCount == 4) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 "
        "{%0, %1, %2, %3}, "
        "%4, %5, %6, 1, 1;"
        : FP8MOE_REGISTERS_4(0)
        : "l"(a), "l"(b), "n"(int{kAccumulate}));
  } else if constexpr (kCount == 8) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n16k32.f32.e4m3.e4m3 "
        "{%0, %1, %2, %3, %4, %5, %6, %7}, "
        "%8, %9, %10, 1, 1;"
        : FP8MOE_REGISTERS_8(0)
        : "l"(a), "l"(b), "n"(int{kAccumulate}));
  } else if constexpr (kCount == 16) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
        "%16, %17, %18, 1, 1;"
        : FP8MOE_REGISTERS_16(0)
        : "l"(a), "l"(b), "n"(int{kAccumulate}));
  } else if constexpr (kCount == 32) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "%32, %33, %34, 1, 1;"
        : FP8MOE_REGISTERS_32(0)
        : "l"(a), "l"(b), "n"(int{kAccumulate}));
  } else if constexpr (kCount == 64) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
        "%64, %65, %66, 1, 1;"
        : FP8MOE_REGISTERS_64(0)
        : "l"(a), "l"(b), "n"(int{kAccumulate}));
  } else if constexpr (kCount == 48) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n96k32.f32.e4m3.e4m3 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47}, "
        "%48, %49, %50, 1, 1;"
        : FP8MOE_REGISTERS_32(0), FP8MOE_REGISTERS_16(32)
        : "l"(a), "l"(b), "n"(int{kAccumulate}));
  } else if constexpr (kCount == 80) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n160k32.f32.e4m3.e4m3 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79}, "
        "%80, %81, %82, 1, 1;"
        : FP8MOE_REGISTERS_64(0), FP8MOE_REGISTERS_16(64)
        : "l"(a), "l"(b), "n"(int{kAccumulate}));
  } else {
    static_assert(kCount < 0, "no wgmma of this width is written out");
  }
}

}  // namespace fp8moe::ptx
