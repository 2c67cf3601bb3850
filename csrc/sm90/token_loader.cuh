// The two warps that gather token rows and their scales. Hopper's TMA cannot gather, so this is cp.async.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/pipeline.cuh"

namespace fp8moe::sm90 {

// A thread's share of one item's copies. A pass copies 8 rows, 4 in each warp. A warp's lanes each look up two of its
// rows, and copy those rows' scales.
//
// Instructions here take issue slots from the math warps, so no copy has a bounds check. Rows past the tile's last
// repeat it or keep stale bytes, and reach only results that are never stored.
class TokenStream {
 public:
  static constexpr int kRunBlocks = 8;  // blocks that share addresses, and differ in the copies' immediate offsets

  FP8MOE_DEVICE TokenStream(const Gemm& gemm, const Work& work, uint32_t thread)
      : input_(gemm.input), rows_(warp_uniform(work.rows)), thread_(thread) {
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      const int row = work.first_row + min(looked_up_row(i), rows_ - 1);
      sources_[i] = gemm.gather ? gemm.gather[row] : row;
    }
  }

  FP8MOE_DEVICE void load_run(int first_block, int blocks, Cursor<kStages>& stage, Shared& shared) const {
    const uint32_t vector = thread_ % kBlockVectors, row_in_pass = thread_ / kBlockVectors;
    const uint8_t* const first_row = ptx::opaque(input_.data + first_block * kBlockK + vector * kVectorBytes);
    const uint8_t* data[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t source =
          __shfl_sync(~0u, sources_[pass * kWarpRows / 32], pass * kWarpRows + row_in_pass % kWarpRows);
      data[pass] = first_row + uint64_t{source} * input_.stride;
    }
#pragma unroll
    for (int ahead = 0; ahead < kRunBlocks && ahead < blocks; ++ahead, stage.advance()) {
      uint8_t* target = shared.stages[stage.index()].tokens + swizzled_offset(row_in_pass, vector, kBlockK);
      const uint32_t group = (first_block + ahead) * input_.scale_group_stride;
      stage.wait_last_lap(shared.stage_empty);
#pragma unroll
      for (int i = 0; i < kLookups; ++i) {
        ptx::copy_float(&shared.scales[stage.index()].tokens[looked_up_row(i)],
                        input_.scale + (sources_[i] * input_.scale_row_stride + group));
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if ((pass == 2 || pass == kPasses / 2) && pass * kPassRows >= rows_) break;
        ptx::copy_vector(target + pass * kPassRows * kBlockK, data[pass] + ahead * kBlockK);
      }
      shared.stage_full[stage.index()].arrive_after_copies();
    }
  }

 private:
  static constexpr int kBlockVectors = kBlockK / kVectorBytes;
  static constexpr int kWarpRows = 32 / kBlockVectors;
  static constexpr int kPassRows = kTokenThreads / kBlockVectors;
  static constexpr int kPasses = kWideRows / kPassRows;
  static constexpr int kLookups = kWideRows / kTokenThreads;
  static_assert(kPassRows % kSwizzleRows == 0, "a thread keeps one swizzle in all passes");

  FP8MOE_DEVICE int looked_up_row(int i) const {
    return i * kTokenThreads + thread_ % 32 / kWarpRows * kPassRows + thread_ / 32 * kWarpRows + thread_ % kWarpRows;
  }

  const Fp8Rows& input_;
  int rows_;
  uint32_t thread_;
  uint32_t sources_[kLookups];
};

FP8MOE_DEVICE void load_tokens(const LayerParams& params, uint32_t thread, Shared& shared) {
  Cursor<kStages> stage;
  for (Cursor<kSlots> slot;; slot.advance()) {
    slot.wait_this_lap(shared.slot_full);
    const Work& work = shared.slots[slot.index()].work;
    const int gemm = warp_uniform(work.gemm);
    if (gemm == kGemms) return;
    const TokenStream stream(params.gemms[gemm], work, thread);
    const int k_begin = warp_uniform(work.k_begin), k_end = warp_uniform(work.k_end);
    if (const int prerequisites = warp_uniform(work.prerequisites)) {
      const int* ready = params.plan.counters + kReadyCounters + work.token_tile;
      ptx::spin_until([&] { return __all_sync(~0u, ptx::load_acquire(ready) == prerequisites); });
    }
#pragma unroll 1
    for (int block = k_begin; block < k_end; block += TokenStream::kRunBlocks) {
      stream.load_run(block, k_end - block, stage, shared);
    }
  }
}

}  // namespace fp8moe::sm90
