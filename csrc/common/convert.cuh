// Conversions between float and the types that tensors hold.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/math.h"
#include "common/params.h"

namespace fp8moe {

constexpr int kWarpValues = 32 * kLaneValues;

// Two 16-bit values share a register, the first in the low half.
template <Scalar kType>
FP8MOE_DEVICE uint32_t pack_pair(float first, float second) {
  if constexpr (kType == Scalar::kBf16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <Scalar kType>
FP8MOE_DEVICE float2 unpack_pair(uint32_t pair) {
  if constexpr (kType == Scalar::kBf16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

template <Scalar kType>
using HalfPair = std::conditional_t<kType == Scalar::kBf16, __nv_bfloat162, __half2>;

template <Scalar kType>
FP8MOE_DEVICE HalfPair<kType> as_pair(uint32_t bits) {
  return reinterpret_cast<const HalfPair<kType>&>(bits);
}

FP8MOE_DEVICE uint32_t word_of(auto pair) { return reinterpret_cast<const uint32_t&>(pair); }

// One of a pair's values, twice. That choice is part of the instruction that reads it.
template <class Pair>
FP8MOE_DEVICE Pair twice(Pair pair, int half) {
  return half ? Pair{pair.y, pair.y} : Pair{pair.x, pair.x};
}

// Until it has waited for the kernel before it, a kernel that started early may find stale values in L1.
enum class From { kAnyCache, kL2 };

template <class T, From kFrom>
FP8MOE_DEVICE T load_element(const Array& array, int64_t index) {
  const T* element = static_cast<const T*>(array.data) + index;
  return kFrom == From::kL2 ? __ldcg(element) : *element;
}

template <From kFrom = From::kAnyCache>
FP8MOE_DEVICE float load_float(const Array& array, int64_t index) {
  if (array.type == Scalar::kFp32) return load_element<float, kFrom>(array, index);
  const uint32_t bits = load_element<uint16_t, kFrom>(array, index);
  return array.type == Scalar::kBf16 ? unpack_pair<Scalar::kBf16>(bits).x : unpack_pair<Scalar::kFp16>(bits).x;
}

FP8MOE_DEVICE float load_bias(const Bias& bias, int column) {
  return column < bias.width ? load_float(bias.values, column) : 0.0f;
}

template <From kFrom = From::kAnyCache>
FP8MOE_DEVICE int64_t load_integer(const Array& array, int64_t index) {
  return array.type == Scalar::kInt32 ? load_element<int, kFrom>(array, index)
                                      : load_element<int64_t, kFrom>(array, index);
}

}  // namespace fp8moe
