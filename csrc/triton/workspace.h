// Where a call of the Triton back end keeps its scratch.
#pragma once

#include "common/workspace.h"
#include "triton/arguments.h"

namespace fp8moe::triton {

class Workspace : public CommonWorkspace {
 public:
  Workspace(const CallShape& shape, void* base) : CommonWorkspace(shape, base, kMinTileRows, kGemms * kMaxPrograms) {
    partials = take<float>(shape.splits_k ? kMaxPrograms * kMinTileRows * kTileColumns : 0);
    input = take_quantized(shape.converts_input ? shape.tokens : 0, shape.input_width);
    intermediate = take_quantized(shape.intermediate_size > 0 ? shape.rows() : 0, shape.intermediate_size);
    // The staged values are quantized before the second GEMM starts, so its results can take their place.
    const int staged_width = shape.stages_intermediate ? round_up(shape.intermediate_size, kLaneValues) : 0;
    const int expert_output_width = shape.routes ? round_up(shape.output_width, kLaneValues) : 0;
    void* const halves = take<uint16_t>(shape.rows() * std::max(staged_width, expert_output_width));
    staged = {halves, staged_width, staged_width, Scalar::kBf16};
    expert_outputs = {halves, expert_output_width, expert_output_width, Scalar::kBf16};
  }

  float* partials;
  BlockScaledRows input;
  BlockScaledRows intermediate;
  HalfRows staged;
  HalfRows expert_outputs;

 private:
  // With room for any format: none has more than a byte a value, or more than 8 bytes of scales a group.
  BlockScaledRows take_quantized(int64_t rows, int values) {
    const int width = round_up(values, kGroup);
    return {take<uint8_t>(rows * width), take<uint8_t>(rows * (width / kGroup) * 8), take<float>(rows), width};
  }
};

}  // namespace fp8moe::triton
