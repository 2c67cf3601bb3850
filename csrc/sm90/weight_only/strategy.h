// The weight-only kernels' limits and thresholds, from which a call's strategy is chosen.
#pragma once

#include "sm90/common/strategy.h"
#include "sm90/weight_only/arguments.h"

namespace fp8moe::sm90::weight_only {

// Rows are tiled only if that takes no padding.
constexpr bool tiles_expert_outputs(const CallShape& call) {
  return call.routes && call.output_width % kTileColumns == 0;
}

// `code_bits` are those of the call's wider codes.
constexpr Family family_for(const CallShape& call, int code_bits) {
  const bool is_tiny = call.rows() <= 32 && call.tokens <= small_batch::kMembers;
  return {
      .most_tile_rows = kWeightOnlyRows,
      .tiles_are_powers_of_two = false,
      .has_cta_pairs = false,  // multicasting the weights gains at most 1% on an H100
      .most_ctas_per_sm = code_bits == 4 ? 2 : 1,
      .tiles_expert_outputs = tiles_expert_outputs(call),
      .can_sort_input = false,
      .splits_many_rows = false,
      .has_small_batch_kernel = !call.converts_input,
      .small_batch_weights = (is_tiny ? 832 : 144 * 8 / code_bits) * kMb,
      // 16-bit tokens take longer to multiply than FP8 ones, so SMs are harder to spare. Decoding FP4 needs them too.
      .beside_rows = kFewRows / 3,
      .beside_bytes = 48 * kMb,
      .spares_more_for_more_rows = code_bits == 8};
}

}  // namespace fp8moe::sm90::weight_only
