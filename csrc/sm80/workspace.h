// Where an sm80 call keeps its scratch.
#pragma once

#include "common/workspace.h"
#include "sm80/dense/arguments.h"

namespace fp8moe::sm80 {

class Workspace : public CommonWorkspace {
 public:
  Workspace(const CallShape& shape, void* base) : CommonWorkspace(shape, base, Narrow::kRows, kReadyCounters) {
    plan.most_rows = take<int>(1);
    input = take_bf16(shape.converts_input ? shape.tokens : 0, round_up(shape.input_width, kLaneValues));
    // bf16 whatever the tokens are, since a product of gate and up can leave fp16's range. A gated slab fills 16
    // columns.
    intermediate = take_bf16(shape.rows(), round_up(shape.intermediate_size, kSlabRows / 2));
    expert_outputs = take_bf16(shape.routes ? shape.rows() : 0, round_up(shape.output_width, kLaneValues));
    const bool has_partials = shape.may_be_dense() && shape.splits_k;
    partials = take<float>(has_partials ? partial_floats(shape.tokens, expert_outputs.width) : 0);
  }

  HalfRows input;
  HalfRows intermediate;
  HalfRows expert_outputs;
  float* partials;
};

}  // namespace fp8moe::sm80
