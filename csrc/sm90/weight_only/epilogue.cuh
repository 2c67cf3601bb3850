// An item's end. The first GEMM leaves bf16 rows for the second.
#pragma once

#include "sm90/common/slabs/epilogue.cuh"
#include "sm90/weight_only/mainloop.cuh"

namespace fp8moe::sm90::weight_only {

FP8MOE_DEVICE Targets in_intermediate(const IntermediateRows& intermediate, const Work& work, int first_token,
                                      uint32_t column) {
  const auto at = [&](int token) {
    return intermediate.at(column / kChunk, work.first_row) + column % kLaneValues * 2 +
           swizzled_offset(token, column % kChunk / kLaneValues, kChunkBytes);
  };
  return {{at(first_token), at(first_token + 1)}, kChunkBytes / kVectorBytes, work.rows - first_token};
}

template <class Decoder, int kTokens>
FP8MOE_DEVICE void finish_item(const LayerParams& params, int gemm, const Slot& slot, uint32_t thread,
                               Accumulators<kTokens>& accum) {
  float even[kTokens / 2], odd[kTokens / 2];
  scale_and_bias<Decoder, kTokens>(params.gemms[gemm], params.input_type(gemm), slot, thread, accum, even, odd);
  const Work& work = slot.work;
  if (gemm == 1) return write_output<kTokens>(params.output, work, thread, even, odd);

  const uint32_t matrix_row = work.column_tile * kTileColumns + thread / 4 * kGroupRows, first_token = thread % 4 * 2;
  activate_all(params.activation, even, odd);
  // All of the last chunk is read, so a warp with no slab writes zeros to it.
  const uint32_t kept = matrix_row / kSlabRows < params.gemms[0].order.slabs ? ~0u : 0;
  if (params.activation.is_gated()) [[likely]] {
    if (matrix_row / 2 / kChunk >= params.gemms[1].order.chunks) return;
    return in_intermediate(params.intermediate, work, first_token, matrix_row / 2).write<kTokens>([&](int i) {
      return pack_pair<Scalar::kBf16>(even[i], even[i + 1]) & kept;
    });
  }
  if (matrix_row / kChunk >= params.gemms[1].order.chunks) return;
  in_intermediate(params.intermediate, work, first_token, matrix_row).write<kTokens>([&](int i) {
    const uint2 vector = pack_members<Scalar::kBf16>(even, odd, i);
    return uint2{vector.x & kept, vector.y & kept};
  });
}

}  // namespace fp8moe::sm90::weight_only
