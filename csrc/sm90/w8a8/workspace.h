// Where a W8A8 call keeps its scratch.
#pragma once

#include "sm90/common/workspace.h"
#include "sm90/w8a8/strategy.h"

namespace fp8moe::sm90::w8a8 {

class Workspace : public LayerWorkspace {
 public:
  Workspace(const CallShape& shape, void* base) : LayerWorkspace(shape, base) {
    const int intermediate_groups = ceil_div(shape.intermediate_size, kGroup);
    const int64_t tokens = shape.may_be_dense()   ? round_up(shape.tokens, kVectorFloats)
                           : shape.converts_input ? shape.tokens
                                                  : 0;
    input = take_fp8(tokens, shape.input_width);
    staged = {input.data, input.scale, tokens};
    intermediate.rows = round_up(shape.rows(), kVectorFloats);
    intermediate.data = take<uint8_t>(intermediate.rows * intermediate_groups * kGroup);
    intermediate.scale = take<float>(intermediate.rows * intermediate_groups);
    take_results(shape, fp8_tiles_expert_outputs(shape));
  }

  Fp8Rows input;
  IntermediateRows staged;  // the dense kernel's tokens, in the place of `input`
  IntermediateRows intermediate;
};

}  // namespace fp8moe::sm90::w8a8
