// An item's end. Results pass through the staging area: the first GEMM's to be quantized, since every warp has some
// columns of each token's group, and the second's to be stored with TMA.
#pragma once

#include "sm90/common/slabs/epilogue.cuh"
#include "sm90/w4a8/shared_storage.cuh"
#include "sm90/w4a8/token_order.cuh"

namespace fp8moe::sm90::w4a8 {

// Rows are swizzled as tiled expert outputs are.
FP8MOE_DEVICE uint8_t* staged_at(uint8_t* staging, const Work& work, uint32_t token, uint32_t column) {
  const uint32_t vector = column / kLaneValues ^ (work.first_row + token) % kSwizzleRows;
  return staging + token * kStagedRowBytes + vector * kVectorBytes + column % kLaneValues * 2;
}

// `vector_at` is that of Targets::write. A thread has as many columns as it returns.
template <int kTokens>
FP8MOE_DEVICE void stage_rows(uint8_t* staging, const Work& work, uint32_t thread, auto vector_at) {
  using Vector = decltype(vector_at(0));
  const uint32_t token = thread % 4 * 2, column = thread / 4 * (sizeof(Vector) / 2);
  uint8_t* const first[] = {staged_at(staging, work, token, column), staged_at(staging, work, token + 1, column)};
#pragma unroll
  for (int i = 0; i < kTokens / kTokenBlock * 2; ++i)
    *reinterpret_cast<Vector*>(first[i % 2] + i / 2 * kTokenBlock * kStagedRowBytes) = vector_at(i * kFragments);
}

// Half a warp takes a token's group. Columns of slabs that the matrix lacks came from stale bytes, and count as zero.
template <int kTokens>
FP8MOE_DEVICE void quantize_staged(const LayerParams& params, const Work& work, uint32_t thread, uint8_t* staging) {
  constexpr int kPassRows = kConsumerThreads / kGroupLanes, kPasses = ceil_div(kTokens, kPassRows);
  static_assert(kPassRows == kTileGranule);
  const int groups = params.activation.is_gated() ? 1 : kPanels;
  const int columns = params.gemms[0].order.slabs * kSlabRows / kPanels * groups;
  const int first_group = warp_uniform(work.column_tile) * groups, rows = work.rows;
  const int end_group = min(first_group + groups, params.schedule.gemms[1].k_blocks);
  const uint32_t token = thread / kGroupLanes, in_group = thread % kGroupLanes * kLaneValues;
  const TokenOrder order(thread);
  const uint32_t offset = swizzled_offset(token, order.offset / kVectorBytes, kGroup) + order.offset % kVectorBytes;
  const uint8_t* source = staged_at(staging, work, token, in_group);
#pragma unroll 1
  for (int group = first_group; group < end_group; ++group, source += 2 * kGroup) {
    QuantizedLane lanes[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint4* const values = reinterpret_cast<const uint4*>(source + pass * kPassRows * kStagedRowBytes);
      const bool is_present = group * kGroup + in_group < columns && (kTokens >= kPassRows || token < kTokens);
      lanes[pass] = quantize_group<Scalar::kBf16>(is_present ? *values : uint4{});
      lanes[pass].codes = order.arrange(lanes[pass].codes);
    }
    uint8_t* const codes = params.intermediate.codes(group, work.first_row) + offset;
    float* const scales =
        params.intermediate.scales(group, work.token_tile, params.schedule.tile_rows) + scale_index(token);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass < kPasses - 1 || pass * kPassRows + token < rows)
        *reinterpret_cast<uint2*>(codes + pass * kPassRows * kGroup) = lanes[pass].codes;
      if (in_group == 0) scales[pass * kPassRows] = lanes[pass].scale * Decoder::kTokenFactor;
    }
  }
}

// Calls `wait_for_staging` before it writes to shared memory.
template <int kTokens>
FP8MOE_DEVICE void finish_item(const LayerParams& params, int gemm, const Slot& slot, uint32_t thread,
                               Accumulators<kTokens>& accum, Shared& shared, auto wait_for_staging) {
  float even[kTokens / 2], odd[kTokens / 2];
  scale_and_bias<Decoder, kTokens>(params.gemms[gemm], Scalar::kBf16, slot, thread, accum, even, odd);
  const Work& work = slot.work;
  if (gemm == 1 && !params.output.is_tiled) return write_output<kTokens>(params.output, work, thread, even, odd);

  if (gemm == 0) activate_all(params.activation, even, odd);
  wait_for_staging();
  uint8_t* const staging = staging_area(params, shared);
  if (gemm == 0 && params.activation.is_gated()) {
    stage_rows<kTokens>(staging, work, thread, [&](int i) { return pack_pair<Scalar::kBf16>(even[i], even[i + 1]); });
  } else {
    stage_rows<kTokens>(staging, work, thread, [&](int i) { return pack_members<Scalar::kBf16>(even, odd, i); });
  }
  if (gemm == 1) return cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  ConsumerBarrier::sync();
  quantize_staged<kTokens>(params, work, thread, staging);
}

}  // namespace fp8moe::sm90::w4a8
