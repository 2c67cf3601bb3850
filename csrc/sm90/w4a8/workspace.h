// Where a W4A8 call keeps its scratch.
#pragma once

#include "sm90/common/workspace.h"
#include "sm90/w4a8/strategy.h"

namespace fp8moe::sm90::w4a8 {

class Workspace : public LayerWorkspace {
 public:
  Workspace(const CallShape& shape, void* base) : LayerWorkspace(shape, base) {
    const int64_t sorted_rows = can_sort_input(shape) ? padded_row(shape.experts, shape.rows()) : 0;
    input = take_fp8(shape.tokens, shape.input_width, sorted_rows);
    sorted_input = {input.data, sorted_rows};
    padded_row_of_pair = take<int>(sorted_rows > 0 ? shape.rows() : 0);
    if (const int groups = ceil_div(shape.intermediate_size, kGroup); groups > 0) {
      intermediate.rows = shape.rows();
      intermediate.scale_rows = shape.rows() + std::min<int64_t>(shape.rows(), shape.experts) * kMostTileRows;
      intermediate.scale_rows = round_up(intermediate.scale_rows, kVectorFloats);
      intermediate.data = take<uint8_t>(groups * intermediate.rows * kGroup);
      intermediate.scale = take<float>(groups * intermediate.scale_rows);
    }
    take_results(shape, fp8_tiles_expert_outputs(shape));
  }

  Fp8Rows input;
  TiledCodes sorted_input;  // in place of the input's codes
  int* padded_row_of_pair;
  IntermediateRows intermediate{};
};

}  // namespace fp8moe::sm90::w4a8
