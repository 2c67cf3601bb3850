// From a slab's block to the fragments of an MMA's 16-row side, which mma.sync and wgmma lay out alike.
#pragma once

#include "common/convert.cuh"
#include "dequant/decoders.h"
#include "ptx/mma.cuh"

namespace fp8moe::dequant {

constexpr int kFragments = kSlabRows / 16;

// Where a lane reads.
struct SlabOffsets {
  uint32_t codes;
  uint32_t scales;

  template <class Decoder>
  static FP8MOE_DEVICE SlabOffsets of(uint32_t block, uint32_t lane) {
    return {block + lane * BlockCodes<typename Decoder::Codes>::kLaneBytes, block + Decoder::group_offset(lane / 4)};
  }
};

// One slab's share of a step, as it is stored.
template <class Decoder>
struct PackedSlab {
  using Codes = Decoder::Codes;
  static constexpr int kVectorSteps = kSteps / BlockCodes<Codes>::kVectors;

  uint32_t words[kGroupRows];
  uint32_t scales[Decoder::kScaling == Scaling::kFloat ? Decoder::kScaleMembers : std::max(Decoder::kScaleSteps, 1)];

  // Keeps what this step shares with the one before. Byte scales are read for a whole chunk, and floats for half of
  // one.
  FP8MOE_DEVICE void load(uint32_t block, const SlabOffsets& offsets, int step, bool with_scales) {
    if (step % kVectorSteps == 0) {
#pragma unroll
      for (int member = 0; member < kGroupRows; member += Codes::kVectorRows) {
        const int offset = BlockCodes<Codes>::offset({0, 0, member}, step / kVectorSteps * 4);
        ptx::load_shared(block + offsets.codes + offset,
                         reinterpret_cast<uint32_t (&)[Codes::kVectorRows]>(words[member]));
      }
    }
    if constexpr (Decoder::kScaleBytes > 0) {
      if (with_scales) ptx::load_shared(block + offsets.scales + step / 2 * sizeof(scales), scales);
    }
  }

  template <Scalar kType>
  FP8MOE_DEVICE void decode(int step, int fragment, uint32_t (&weights)[4]) const {
    constexpr bool kHasByteScales = sizeof(typename Decoder::Scale) == 1;
    const uint32_t factors =
        Decoder::template factors<kType>(kHasByteScales ? scales[step * kStep / Decoder::kScaleColumns] : 0, fragment);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words[2 * fragment + i % 2];
      const int index = step % kVectorSteps * 2 + i / 2;
      weights[i] = kType == Scalar::kBf16 ? Codes::pair(word, index) : fp16_pair<Codes>(word, index);
      if (kHasByteScales || kType == Scalar::kBf16) weights[i] = multiply_pair<kType>(weights[i], factors, i % 2);
    }
  }
};

}  // namespace fp8moe::dequant
