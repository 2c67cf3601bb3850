// The host's part of a call of the Triton back end.
#pragma once

#include <pybind11/stl.h>

#include <map>
#include <string>
#include <vector>

#include "triton/tiles.h"
#include "triton/workspace.h"

namespace fp8moe::triton {

inline std::map<std::string, uintptr_t> region_starts(int experts, int width, int intermediate_size, int64_t tokens,
                                                      int top_k, bool stages_intermediate) {
  const Workspace space(
      {experts, width, intermediate_size, width, tokens, top_k, true, true, true, stages_intermediate}, nullptr);
  const auto at = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  return {{"partials", at(space.partials)},
          {"input", at(space.input.codes)},
          {"input_scales", at(space.input.scales)},
          {"input_factors", at(space.input.factors)},
          {"intermediate", at(space.intermediate.codes)},
          {"intermediate_scales", at(space.intermediate.scales)},
          {"intermediate_factors", at(space.intermediate.factors)},
          {"halves", at(space.expert_outputs.data)},
          {"end", space.bytes()}};
}

inline void bind_launch(pybind11::module_ module) {
  module.def("workspace", &region_starts);
  module.def("choose_tile", [](const std::vector<int64_t>& tiles, float mean_rows, int64_t most_rows) {
    return choose_tile_rows(tiles, mean_rows, most_rows);
  });
  module.attr("MAX_PROGRAMS") = kMaxPrograms;
}

}  // namespace fp8moe::triton
