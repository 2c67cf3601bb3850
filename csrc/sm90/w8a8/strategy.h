// The W8A8 kernels' limits and thresholds, from which a call's strategy is chosen.
#pragma once

#include "sm90/common/strategy.h"
#include "sm90/w8a8/arguments.h"

namespace fp8moe::sm90::w8a8 {

// With an intermediate size of 2048 the copies cost these kernels as much as they gain.
constexpr bool can_sort_input(const CallShape& call) {
  return call.intermediate_size >= 2 * kGatherColumns && fp8_has_room_to_sort(call, kGroup + sizeof(float));
}

constexpr Family family_for(const CallShape& call, bool fine_scales) {
  return {.most_tile_rows = fine_scales ? kSwapAbRows : kWideRows,
          .tiles_are_powers_of_two = true,
          .has_cta_pairs = true,
          .most_ctas_per_sm = 1,
          .tiles_expert_outputs = fp8_tiles_expert_outputs(call),
          .can_sort_input = can_sort_input(call),
          .splits_many_rows = !fine_scales && call.intermediate_size >= kLongDepth,
          .has_small_batch_kernel = !fine_scales,
          // With more to read the layer kernel wins, since it balances its CTAs as it goes. A few tokens only
          // read that much from a few large experts, which it balances less well.
          .small_batch_weights = (call.tokens <= small_batch::kMembers ? 512 : 288) * kMb,
          .beside_rows = kFewRows,
          .beside_bytes = 20 * kMb,
          .spares_more_for_more_rows = true};
}

}  // namespace fp8moe::sm90::w8a8
