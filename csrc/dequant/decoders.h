// One type for each way of scaling codes along K. Each says how a block stores its scales and what they decode to.
//
// Codes are multiplied by a 16-bit factor before the MMA, which is exact. Whatever is left of a weight's value, the
// `gain` and the row's own scale, is applied to the fp32 accumulators.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "dequant/layout.h"
#include "ptx/bits.h"

namespace fp8moe::dequant {

enum class Scaling { kNone, kFloat, kExponent, kE4m3 };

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
  static constexpr int kBlockBytes = BlockCodes<Codes>::kBytes + (kScaleBytes + 31) / 32 * 32;  // whole sectors of L2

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

inline int block_bytes(DecoderId id) {
  return with_decoder(id, []<class Decoder>(Decoder) { return Decoder::kBlockBytes; });
}

}  // namespace fp8moe::dequant
