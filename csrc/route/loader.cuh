// Reads a thread's logits or biases. Loading and decoding are apart, so that every load is in flight before any wait.
#pragma once

#include "common/convert.cuh"
#include "route/arguments.h"

namespace fp8moe::route {

// Value i of a thread is that of expert threadIdx.x + i * kThreads.
template <class Tile>
class Loader {
 public:
  FP8MOE_DEVICE void load(const ExpertValues& source, int64_t row_start, int experts) {
    type_ = source.type;
    const int64_t first = row_start + threadIdx.x * source.stride, step = Tile::kThreads * source.stride;
    if (type_ == Scalar::kFp32) {
      load_bits(static_cast<const uint32_t*>(source.data) + first, step, experts);
    } else {
      load_bits(static_cast<const uint16_t*>(source.data) + first, step, experts);
    }
  }

  // Past the last expert the values are NaN.
  FP8MOE_DEVICE void decode(float (&values)[Tile::kValues]) const {
    const int shift = type_ == Scalar::kBf16 ? 16 : 0;
#pragma unroll
    for (int i = 0; i < Tile::kValues; ++i) {
      values[i] = type_ == Scalar::kFp16 ? unpack_pair<Scalar::kFp16>(bits_[i]).x : __uint_as_float(bits_[i] << shift);
    }
  }

 private:
  static constexpr uint32_t kNanOfEveryType = ~0u;

  template <class Bits>
  FP8MOE_DEVICE void load_bits(const Bits* next, int64_t step, int experts) {
#pragma unroll
    for (int i = 0; i < Tile::kValues; ++i, next += step) {
      bits_[i] = int(threadIdx.x) + i * Tile::kThreads < experts ? *next : kNanOfEveryType;
    }
  }

  Scalar type_;
  uint32_t bits_[Tile::kValues];
};

}  // namespace fp8moe::route
