// One type for each way of scaling codes along K. Each says how a block stores its scales and what they decode to.
//
// Codes are multiplied by a 16-bit factor before the MMA, which is exact for all but integers. Whatever is left of a
// weight's value, the `gain` and the row's own scale, is applied to the fp32 accumulators.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "dequant/layout.h"
#include "ptx/bits.h"

namespace fp8moe::dequant {

enum class Scaling { kNone, kFloat, kExponent, kE4m3, kRecords };

constexpr int exponent_bias(Scalar type) { return type == Scalar::kBf16 ? 127 : 15; }

// A group's scales are [kScaleSteps][kMembers] of Scale. With fewer members or groups than a slab has, rows share them.
template <class CodeType, Scaling kKind, class ScaleType, int kColumns, int kMembers = kGroupRows,
          int kGroups = kRowGroups>
struct BlockFormat {
  using Codes = CodeType;
  using Scale = ScaleType;
  static constexpr Scaling kScaling = kKind;
  static constexpr int kScaleColumns = kColumns;
  static constexpr int kScaleSteps = kKind == Scaling::kNone ? 0 : kChunk / kColumns;
  static constexpr int kScaleMembers = kMembers;
  static constexpr int kScaleGroups = kGroups;
  static constexpr int kGroupScaleBytes = kScaleSteps * kMembers * sizeof(Scale);
  static constexpr int kScaleBytes = kGroups * kGroupScaleBytes;
  // In shared and in global memory, in whole sectors of L2.
  static constexpr int kBlockBytes = BlockCodes<Codes>::kBytes + (kScaleBytes + 31) / 32 * 32;
  static constexpr int kStoredBytes = kBlockBytes;

  static FP8MOE_HOST_DEVICE constexpr int group_offset(int group) {
    return BlockCodes<Codes>::kBytes + group % kGroups * kGroupScaleBytes;
  }

  // Bytes are stored in the order 0, 2, 1, 3, so that one mask gives a fragment's two rows.
  static FP8MOE_HOST_DEVICE constexpr int scale_offset(const PackedRow& row, int step) {
    const int place = sizeof(Scale) == 1 ? row.member / 2 + row.member % 2 * 2 : row.member % kMembers;
    return group_offset(row.group) + (step * kMembers + place) * sizeof(Scale);
  }
};

// FP8 whose scales, if they vary along K, are floats. Decoded weights are 2^-8 of the codes, as fp16 gives them.
template <Scaling kKind, int kMembers = kGroupRows, int kGroups = kRowGroups>
struct UnscaledFp8 : BlockFormat<E4m3, kKind, float, 32, kMembers, kGroups> {
  static constexpr int gain_exponent(Scalar) { return 8; }

  template <Scalar kType>
  static FP8MOE_HOST_DEVICE constexpr uint32_t factors(uint32_t /*word*/, int /*fragment*/) {
    return kType == Scalar::kBf16 ? 0x77807780 : 0x3c003c00;  // 2^112 and 1
  }
};

// Scales are stored relative to the row's largest, which becomes this bf16 exponent. It brings the largest code near 1.
template <class Codes, int kTopExponent>
struct Mx : BlockFormat<Codes, Scaling::kExponent, uint8_t, 32> {
  static constexpr int kTop = kTopExponent;
  static constexpr int kTopFp16Exponent = 30;

  static constexpr int gain_exponent(Scalar type) {
    return 2 * exponent_bias(type) - Codes::kBias - (type == Scalar::kBf16 ? kTopExponent : kTopFp16Exponent);
  }

  // An all-zero block may have a scale above `largest`.
  static FP8MOE_HOST_DEVICE constexpr uint8_t store(int exponent, int largest) {
    return std::max(kTopExponent + std::min(exponent - largest, 0), 0);
  }

  template <Scalar kType>
  static FP8MOE_HOST_DEVICE constexpr uint32_t factors(uint32_t word, int fragment) {
    if constexpr (kType == Scalar::kBf16) return (fragment ? word >> 1 : word << 7) & 0x7f807f80;
    // Bit 8 of each half survives the subtraction where the factor is within fp16's range.
    const uint32_t lowered = (word >> 8 * fragment & 0x00ff00ff) + 0x10001 * (256 + kTopFp16Exponent - kTopExponent);
    const uint32_t in_range = lowered & 0x01000100;
    return (lowered & (in_range - (in_range >> 8))) << 10;
  }
};

struct Fp8 : UnscaledFp8<Scaling::kNone> {};
struct Fp8Blocks : UnscaledFp8<Scaling::kFloat, 2, 1> {};
struct Fp8RowBlocks : UnscaledFp8<Scaling::kFloat> {};
struct Mxfp8 : Mx<E4m3, 239> {};
struct Mxfp4 : Mx<E2m1, 251> {};
struct Mxfp4Indexed : Mx<IndexedE2m1, 251> {};

// Scales are stored as unsigned E5M3, in which none is subnormal. A zero scale has its codes zeroed instead.
struct Nvfp4 : BlockFormat<E2m1, Scaling::kE4m3, uint8_t, 16> {
  static constexpr int gain_exponent(Scalar) { return 7; }

  static FP8MOE_HOST_DEVICE constexpr uint8_t store(uint32_t e4m3) {
    int exponent = std::max(e4m3 >> 3 & 15, 1u), mantissa = (e4m3 & 7) + (e4m3 & 0x78 ? 8 : 0);
    for (; mantissa > 0 && mantissa < 8; mantissa *= 2) --exponent;
    return (exponent + 15) << 3 | mantissa % 8;
  }

  template <Scalar kType>
  static FP8MOE_HOST_DEVICE uint32_t factors(uint32_t word, int fragment) {
    if constexpr (kType == Scalar::kBf16)
      return ptx::mask_and_set(fragment ? word >> 4 : ptx::shift_and_flip<4>(word), 0x0ff00ff0, 0x70007000);
    return (fragment ? word >> 1 : word << 7) & 0x7f807f80;
  }
};

// INT4's groups are of many widths, so their scales lie apart from the blocks, in records: one for each slab and group,
// ordered as blocks are. In shared memory a block's codes are followed by a record for each of its two spans.
//
// A scale has fp16's 11 bits, relative to its row's largest. The leading eight, rounded, lie where bf16 has them, and
// the other three in the head of its exponent.
template <bool kZeroPoints>
struct Integers {
  using Codes = Uint4;
  using Scale = float;  // as the packer gets it
  static constexpr Scaling kScaling = Scaling::kRecords;
  static constexpr bool kHasZeroPoints = kZeroPoints;
  static constexpr int kScaleMembers = kGroupRows;
  static constexpr int kGroupScaleBytes = (1 + kZeroPoints) * kGroupRows * sizeof(uint16_t);  // scales, zero points
  static constexpr int kRecordBytes = kRowGroups * kGroupScaleBytes;
  static constexpr int kScaleBytes = kChunkSpans * kRecordBytes;
  static constexpr int kStoredBytes = BlockCodes<Codes>::kBytes;
  static constexpr int kBlockBytes = kStoredBytes + kScaleBytes;

  static constexpr int kMiddleCode = 8;  // the zero point where there are none
  static constexpr int kOctaves = 28;    // below a row's largest scale, past which a scale counts as zero

  static constexpr int gain_exponent(Scalar type) { return type == Scalar::kBf16 ? 8 : -10; }

  static FP8MOE_HOST_DEVICE constexpr int group_offset(int group) { return kStoredBytes + group * kGroupScaleBytes; }

  // `relative` is below 2, and at least 2^-kOctaves, in magnitude.
  static FP8MOE_HOST_DEVICE constexpr uint16_t store(float relative) {
    const uint32_t bits = std::bit_cast<uint32_t>(relative), magnitude = (bits & 0x7fffffff) - ((127 - kOctaves) << 23);
    const uint32_t rounded = ((magnitude + 0xfff + (magnitude >> 13 & 1)) >> 13) + kHalfUp;
    return bits >> 31 << 15 | rounded % 8 << 12 | rounded / 8;
  }

  // Minus the zero point, in the steps of a pair.
  static FP8MOE_HOST_DEVICE constexpr uint16_t store_zero_point(int zero_point) { return 0x8000 | zero_point; }

  // Of a fragment's two rows: the relative scales times 2^125 in bf16, and 2^14 in fp16. Zero bytes give finite ones,
  // which is enough for padding, since it meets zero tokens or the smallest row scale.
  template <Scalar kType>
  static FP8MOE_HOST_DEVICE uint32_t factors(uint32_t word) {
    if constexpr (kType == Scalar::kBf16) return ptx::mask_and_set(word, 0x8fff8fff, 0x70007000);
    const uint32_t magnitudes = (word & 0x0fff0fff) << 3 | (word >> 12 & 0x00070007);
    return (magnitudes + 0x10001 * (0x400 - kHalfUp)) | (word & 0x80008000);
  }

 private:
  static constexpr int kHalfUp = 4;  // half of bf16's last place
};

struct Int4 : Integers<false> {};
struct Int4ZeroPoints : Integers<true> {};

template <class Decoder>
constexpr bool kHasRecords = Decoder::kScaling == Scaling::kRecords;

// Whether a row's own scale is a power of two that the packer chooses.
template <class Decoder>
constexpr bool kHasRowExponents = Decoder::kScaling == Scaling::kExponent || kHasRecords<Decoder>;

// Calls `visit` with the decoder that has this id.
template <class Visit>
auto with_decoder(DecoderId id, Visit visit) {
  switch (id) {
    case DecoderId::kFp8:
      return visit(Fp8{});
    case DecoderId::kFp8Blocks:
      return visit(Fp8Blocks{});
    case DecoderId::kFp8RowBlocks:
      return visit(Fp8RowBlocks{});
    case DecoderId::kMxfp8:
      return visit(Mxfp8{});
    case DecoderId::kNvfp4:
      return visit(Nvfp4{});
    case DecoderId::kMxfp4:
      return visit(Mxfp4{});
    case DecoderId::kMxfp4Indexed:
      return visit(Mxfp4Indexed{});
    case DecoderId::kInt4:
      return visit(Int4{});
    case DecoderId::kInt4ZeroPoints:
      return visit(Int4ZeroPoints{});
  }
  throw std::logic_error("fp8moe: with_decoder has no case for this DecoderId");
}

// The same for the decoders that every weight-only kernel has. Indexed codes meet only sm90's kernels for small calls.
void with_common_decoder(DecoderId id, auto visit) {
  with_decoder(id, [&]<class Decoder>(Decoder decoder) {
    if constexpr (std::is_same_v<Decoder, Mxfp4Indexed>) {
      throw std::invalid_argument("descriptor: expected one made by a pack op");
    } else {
      visit(decoder);
    }
  });
}

// In global memory.
inline int block_bytes(DecoderId id) {
  return with_decoder(id, []<class Decoder>(Decoder) { return Decoder::kStoredBytes; });
}

// 0 for a decoder that has none.
inline int record_bytes(DecoderId id) {
  return with_decoder(
      id, []<class Decoder>(Decoder) { return (Decoder::kBlockBytes - Decoder::kStoredBytes) / kChunkSpans; });
}

}  // namespace fp8moe::dequant
