// Arguments and launchers of the dense kernel.
#pragma once

#include "sm80/arguments.h"
#include "sm80/dense/schedule.h"

namespace fp8moe::sm80 {

struct DenseParams {
  DenseShape shape;
  DenseGrid grid;
  LayerParams layer;  // only its second GEMM is read
  DenseOutput output;
  float* partials;  // [splits, tokens, the output's width]
};

// Where CTAs share K, a second kernel adds their sums.
void launch_dense(const DenseParams& params, int device, Stream stream);

// Each decoder's is compiled in its own file of kernels/.
template <class Decoder>
void launch_dense_kernel(const DenseParams& params, int device, Stream stream);

}  // namespace fp8moe::sm80
