// A thread's accumulators, and the factors that are applied to them and not to the weights.
#pragma once

#include "dequant/arguments.h"
#include "dequant/slab.cuh"
#include "dequant/tile_shape.h"
#include "ptx/arithmetic.cuh"

namespace fp8moe::dequant {

// [token block][slab][fragment f][2h + j] is member 2f + h of its group, times token 2t + j.
template <class Tile>
using Accumulators = float[Tile::kWarpBlocks][Tile::kWarpSlabs][kFragments][4];

template <int kBlocks, class Accumulators>
FP8MOE_DEVICE void scale_row(Accumulators& accum, int slab, int member, float factor) {
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) accum[i / 2][slab][member / 2][member % 2 * 2 + i % 2] *= factor;
}

// Float scales along K would be rounded in a 16-bit weight, and there are no registers for a second set of
// accumulators. So the accumulators are kept in units of the current scale, and converted when it changes.
template <class Decoder, class Tile, int kBlocks>
class AccumulatorUnits {
 public:
  FP8MOE_DEVICE AccumulatorUnits() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) units_[i] = 1.0f;
  }

  // Where the scale is zero, so are the codes.
  FP8MOE_DEVICE void change(const PackedSlab<Decoder> (&slabs)[Tile::kWarpSlabs], Accumulators<Tile>& accum) {
    float ratios[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float scale = __uint_as_float(slabs[i / kMembers].scales[i % kMembers]);
      const float unit = scale > 0.0f ? scale : units_[i];
      ratios[i] = units_[i] * ptx::reciprocal(unit);
      units_[i] = unit;
    }
    multiply(ratios, accum);
  }

  FP8MOE_DEVICE void remove(Accumulators<Tile>& accum) const { multiply(units_, accum); }

 private:
  static constexpr int kMembers = Decoder::kScaleMembers;
  static constexpr int kCount = Tile::kWarpSlabs * kMembers;

  static FP8MOE_DEVICE void multiply(const float (&factors)[kCount], Accumulators<Tile>& accum) {
#pragma unroll
    for (int i = 0; i < Tile::kWarpSlabs * kGroupRows; ++i) {
      const int slab = i / kGroupRows, member = i % kGroupRows;
      scale_row<kBlocks>(accum, slab, member, factors[slab * kMembers + member % kMembers]);
    }
  }

  float units_[kCount];
};

// Of a group's four rows.
template <class Decoder>
using RowScales = std::conditional_t<kHasRowExponents<Decoder>, uchar4, float4>;

template <class Decoder>
FP8MOE_DEVICE RowScales<Decoder> load_row_scales(const Weights& weights, int slab) {
  const int groups = weights.row_scale_groups;
  return static_cast<const RowScales<Decoder>*>(weights.row_scale)[slab * groups + (threadIdx.x / 4 & (groups - 1))];
}

// The decoder's gain goes into the scales. Where that would overflow, it goes into the accumulators.
template <class Decoder, class Tile, int kSlabs = Tile::kWarpSlabs>
FP8MOE_DEVICE void decode_scales(const RowScales<Decoder> (&all)[kSlabs], Scalar input_type,
                                 float (&scales)[kSlabs][kGroupRows], Accumulators<Tile>& accum) {
  const int gain_exponent =
      input_type == Scalar::kBf16 ? Decoder::gain_exponent(Scalar::kBf16) : Decoder::gain_exponent(Scalar::kFp16);
  const float gain = __int_as_float((127 + gain_exponent) << 23);
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < kSlabs * kGroupRows; ++i) {
    const RowScales<Decoder>& stored = all[i / kGroupRows];
    const int member = i % kGroupRows;
    const auto own = member == 0 ? stored.x : member == 1 ? stored.y : member == 2 ? stored.z : stored.w;
    float& scale = scales[i / kGroupRows][member] = own;
    if constexpr (kHasRowExponents<Decoder>)
      scale = __int_as_float(max(own << 23, 1 << 22));  // e8m0's 0 is a subnormal float
    largest = fmaxf(largest, scale);
  }
  const auto for_each_row = [&](auto apply) {
#pragma unroll
    for (int i = 0; i < kSlabs * kGroupRows; ++i) apply(i / kGroupRows, i % kGroupRows);
  };
  if (!isinf(largest * gain)) return for_each_row([&](int slab, int member) { scales[slab][member] *= gain; });
  for_each_row([&](int slab, int member) {
    const bool overflows = isinf(scales[slab][member] * gain);
    scales[slab][member] *= overflows ? 1.0f : gain;
    scale_row<Tile::kWarpBlocks>(accum, slab, member, overflows ? gain : 1.0f);
  });
}

// Calls apply(token, the scaled accumulators of the group's four rows) for each of a thread's tokens.
template <class Decoder, class Tile>
FP8MOE_DEVICE void for_each_token(const RowScales<Decoder> (&stored)[1], Scalar input_type,
                                  const Accumulators<Tile>& accum, auto apply) {
  float scales[1][kGroupRows];
  Accumulators<TileShape<1, 1>> gains = {{{{1, 1, 1, 1}, {1, 1, 1, 1}}}};  // stands in for `accum`, which might spill
  decode_scales<Decoder, TileShape<1, 1>>(stored, input_type, scales, gains);
#pragma unroll
  for (int i = 0; i < 2 * Tile::kWarpBlocks; ++i) {
    const auto row = [&](int member) {
      return accum[i / 2][0][member / 2][member % 2 * 2 + i % 2] * gains[0][0][member / 2][member % 2 * 2] *
             scales[0][member];
    };
    apply(i / 2 * kTokenBlock + threadIdx.x % 4 * 2 + i % 2, float4{row(0), row(1), row(2), row(3)});
  }
}

}  // namespace fp8moe::dequant
