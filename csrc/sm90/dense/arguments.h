// Arguments and launchers of the FP8 dense kernel.
#pragma once

#include "sm90/arguments.h"
#include "sm90/dense/schedule.h"

namespace fp8moe::sm90 {

struct DenseParams {
  DenseShape shape;
  Weights weights;
  QuantizeRowsParams quantize;  // has no rows if the caller quantized
  Fp8Rows input;
  DenseOutput output;
  bool fine_scales;
};

ClusterRoom cluster_room(int device);
void launch_dense(DenseParams params, int multiprocessors, int device, Stream stream);

}  // namespace fp8moe::sm90
