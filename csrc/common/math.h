// Integer helpers shared by host and device code.
#pragma once

#ifdef __CUDACC__
#define FP8MOE_HOST_DEVICE __host__ __device__ __forceinline__
#define FP8MOE_DEVICE __device__ __forceinline__
#else
#define FP8MOE_HOST_DEVICE inline
#endif

namespace fp8moe {

template <class T>
FP8MOE_HOST_DEVICE constexpr T ceil_div(T value, int divisor) {
  return value / divisor + (value % divisor > 0);
}

template <class T>
FP8MOE_HOST_DEVICE constexpr T round_up(T value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace fp8moe
