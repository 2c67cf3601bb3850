// Integers that order as floats do, since a warp finds the largest of its integers in one instruction.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/math.h"

namespace fp8moe::route {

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

}  // namespace fp8moe::route
