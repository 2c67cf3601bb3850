// Stands in for the planning kernel.
#pragma once

#include <vector>

#include "common/raster_groups.h"

namespace fp8moe {

// The plan for rows that lie back to back.
inline std::vector<RasterGroup> plan_raster_groups(const std::vector<int>& counts, int tile_rows) {
  std::vector<RasterGroup> raster_groups;
  int first_row = 0;
  for (int expert = 0; expert < int(counts.size()); first_row += counts[expert++]) {
    const int first_tile = raster_groups.size();
    raster_groups.resize(first_tile + ceil_div(counts[expert], tile_rows));
    write_raster_groups({expert, first_row, counts[expert], first_tile}, tile_rows, raster_groups.data());
  }
  return raster_groups;
}

}  // namespace fp8moe
