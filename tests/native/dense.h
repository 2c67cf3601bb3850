// The dense kernels' schedules, as [first row, rows, first column tile, split, first block, end block] for each CTA.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "sm80/workspace.h"
#include "sm90/w8a8/dense/arguments.h"
#include "sm90/w8a8/dense/persistent/schedule.h"
#include "sm90/weight_only/dense/arguments.h"

namespace fp8moe {

using DenseItems = std::vector<std::array<int, 6>>;

inline ForcedDense forced_dense(const std::array<int, 4>& fields) {
  return {fields[0], fields[1], fields[2], fields[3]};
}

// With the tile's rows. `family` is "w8a8", "fine" or "weight_only".
inline std::optional<std::pair<int, DenseItems>> sm90_dense_items(const std::string& family, int tokens, int rows,
                                                                  int depth, const sm90::ClusterRoom& room,
                                                                  const std::array<int, 4>& forced) {
  using namespace sm90;
  const DenseProblem problem =
      family == "weight_only"
          ? weight_only::dense_problem(tokens, {ceil_div(rows, kTileColumns), ceil_div(depth, dequant::kChunk)},
                                       16 << 10)
          : w8a8::dense_problem(tokens, w8a8::MatrixLayout::of(rows, depth), true, family == "fine");
  const auto shape = choose_dense(problem, room, forced_dense(forced));
  if (!shape) return {};
  DenseItems items;
  for (int cta = 0; cta < shape->ctas(); ++cta) {
    const Work work = shape->work(cta);
    items.push_back({work.first_row, work.rows, work.column_tile, work.split, work.k_begin, work.k_end});
  }
  return std::pair{shape->tile_rows, items};
}

// The tiles' columns, and each pair's tiles in order, as the first row and column of either CTA's.
inline std::optional<std::pair<int, std::vector<std::vector<std::array<int, 4>>>>> persistent_tiles(int tokens,
                                                                                                    int rows, int depth,
                                                                                                    int pairs,
                                                                                                    int tile_columns) {
  using namespace sm90::w8a8;
  const auto shape =
      persistent::choose_shape(tokens, MatrixLayout::of(rows, depth), pairs, {.tile_columns = tile_columns});
  if (!shape) return {};
  std::vector<std::vector<std::array<int, 4>>> tiles(shape->pairs);
  for (uint32_t item = 0; item < shape->items; ++item) {
    const persistent::TilePlace first = shape->place(item, 0), second = shape->place(item, 1);
    tiles[item % shape->pairs].push_back({first.first_row, first.first_column, second.first_row, second.first_column});
  }
  return std::pair{shape->tile_columns, tiles};
}

// Here there is an item for each warp, its column tile is a slab, and its blocks are chunks. With the parts of K in a
// CTA, and the floats that the workspace has for partial sums.
inline std::optional<std::tuple<int, int64_t, DenseItems>> sm80_dense_items(int tokens, int rows, int depth,
                                                                            int multiprocessors,
                                                                            const std::array<int, 4>& forced) {
  using namespace sm80;
  const auto shape = choose_dense(multiprocessors, Fp8::kBlockBytes, tokens,
                                  {ceil_div(rows, kSlabRows), ceil_div(depth, kChunk)}, forced_dense(forced));
  if (!shape) return {};
  DenseItems items;
  for (int warp = 0; warp < shape->ctas() * kWarps; ++warp) {
    const DenseWork work = DenseGrid(*shape).work(*shape, warp / kWarps);
    const auto share = WarpShare<Narrow>::multiplied(work, warp % kWarps, 0);
    const int first = work.first_chunk + share.part * work.part_chunks;
    items.push_back({work.first_row, work.rows, share.slab, work.split, first, first + work.part_chunks});
  }
  const Workspace space({1, depth, 0, rows, tokens, 1, false, false, true}, nullptr);
  return std::tuple{1 << shape->log2_parts, (space.bytes() - reinterpret_cast<intptr_t>(space.partials)) / 4, items};
}

inline void bind_dense(pybind11::module_ module) {
  module.def("sm90", &sm90_dense_items);
  module.def("persistent", &persistent_tiles);
  module.def("sm80", &sm80_dense_items);
}

}  // namespace fp8moe
