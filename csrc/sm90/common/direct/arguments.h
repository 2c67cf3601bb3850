// A layer on a few tokens is two launches, one for each GEMM, with no plan before them and no combine after.
#pragma once

#include "sm90/common/direct/schedule.h"

namespace fp8moe::sm90::direct {

constexpr int kMaxTokens = 4;
constexpr int kMaxPairs = 32;

struct Pairs {
  Routing routing;
  Array router_weights;  // data is null for the GEMM that does not apply them
  int tokens;
  Divisor top_k;
};

}  // namespace fp8moe::sm90::direct
