// Exposes the W4A8 kernels' tables, order of K and workspace.
#pragma once

#include <pybind11/pybind11.h>

#include "sm90/w4a8/decoder.h"
#include "sm90/w4a8/workspace.h"

namespace fp8moe::sm90::w4a8 {

inline void bind_w4a8(pybind11::module_ module) {
  module.attr("TILE_ROWS") = kMostTileRows;
  module.attr("GAIN") = Decoder::gain_exponent(Scalar::kBf16) - Decoder::kHeadroom;
  module.def(
      "look_up", +[](uint32_t word, int half, int stored_scale) {
        const uint64_t table = Decoder::table(stored_scale);
        return Codes::look_up(word, half, table, table >> 32);
      });
  module.def("order_of", &Codes::order_of);
  module.def("word_of_step", &word_of_step);
  module.def("token_offset", &token_offset);
  module.def("scale_index", &scale_index);
  module.def(
      "scale_rows", +[](int experts, int64_t rows) {
        return Workspace({experts, 128, 128, 128, rows, 1}, nullptr).intermediate.scale_rows;
      });
}

}  // namespace fp8moe::sm90::w4a8
