// The work of the persistent dense kernel, which takes a `linear` call with enough tiles that none need split K. CTAs
// work in pairs, on neighbouring tiles, and each pair takes every n-th of those.
#pragma once

#include <array>
#include <optional>

#include "common/dense/arguments.h"
#include "sm90/common/schedule.h"
#include "sm90/w8a8/layout.h"

namespace fp8moe::sm90::w8a8::persistent {

// A tile need not be whole panels, so that some width fills the last round.
constexpr std::array kTileWidths{96, 128, 160, 192, 256};

// Tokens times weight rows. A tile past the last has none of one or the other, and only keeps its pair in step.
struct TilePlace {
  int first_row;
  int first_column;
};

struct Shape {
  int tile_columns;
  bool shares_weights;  // a pair has two token tiles, or else two weight tiles
  int pairs;
  uint32_t items;        // a pair's two tiles are one
  Divisor group_length;  // a raster group's items along the tokens,
  Divisor last_length;   // and the last group's
  Divisor group_items;

  FP8MOE_HOST_DEVICE TilePlace place(uint32_t item, int rank) const {
    const uint32_t group = item / group_items, first = group * group_items.value();
    const Divisor& length = first + group_items.value() < items ? group_length : last_length;
    const uint32_t column = (item - first) / length;
    const uint32_t row = group * group_length.value() + item - first - column * length.value();
    return {int(shares_weights ? 2 * row + rank : row) * kWideRows,
            int(shares_weights ? column : 2 * column + rank) * tile_columns};
  }
};

inline Shape shape_for(int64_t tokens, const MatrixLayout& matrix, int tile_columns, bool shares_weights, int pairs) {
  constexpr int kGroupBytes = 16 << 20;  // of tokens, which stay in L2 while the weights stream past
  const int item_rows = kWideRows << shares_weights;
  const int rows = ceil_div(tokens, item_rows), columns = ceil_div(matrix.rows, tile_columns << !shares_weights);
  const int length = ceil_div(rows, ceil_div(rows, std::max(kGroupBytes / item_rows / matrix.depth, 4)));
  return {.tile_columns = tile_columns,
          .shares_weights = shares_weights,
          .pairs = int(std::min<int64_t>(pairs, int64_t{rows} * columns)),
          .items = uint32_t(rows) * columns,
          .group_length = Divisor(length),
          .last_length = Divisor((rows - 1) % length + 1),
          .group_items = Divisor(length * columns)};
}

// In the time of one more column.
inline int64_t estimate(const Shape& shape) {
  constexpr int kBlockOverhead = 32;
  return int64_t{ceil_div(shape.items, shape.pairs)} * (shape.tile_columns + kBlockOverhead);
}

// `pairs` is as many as the GPU runs at once.
inline std::optional<Shape> choose_shape(int64_t tokens, const MatrixLayout& matrix, int pairs,
                                         const ForcedDense& forced) {
  // With fewer tiles, the other dense kernel fills the GPU by splitting K. With fewer tokens it wastes less of a tile.
  const int64_t tiles = ceil_div(tokens, kWideRows) * ceil_div(matrix.rows, kPanelRows);
  const bool pays = tokens > kShortRows && tiles > pairs;
  if (pairs == 0 || !(forced.tile_columns > 0 || (forced.is_dense < 0 && pays))) return {};
  std::optional<Shape> best;
  for (const int columns : kTileWidths) {
    if (forced.tile_columns > 0 && columns != forced.tile_columns) continue;
    for (const bool shares_weights : {columns >= kWideRows, columns < kWideRows}) {  // the larger side, if they tie
      const Shape shape = shape_for(tokens, matrix, columns, shares_weights, pairs);
      if (!best || estimate(shape) < estimate(*best)) best = shape;
    }
  }
  return best;
}

}  // namespace fp8moe::sm90::w8a8::persistent
