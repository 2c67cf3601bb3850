// What the instructions' wrappers need, and so every layer above: function qualifiers, and element types.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FP8MOE_HOST_DEVICE __host__ __device__ __forceinline__
#define FP8MOE_DEVICE __device__ __forceinline__
#else
#define FP8MOE_HOST_DEVICE inline
#endif

namespace fp8moe {

enum class Scalar : int { kBf16, kFp16, kFp32, kInt32, kInt64 };

}  // namespace fp8moe
