// A warp's share of a tile. Weights are the MMA's M side and tokens its N side (swap-AB).
#pragma once

#include <algorithm>
#include <utility>

namespace fp8moe::dequant {

constexpr int kTokenBlock = 8;  // tokens of one MMA

// A warp multiplies kSlabs slabs by one of these numbers of token blocks.
template <int kSlabs, int... kBlocks>
struct TileShape {
  using BlockCounts = std::integer_sequence<int, 0, kBlocks...>;
  static constexpr int kWarpSlabs = kSlabs;
  static constexpr int kWarpBlocks = std::max({kBlocks...});
};

}  // namespace fp8moe::dequant
