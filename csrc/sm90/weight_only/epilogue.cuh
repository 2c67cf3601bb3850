// From a warp's accumulators to memory: scales, bias, the activation, and stores straight from registers.
#pragma once

#include "common/activation.cuh"
#include "sm90/weight_only/mainloop.cuh"

namespace fp8moe::sm90::weight_only {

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
      const bool is_certain = block_token + Tiling::kRowGranule < kTokens;
      if (is_certain || int(block_token + i % 2) < tokens) *target = vector_at(i * kFragments);
    }
  }
};

FP8MOE_DEVICE Targets in_intermediate(const IntermediateRows& intermediate, const Work& work, int first_token,
                                      uint32_t column) {
  const auto at = [&](int token) {
    return intermediate.at(column / kChunk, work.first_row) + column % kLaneValues * 2 +
           swizzled_offset(token, column % kChunk / kLaneValues, kChunkBytes);
  };
  return {{at(first_token), at(first_token + 1)}, kChunkBytes / kVectorBytes, work.rows - first_token};
}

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
FP8MOE_DEVICE void scale_and_bias(const LayerParams& params, int which, const Slot& slot, uint32_t thread,
                                  Accumulators<kTokens>& accum, float (&even)[kTokens / 2], float (&odd)[kTokens / 2]) {
  using RowScales = dequant::RowScales<Decoder>;
  const Gemm& gemm = params.gemms[which];
  const uint32_t group = thread / 4;
  const RowScales stored[] = {
      reinterpret_cast<const RowScales*>(slot.row_scale)[gemm.weights.row_scale_groups == 1 ? thread / 32 : group]};
  const float4 bias = gemm.weights.bias ? reinterpret_cast<const float4*>(slot.bias)[group] : float4{};
  float scales[1][kGroupRows];
  dequant::decode_scales<Decoder, WarpTile<kTokens>>(stored, params.input_type(which), scales, accum);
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

template <class Decoder, int kTokens>
FP8MOE_DEVICE void finish_item(const LayerParams& params, int gemm, const Slot& slot, uint32_t thread,
                               Accumulators<kTokens>& accum) {
  float even[kTokens / 2], odd[kTokens / 2];
  scale_and_bias<Decoder, kTokens>(params, gemm, slot, thread, accum, even, odd);
  const auto four = [&]<Scalar kType>(int i) {
    return uint2{pack_pair<kType>(even[i], odd[i]), pack_pair<kType>(even[i + 1], odd[i + 1])};
  };
  const Work& work = slot.work;
  const uint32_t matrix_row = work.column_tile * kTileColumns + thread / 4 * kGroupRows, first_token = thread % 4 * 2;
  if (gemm == 1) {
    if (matrix_row >= params.output.rows.width) return;
    const Targets targets = in_output(params.output, work, first_token, matrix_row);
    if (params.output.rows.type == Scalar::kBf16) [[likely]]
      return targets.write<kTokens>([&](int i) { return four.template operator()<Scalar::kBf16>(i); });
    return targets.write<kTokens>([&](int i) { return four.template operator()<Scalar::kFp16>(i); });
  }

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
    const uint2 vector = four.template operator()<Scalar::kBf16>(i);
    return uint2{vector.x & kept, vector.y & kept};
  });
}

}  // namespace fp8moe::sm90::weight_only
