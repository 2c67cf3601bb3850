// Where a weight-only call on Hopper keeps its scratch.
#pragma once

#include "sm90/common/workspace.h"
#include "sm90/weight_only/strategy.h"

namespace fp8moe::sm90::weight_only {

class Workspace : public LayerWorkspace {
 public:
  Workspace(const CallShape& shape, void* base) : LayerWorkspace(shape, base) {
    input = take_bf16(shape.converts_input ? shape.tokens : 0, round_up(shape.input_width, kLaneValues));
    // bf16 whatever the tokens are, since a product of gate and up can leave fp16's range.
    if (shape.intermediate_size > 0)
      intermediate = {take<uint8_t>(shape.rows() * ceil_div(shape.intermediate_size, kChunk) * kChunkBytes),
                      shape.rows()};
    take_results(shape, tiles_expert_outputs(shape));
  }

  HalfRows input;
  IntermediateRows intermediate{};
};

}  // namespace fp8moe::sm90::weight_only
