// What the small-batch kernels make of a finished sum.
#pragma once

#include "common/activation.cuh"
#include "common/convert.cuh"

namespace fp8moe::sm90::small_batch {

// Two rows' sums, activated in the first GEMM and scaled in the second. A gate and its up give only the first.
FP8MOE_DEVICE float2 finish_sums(const auto& params, int gemm, float2 sum) {
  float first[] = {sum.x}, second[] = {sum.y};
  if (gemm == 0) {
    activate(params.activation, first, second);
  } else {
    first[0] *= params.output_scale, second[0] *= params.output_scale;
  }
  return {first[0], second[0]};
}

FP8MOE_DEVICE uint32_t pack_for(const HalfRows& output, float2 values) {
  return output.type == Scalar::kBf16 ? pack_pair<Scalar::kBf16>(values.x, values.y)
                                      : pack_pair<Scalar::kFp16>(values.x, values.y);
}

}  // namespace fp8moe::sm90::small_batch
