// A layer on a few tokens is two launches, one for each GEMM, with no plan before them and no combine after.
#pragma once

#include "sm90/arguments.h"
#include "sm90/direct/schedule.h"

namespace fp8moe::sm90::direct {

constexpr int kMaxTokens = 4;
constexpr int kMaxPairs = 32;

struct Pairs {
  Routing routing;
  Array router_weights;  // data is null for the GEMM that does not apply them
  int tokens;
  Divisor top_k;
};

// The first GEMM writes a row for each (token, slot) pair. The second reads them, and sums over the experts as it goes.
struct Params : Pairs {
  Weights weights;
  TokenSource input;
  HalfRows output;
  Activation activation;
  float output_scale;
};

void launch_gemm(int gemm, const Params& params, int multiprocessors, int device, Stream stream);

}  // namespace fp8moe::sm90::direct
