// Arguments and launcher of the persistent dense kernel.
#pragma once

#include "sm90/w8a8/arguments.h"
#include "sm90/w8a8/dense/persistent/schedule.h"

namespace fp8moe::sm90::w8a8::persistent {

struct Params {
  Shape shape;
  int tokens;
  Weights weights;  // with coarse scales
  IntermediateRows staged;
  DenseOutput output;

  FP8MOE_HOST_DEVICE bool has_column_terms() const { return weights.row_scale || output.bias.width; }
};

void launch_dense(const Params& params, int device, Stream stream);

}  // namespace fp8moe::sm90::w8a8::persistent
