// From a warp's accumulators to its results: scales, bias, the activation, and stores straight from registers.
#pragma once

#include "common/activation.cuh"
#include "sm90/common/slabs/tiles.cuh"
#include "sm90/common/split_k.cuh"

namespace fp8moe::sm90::slabs {

// Whether this CTA has the tile's whole sums.
template <int kTokens, bool kSwap, int kLoadsInFlight = 16>
FP8MOE_DEVICE bool join_if_split(const auto& params, Slot& slot, uint32_t thread, Accumulators<kTokens>& accum) {
  bool has_results = true;
  if constexpr (kTokens <= kSplitTileRows) {
    if (warp_uniform(slot.work.splits) > 1) [[unlikely]] {
      has_results = join_splits<kTokens / kTokenBlock * kFragments, kSwap, kLoadsInFlight>(
          thread, params, slot.work, [&](int vector) { return accum[vector / kFragments][0][vector % kFragments]; });
      if (thread == 0) slot.has_results = has_results;
    }
  }
  return has_results;
}

// Where a thread's columns of its tokens go. It has two neighbouring tokens of each block.
struct Targets {
  uint8_t* first[2];
  uint32_t row_vectors;  // from one token to the next
  int tokens;            // to write, counted from the thread's first

  // `vector_at` takes a token's first index into a [block][token][fragment] array.
  template <int kTokens>
  FP8MOE_DEVICE void write(auto vector_at) const {
#pragma unroll
    for (int i = 0; i < kTokens / kTokenBlock * 2; ++i) {
      using Vector = decltype(vector_at(0));
      const uint32_t block_token = i / 2 * kTokenBlock;
      Vector* const target =
          reinterpret_cast<Vector*>(first[i % 2] + uint64_t{row_vectors} * (block_token * kVectorBytes));
      // Only the last granule can be short of tokens.
      const bool is_certain = block_token + kTileGranule < kTokens;
      if (is_certain || int(block_token + i % 2) < tokens) *target = vector_at(i * kFragments);
    }
  }
};

FP8MOE_DEVICE Targets in_output(const StripRows& output, const Work& work, int first_token, uint32_t column) {
  const auto at = [&](int token) {
    const uint32_t in_vector = column % kLaneValues;
    return reinterpret_cast<uint8_t*>(output.at(work.first_row + token, column - in_vector) + in_vector);
  };
  return {{at(first_token), at(first_token + 1)}, uint32_t(output.rows.stride) / kLaneValues, work.rows - first_token};
}

// A lane loads a weight for all, since there are no registers for each thread to load its own.
template <int kTokens>
FP8MOE_DEVICE void weigh_tokens(const float* weights, int rows, int lane, Accumulators<kTokens>& accum) {
  float loaded;
#pragma unroll
  for (int i = 0; i < kTokens / kTokenBlock * 2; ++i) {
    const int token = i / 2 * kTokenBlock + i % 2;
    if (token % 32 == 0) loaded = weights[min(token + lane, rows - 1)];
    const float weight = __shfl_sync(~0u, loaded, token % 32 + lane % 4 * 2);
#pragma unroll
    for (int member = 0; member < kGroupRows; ++member) accum[i / 2][0][member / 2][member % 2 * 2 + i % 2] *= weight;
  }
}

// `even` gets members 0 and 2 of the thread's group and `odd` members 1 and 3, each as [block][token][fragment].
template <class Decoder, int kTokens>
FP8MOE_DEVICE void scale_and_bias(const Gemm& gemm, Scalar input_type, const Slot& slot, uint32_t thread,
                                  Accumulators<kTokens>& accum, float (&even)[kTokens / 2], float (&odd)[kTokens / 2]) {
  using RowScales = dequant::RowScales<Decoder>;
  const uint32_t group = thread / 4;
  const RowScales stored[] = {
      reinterpret_cast<const RowScales*>(slot.row_scale)[gemm.weights.row_scale_groups == 1 ? thread / 32 : group]};
  const float4 bias = gemm.weights.bias ? reinterpret_cast<const float4*>(slot.bias)[group] : float4{};
  float scales[1][kGroupRows];
  dequant::decode_scales<Decoder, WarpTile<kTokens>>(stored, input_type, scales, accum);
  if (gemm.input_weight) [[unlikely]]
    weigh_tokens<kTokens>(gemm.input_weight + slot.work.first_row, slot.work.rows, thread % 32, accum);
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    const int token = i / kFragments % 2, fragment = i % kFragments;
    const float (&own)[4] = accum[i / (2 * kFragments)][0][fragment];
    even[i] = fmaf(own[token], scales[0][2 * fragment], fragment ? bias.z : bias.x);
    odd[i] = fmaf(own[2 + token], scales[0][2 * fragment + 1], fragment ? bias.w : bias.y);
  }
}

// Plain SiLU runs straight through. The rest go a few values at a time, or erf's temporaries would spill.
template <int kCount>
FP8MOE_DEVICE void activate_all(const Activation& activation, float (&gate)[kCount], float (&up)[kCount]) {
  if (activation.kind == ActivationKind::kSilu && activation.limit == INFINITY) [[likely]]
    return activate({ActivationKind::kSilu, INFINITY, activation.alpha}, gate, up);
  constexpr int kFew = std::min(kCount, 8);
  using Few = float[kFew];
#pragma unroll
  for (int i = 0; i < kCount; i += kFew)
    activate(activation, reinterpret_cast<Few&>(gate[i]), reinterpret_cast<Few&>(up[i]));
}

// A token's four members, from its first index.
template <Scalar kType>
FP8MOE_DEVICE uint2 pack_members(const float* even, const float* odd, int i) {
  return {pack_pair<kType>(even[i], odd[i]), pack_pair<kType>(even[i + 1], odd[i + 1])};
}

template <int kTokens>
FP8MOE_DEVICE void write_output(const StripRows& output, const Work& work, uint32_t thread,
                                const float (&even)[kTokens / 2], const float (&odd)[kTokens / 2]) {
  const uint32_t column = work.column_tile * kTileColumns + thread / 4 * kGroupRows;
  if (column >= output.rows.width) return;
  const Targets targets = in_output(output, work, thread % 4 * 2, column);
  if (output.rows.type == Scalar::kBf16) [[likely]]
    return targets.write<kTokens>([&](int i) { return pack_members<Scalar::kBf16>(even, odd, i); });
  targets.write<kTokens>([&](int i) { return pack_members<Scalar::kFp16>(even, odd, i); });
}

}  // namespace fp8moe::sm90::slabs
