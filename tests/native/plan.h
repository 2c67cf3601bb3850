// Stands in for the planning kernel.
#pragma once

#include <vector>

#include "common/bands.h"

namespace fp8moe {

// The plan for rows that lie back to back.
inline std::vector<Band> plan_bands(const std::vector<int>& counts, int tile_rows) {
  std::vector<Band> bands;
  int first_row = 0;
  for (int expert = 0; expert < int(counts.size()); first_row += counts[expert++]) {
    const int first_tile = bands.size();
    bands.resize(first_tile + ceil_div(counts[expert], tile_rows));
    write_bands({expert, first_row, counts[expert], first_tile}, tile_rows, bands.data());
  }
  return bands;
}

}  // namespace fp8moe
