// The W4A8 kernels' limits and thresholds, and which calls the weight-only kernels run faster on the same weights.
#pragma once

#include "sm90/common/strategy.h"
#include "sm90/w4a8/arguments.h"

namespace fp8moe::sm90::w4a8 {

constexpr bool can_sort_input(const CallShape& call) { return fp8_has_room_to_sort(call, kGroup); }

constexpr Family family_for(const CallShape& call) {
  return {.most_tile_rows = kMostTileRows,
          .tiles_are_powers_of_two = false,
          .has_cta_pairs = false,
          .most_ctas_per_sm = 1,
          .tiles_expert_outputs = fp8_tiles_expert_outputs(call),
          .can_sort_input = can_sort_input(call),
          .splits_many_rows = false,
          .has_small_batch_kernel = false,
          .small_batch_weights = 0,
          .beside_rows = kFewRows / 3,
          .beside_bytes = 48 * kMb,
          .spares_more_for_more_rows = false};
}

// The small-batch kernel saves two launches, and takes longer over each weight.
constexpr bool small_batch_pays(const CallShape& call, int64_t id_limit) {
  return small_batch_weights(call, id_limit) <= 192 * kMb;
}

// The dense kernel fills the GPU however few the tiles are.
constexpr bool dense_pays(const CallShape& call, int multiprocessors) {
  const int64_t items = ceil_div(call.tokens, kMostTileRows) * ceil_div(call.output_width, kTileColumns);
  return 2 * items < multiprocessors || (call.tokens <= kTileGranule && items <= multiprocessors);
}

}  // namespace fp8moe::sm90::w4a8
