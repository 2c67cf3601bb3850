// From a size known at run time to one of the sizes that were compiled.
#pragma once

#include <array>

#include "common/math.h"

namespace fp8moe {

// Calls `visit` with the first of kSizes to hold `size`, or else the last, as a template argument.
template <std::array kSizes, size_t kIndex = 0>
FP8MOE_HOST_DEVICE constexpr void with_first_to_hold(int size, auto visit) {
  constexpr int kSize = kSizes[kIndex];
  if constexpr (kIndex + 1 < kSizes.size()) {
    if (size > kSize) return with_first_to_hold<kSizes, kIndex + 1>(size, visit);
  }
  visit.template operator()<kSize>();
}

}  // namespace fp8moe
