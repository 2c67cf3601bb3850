// The weight-only form of sm90/direct: a layer on a few tokens as two launches, with no plan and no combine.
#pragma once

#include "sm90/common/direct/arguments.h"
#include "sm90/weight_only/arguments.h"

namespace fp8moe::sm90::weight_only {

struct DirectParams {
  direct::Pairs pairs;
  dequant::Weights weights;
  dequant::BlockOrder order;
  HalfRows input;
  HalfRows output;
  Activation activation;
  float output_scale;
};

void launch_direct(int gemm, const DirectParams& params, int multiprocessors, int device, Stream stream);

}  // namespace fp8moe::sm90::weight_only
