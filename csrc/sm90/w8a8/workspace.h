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
    const int64_t sorted_rows = can_sort_input(shape) ? padded_row(shape.experts, shape.rows()) : 0;
    input = take_fp8(std::max(tokens, sorted_rows), shape.input_width);
    staged = {input.data, input.scale, std::max(tokens, sorted_rows)};
    padded_row_of_pair = take<int>(sorted_rows > 0 ? shape.rows() : 0);
    intermediate.rows = round_up(shape.rows(), kVectorFloats);
    intermediate.data = take<uint8_t>(intermediate.rows * intermediate_groups * kGroup);
    intermediate.scale = take<float>(intermediate.rows * intermediate_groups);
    take_results(shape, fp8_tiles_expert_outputs(shape));
  }

  Fp8Rows input;
  IntermediateRows staged;  // a dense kernel's tokens, or sorted ones, in the place of `input`
  int* padded_row_of_pair;
  IntermediateRows intermediate;
};

}  // namespace fp8moe::sm90::w8a8
