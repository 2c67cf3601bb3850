// Arguments and launchers of the FP8 dense kernel.
#pragma once

#include "sm90/arguments.h"
#include "sm90/dense/schedule.h"

namespace fp8moe::sm90 {

struct DenseParams {
  DenseShape shape;
  Weights weights;
  TokenSource tokens;
  HiddenRows staged;  // for tiles that do not quantize their own tokens
  DenseOutput output;
  bool fine_scales;
};

ClusterRoom cluster_room(int device);
void launch_staging(const DenseParams& params, Stream stream);
void launch_dense(DenseParams params, int device, Stream stream);

}  // namespace fp8moe::sm90
