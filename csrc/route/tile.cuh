// How a CTA holds one token's experts: as keys, in a tile that it loads and reduces.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/convert.cuh"
#include "common/math.h"
#include "route/arguments.h"

namespace fp8moe::route {

// An integer that orders as a float does, since a warp finds the largest of its integers in one instruction.
using Key = int;

// It is its own inverse.
FP8MOE_HOST_DEVICE constexpr int flip_if_negative(int bits) { return bits ^ (bits >> 31 & INT32_MAX); }

constexpr Key kMasked = flip_if_negative(int(0xff800000));  // of -Inf: chosen only when nothing else is left
constexpr Key kExcluded = kMasked - 1;                      // never chosen

// NaN becomes -Inf, and +Inf the largest float.
FP8MOE_DEVICE float sanitized(float value) { return fminf(fmaxf(value, -INFINITY), FLT_MAX); }

// Adding zero makes -0 tie with +0.
FP8MOE_DEVICE Key key_of(float value) { return flip_if_negative(__float_as_int(value + 0.0f)); }
FP8MOE_DEVICE float value_of(Key key) { return __int_as_float(flip_if_negative(key)); }

constexpr int kKeyBatch = 8;  // loads from shared memory that are in flight together

FP8MOE_DEVICE uint32_t first_of_batch(int count) { return (1u << min(max(count, 0), kKeyBatch)) - 1; }

// How many of the first `count` keys beat the one at `index`. The earlier of two equal keys wins.
template <int kCapacity>
FP8MOE_DEVICE int rank_of(const Key (&keys)[kCapacity], int count, int index) {
  static_assert(kCapacity % kKeyBatch == 0);
  const Key own = keys[index];
  int rank = 0;
#pragma unroll 1
  for (const Key* batch = keys; count > 0; batch += kKeyBatch, count -= kKeyBatch, index -= kKeyBatch) {
    uint32_t above = 0, equal = 0;
#pragma unroll
    for (int i = 0; i < kKeyBatch; ++i) {
      above |= batch[i] > own ? 1 << i : 0;
      equal |= batch[i] == own ? 1 << i : 0;
    }
    rank += __popc((above & first_of_batch(count)) | (equal & first_of_batch(index)));
  }
  return rank;
}

template <int kValuesOfThread, int kWarpCount>
struct Tile {
  static constexpr int kValues = kValuesOfThread;
  static constexpr int kWarps = kWarpCount;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kExperts = kThreads * kValues;

  struct Shared {
    alignas(16) Key keys[kExperts + kKeyBatch];  // a batch may run past the last expert
    alignas(16) Key group_keys[kExperts];
    alignas(16) Key finalist_keys[kThreads];
    int finalists[kThreads];
    int chosen[32];
    float logits[kExperts];
    Key warp_maxima[kWarps];
    float warp_sums[kWarps];
  };
};

FP8MOE_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// From each warp's result to the CTA's, in a fixed order.
template <class T, int kWarps, class Combine>
FP8MOE_DEVICE T across_warps(T value, T (&of_warp)[kWarps], Combine combine) {
  if constexpr (kWarps > 1) {
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) value = combine(value, of_warp[warp]);
  }
  return value;
}

// Reads a thread's logits or biases. Loading and decoding are apart, so that every load is in flight before any wait.
// Value i of a thread is that of expert threadIdx.x + i * kThreads.
template <class Tile>
class Reader {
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

  // For float32 values that are the first of kLogitParts parts.
  FP8MOE_DEVICE void add_parts(const ExpertValues& source, int64_t row_start, int64_t part_stride, int experts) {
    Reader others[kLogitParts - 1];
    const uint32_t* first = static_cast<const uint32_t*>(source.data) + row_start + threadIdx.x * source.stride;
#pragma unroll
    for (Reader& other : others) other.load_bits(first += part_stride, Tile::kThreads * source.stride, experts);
#pragma unroll
    for (int i = 0; i < (kLogitParts - 1) * Tile::kValues; ++i) {
      uint32_t& sum = bits_[i % Tile::kValues];
      sum = __float_as_uint(__uint_as_float(sum) + __uint_as_float(others[i / Tile::kValues].bits_[i % Tile::kValues]));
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
