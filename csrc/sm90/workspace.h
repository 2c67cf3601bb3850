// Where a call on Hopper keeps its scratch.
#pragma once

#include "common/workspace.h"
#include "sm90/arguments.h"

namespace fp8moe::sm90 {

class Workspace : public CommonWorkspace {
 public:
  Workspace(const CallShape& shape, void* base) : CommonWorkspace(shape, base, kMinTileRows, kReadyCounters) {
    partials = shape.splits_k ? take<float>(kGemms * kPartialFloats) : nullptr;
    // A gathered token's scales lie together. Hidden rows are read in order, so there a group's scales do.
    input =
        take_fp8(shape.converts_input ? shape.tokens : 0, shape.input_width, ceil_div(shape.input_width, kGroup), 1);
    hidden = take_fp8(shape.rows(), shape.hidden_width, 1, shape.rows());
  }

  float* partials;
  Fp8Rows input;
  Fp8Rows hidden;

 private:
  Fp8Rows take_fp8(int64_t rows, int columns, uint32_t scale_row_stride, uint32_t scale_group_stride) {
    const int width = round_up(columns, kGroup);
    return {take<uint8_t>(rows * width),
            take<float>(rows * (width / kGroup)),
            scale_row_stride,
            scale_group_stride,
            uint32_t(width),
            width};
  }
};

}  // namespace fp8moe::sm90
