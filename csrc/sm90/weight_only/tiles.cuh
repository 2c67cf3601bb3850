// When a warp's float scales change, and how mma.sync multiplies a chunk of its tile.
#pragma once

#include "sm90/common/slabs/tiles.cuh"
#include "sm90/weight_only/arguments.h"

namespace fp8moe::sm90::weight_only {

template <class Decoder, int kTokens>
using AccumulatorUnits = dequant::AccumulatorUnits<Decoder, WarpTile<kTokens>, kTokens / kTokenBlock>;

template <class Decoder>
constexpr bool kHasUnits = Decoder::kScaling == dequant::Scaling::kFloat;

template <class Decoder>
FP8MOE_DEVICE constexpr bool starts_scales(int step) {
  return step % (kHasUnits<Decoder> ? 2 : dequant::kSteps) == 0;
}

// Whether float scales may change at an even step. They do wherever a sum starts.
FP8MOE_DEVICE bool starts_period(int chunk, int step, int first_chunk, int period) {
  return ((2 * chunk + step / 2) & (period - 1)) == 0 || (step == 0 && chunk == first_chunk);
}

// A slab's chunk times a few tokens, by mma.sync. There decoding sets the pace, and warps need not wait for each other
// or for wgmma. Both instructions give the same bits.
template <class Decoder, int kTokens>
class Chunk {
 public:
  // Where a lane reads among swizzled token rows.
  static FP8MOE_DEVICE uint32_t token_offset(uint32_t lane, uint32_t rows = kTokenBlock) {
    return swizzled_offset(lane % rows, lane / 8, kChunkBytes);
  }

  FP8MOE_DEVICE Chunk(uint32_t block, const dequant::SlabOffsets& offsets, uint32_t token_row) {
#pragma unroll
    for (int step = 0; step < dequant::kSteps; ++step) {
      if (step > 0) slabs_[step][0] = slabs_[step - 1][0];
      slabs_[step][0].load(block, offsets, step, starts_scales<Decoder>(step));
#pragma unroll
      for (int i = 0; i < kBlocks && step % 2 == 0; ++i) {
        ptx::load_matrices((token_row ^ step * 2 * kVectorBytes) + i * kTokenBlock * kChunkBytes, tokens_[step][i],
                           tokens_[step + 1][i]);
      }
    }
  }

  template <Scalar kType>
  FP8MOE_DEVICE void multiply(int chunk, int first_chunk, int period, AccumulatorUnits<Decoder, kTokens>& units,
                              Accumulators<kTokens>& accum) const {
#pragma unroll
    for (int step = 0; step < dequant::kSteps; ++step) {
      if constexpr (kHasUnits<Decoder>) {
        if (step % 2 == 0 && starts_period(chunk, step, first_chunk, period)) units.change(slabs_[step], accum);
      }
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        uint32_t weights[4];
        slabs_[step][0].template decode<kType>(step, fragment, weights);
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) ptx::mma<kType>(accum[i][0][fragment], weights, tokens_[step][i]);
      }
    }
  }

 private:
  static constexpr int kBlocks = kTokens / kTokenBlock;

  dequant::PackedSlab<Decoder> slabs_[dequant::kSteps][1];
  uint32_t tokens_[dequant::kSteps][kBlocks][2];
};

}  // namespace fp8moe::sm90::weight_only
