// wgmma with its 64-row side in registers.
#pragma once

#include "ptx/wgmma.cuh"

namespace fp8moe::ptx {

constexpr int kMostWgmmaColumns = 160;

#define FP8MOE_ACCUM_8 "%0, %1, %2, %3"
#define FP8MOE_ACCUM_16 FP8MOE_ACCUM_8 ", %4, %5, %6, %7"
#define FP8MOE_ACCUM_32 FP8MOE_ACCUM_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FP8MOE_ACCUM_48 FP8MOE_ACCUM_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FP8MOE_ACCUM_64 FP8MOE_ACCUM_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FP8MOE_ACCUM_80 FP8MOE_ACCUM_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FP8MOE_ACCUM_96 FP8MOE_ACCUM_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FP8MOE_ACCUM_112 FP8MOE_ACCUM_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FP8MOE_ACCUM_128 FP8MOE_ACCUM_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FP8MOE_ACCUM_144 FP8MOE_ACCUM_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FP8MOE_ACCUM_160 FP8MOE_ACCUM_144 ", %72, %73, %74, %75, %76, %77, %78, %79"

// Every width lists as many accumulators as the largest, so that the other operands keep their numbers.
#define FP8MOE_WGMMA(columns, operation, options)                                                 \
  if constexpr (kColumns == columns)                                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns operation " {" FP8MOE_ACCUM_##columns \
               "}, {%80, %81, %82, %83}, %84, %85, " options ";"                                  \
               : FP8MOE_BLOCKS_10(0), FP8MOE_BLOCKS_10(10)                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}))
#define FP8MOE_BLOCK(i) "+f"(d(i)[0]), "+f"(d(i)[1]), "+f"(d(i)[2]), "+f"(d(i)[3])
#define FP8MOE_BLOCKS_5(i) \
  FP8MOE_BLOCK(i), FP8MOE_BLOCK(i + 1), FP8MOE_BLOCK(i + 2), FP8MOE_BLOCK(i + 3), FP8MOE_BLOCK(i + 4)
#define FP8MOE_BLOCKS_10(i) FP8MOE_BLOCKS_5(i), FP8MOE_BLOCKS_5(i + 5)
#define FP8MOE_EVERY_WIDTH(...)                                                          \
  static_assert(kColumns == 8 || (kColumns % 16 == 0 && kColumns <= kMostWgmmaColumns)); \
  float unused[4] = {};                                                                  \
  const auto d = [&](int i) { return 8 * i < kColumns ? accum(i) : unused; };            \
  FP8MOE_WGMMA(8, __VA_ARGS__);                                                          \
  FP8MOE_WGMMA(16, __VA_ARGS__);                                                         \
  FP8MOE_WGMMA(32, __VA_ARGS__);                                                         \
  FP8MOE_WGMMA(48, __VA_ARGS__);                                                         \
  FP8MOE_WGMMA(64, __VA_ARGS__);                                                         \
  FP8MOE_WGMMA(80, __VA_ARGS__);                                                         \
  FP8MOE_WGMMA(96, __VA_ARGS__);                                                         \
  FP8MOE_WGMMA(112, __VA_ARGS__);                                                        \
  FP8MOE_WGMMA(128, __VA_ARGS__);                                                        \
  FP8MOE_WGMMA(144, __VA_ARGS__);                                                        \
  FP8MOE_WGMMA(160, __VA_ARGS__)

// d[64, kColumns] += a[64, 16] b[kColumns, 16]^T. `accum(i)` points to a thread's four accumulators of the i-th 8
// columns.
template <Scalar kType, int kColumns, class Accumulators>
FP8MOE_DEVICE void wgmma_half(Accumulators accum, const uint32_t (&a)[4], uint64_t b) {
  constexpr bool kAccumulate = true;
  if constexpr (kType == Scalar::kBf16) {
    FP8MOE_EVERY_WIDTH("k16.f32.bf16.bf16", "1, 1, 0");
  } else {
    FP8MOE_EVERY_WIDTH("k16.f32.f16.f16", "1, 1, 0");
  }
}

// d[64, kColumns] (+)= a[64, 32] b[kColumns, 32]^T, on e4m3 operands.
template <bool kAccumulate, int kColumns, class Accumulators>
FP8MOE_DEVICE void wgmma_e4m3(Accumulators accum, const uint32_t (&a)[4], uint64_t b) {
  FP8MOE_EVERY_WIDTH("k32.f32.e4m3.e4m3", "1, 1");
}

}  // namespace fp8moe::ptx
