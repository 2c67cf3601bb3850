// What the dense kernels of every back end share. They serve a `linear` call without a plan.
#pragma once

#include <algorithm>

#include "common/params.h"

namespace fp8moe {

struct DenseOutput {
  HalfRows rows;
  Bias bias;
};

// A field of ForcedDense that is not -1 overrides the schedule's own choice, as far as the call allows.
constexpr int forced_or(int64_t forced, int chosen, int least, int most) {
  return std::clamp<int64_t>(forced < 0 ? chosen : forced, least, most);
}

}  // namespace fp8moe
