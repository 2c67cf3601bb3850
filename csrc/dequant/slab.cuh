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
  uint32_t next_span;  // from a chunk's first record to its second

  template <class Decoder>
  static FP8MOE_DEVICE SlabOffsets of(uint32_t block, uint32_t lane) {
    return {block + lane * BlockCodes<typename Decoder::Codes>::kLaneBytes, block + Decoder::group_offset(lane / 4),
            Decoder::kScaleBytes / kChunkSpans};
  }
};

// A word for each of the group's rows lasts this many steps.
template <class Codes>
constexpr int kVectorSteps = kSteps / BlockCodes<Codes>::kVectors;

template <class Codes>
FP8MOE_DEVICE void load_words(uint32_t first, int step, uint32_t (&words)[kGroupRows]) {
  if (step % kVectorSteps<Codes> > 0) return;
#pragma unroll
  for (int member = 0; member < kGroupRows; member += Codes::kVectorRows) {
    const int offset = BlockCodes<Codes>::offset({0, 0, member}, step / kVectorSteps<Codes> * 4);
    ptx::load_shared(first + offset, reinterpret_cast<uint32_t (&)[Codes::kVectorRows]>(words[member]));
  }
}

// One slab's share of a step, as it is stored.
template <class Decoder>
struct PackedSlab {
  using Codes = Decoder::Codes;

  uint32_t words[kGroupRows];
  uint32_t scales[Decoder::kScaling == Scaling::kFloat ? Decoder::kScaleMembers : std::max(Decoder::kScaleSteps, 1)];

  // Keeps what this step shares with the one before. Byte scales are read for a whole chunk, and floats for half of
  // one.
  FP8MOE_DEVICE void load(uint32_t block, const SlabOffsets& offsets, int step, bool with_scales) {
    load_words<Codes>(block + offsets.codes, step, words);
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
      const int index = step % kVectorSteps<Codes> * 2 + i / 2;
      weights[i] = kType == Scalar::kBf16 ? Codes::pair(word, index) : fp16_pair<Codes>(word, index);
      if (kHasByteScales || kType == Scalar::kBf16)
        weights[i] = word_of(__hmul2(as_pair<kType>(weights[i]), twice(as_pair<kType>(factors), i % 2)));
    }
  }
};

// A weight is (code - zero point) x factor, rounded once.
template <class Decoder>
  requires kHasRecords<Decoder>
struct PackedSlab<Decoder> {
  using Codes = Decoder::Codes;

  uint32_t words[kGroupRows];
  uint32_t record[Decoder::kGroupScaleBytes / sizeof(uint32_t)];  // each fragment's scales, and then its zero points

  FP8MOE_DEVICE void load(uint32_t block, const SlabOffsets& offsets, int step, bool /*with_scales*/) {
    load_words<Codes>(block + offsets.codes, step, words);
    if (step * kStep % kSpan == 0)
      ptx::load_shared(block + offsets.scales + step * kStep / kSpan * offsets.next_span, record);
  }

  template <Scalar kType>
  FP8MOE_DEVICE void decode(int step, int fragment, uint32_t (&weights)[4]) const {
    const auto factors = as_pair<kType>(Decoder::template factors<kType>(record[fragment]));
    uint32_t zero_points = 0x10001u * Decoder::store_zero_point(Decoder::kMiddleCode);
    if constexpr (Decoder::kHasZeroPoints) zero_points = record[kFragments + fragment];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      weights[i] = word_of(weigh(words[2 * fragment + i % 2], step % 2 * 2 + i / 2, i % 2, factors, zero_points));
  }

 private:
  // Pairs are subnormal. Eight times a factor is exact, so without zero points one instruction does it all.
  static FP8MOE_DEVICE __nv_bfloat162 weigh(uint32_t word, int index, int row, __nv_bfloat162 factors,
                                            uint32_t zero_points) {
    const auto codes = as_pair<Scalar::kBf16>(Codes::pair(word, index)), offsets = as_pair<Scalar::kBf16>(zero_points);
    const auto sixteenth = as_pair<Scalar::kBf16>(0x3d803d80);
    if constexpr (Decoder::kHasZeroPoints) {
      return __hmul2(index % 2 ? __hfma2(codes, sixteenth, twice(offsets, row)) : __hadd2(codes, twice(offsets, row)),
                     twice(factors, row));
    }
    return __hfma2(codes, twice(index % 2 ? __hmul2(factors, sixteenth) : factors, row),
                   twice(__hmul2(factors, offsets), row));
  }

  // fp16 has no range to spare, so pairs count from 1024, where its step is 1.
  static FP8MOE_DEVICE __half2 weigh(uint32_t word, int index, int row, __half2 factors, uint32_t zero_points) {
    constexpr uint32_t k1024 = 0x64006400, k960 = 0x63806380;
    const auto codes =
        as_pair<Scalar::kFp16>(ptx::mask_and_set(Codes::shifted(word, index), Codes::mask(index), k1024));
    const auto offsets = as_pair<Scalar::kFp16>(zero_points | k1024), sixteenth = as_pair<Scalar::kFp16>(0x2c002c00);
    return __hmul2(index % 2 ? __hfma2(codes, sixteenth, twice(__hadd2(offsets, as_pair<Scalar::kFp16>(k960)), row))
                             : __hadd2(codes, twice(offsets, row)),
                   twice(__hmul2(factors, sixteenth), row));
  }
};

// A lane's part where a warp copies a block's two records.
template <class Decoder>
struct RecordLane {
  static FP8MOE_DEVICE bool copies() { return threadIdx.x % 32 * kVectorBytes < Decoder::kScaleBytes; }
  static FP8MOE_DEVICE uint32_t span() { return threadIdx.x % 32 * kVectorBytes / Decoder::kRecordBytes; }
  static FP8MOE_DEVICE uint32_t offset() { return threadIdx.x * kVectorBytes % Decoder::kRecordBytes; }
};

}  // namespace fp8moe::dequant
