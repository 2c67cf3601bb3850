// From a warp's accumulators to memory: scales, bias, the activation, and stores straight from registers.
#pragma once

#include "common/activation.cuh"
#include "dequant/accumulators.cuh"
#include "ptx/copy.cuh"
#include "sm80/arguments.h"

namespace fp8moe::sm80 {

template <class Decoder, class Tile>
class Epilogue {
 public:
  FP8MOE_DEVICE void before_mainloop(const LayerParams& params, const Work& work, const WarpShare<Tile>& share) {
    for_each_slab(params, work, share, [&](int slab, const RowScales* scales, const float4* biases) {
      if constexpr (kHoldsScales) {
        scales_[slab] = __ldg(scales);
      } else {
        ptx::prefetch_to_l1(scales);
      }
      if (biases) ptx::prefetch_to_l1(biases);
    });
  }

  FP8MOE_DEVICE void store(const LayerParams& params, const Work& work, const WarpShare<Tile>& share,
                           Accumulators<Tile>& accum) {
    float4 biases[kSlabs];
    for_each_slab(params, work, share, [&](int slab, const RowScales* scales, const float4* bias) {
      if constexpr (!kHoldsScales) scales_[slab] = __ldg(scales);
      biases[slab] = bias ? __ldg(bias) : float4{};
    });
    const Gemm& gemm = params.gemms[work.gemm];
    const int first_token = threadIdx.x % 4 * 2, first_row = work.first_row + share.first_token + first_token;
    const int tokens = share.tokens - first_token, rounds = work.rounds;

    float scales[kSlabs][kGroupRows];
    decode_scales<Decoder, Tile>(scales_, gemm.input.type, scales, accum);
    if (gemm.input_weight) weigh_tokens(gemm.input_weight + first_row, tokens, accum);
    const bool is_gated = work.gemm == 0 && params.activation.is_gated();
    const int column = (share.slab * kSlabRows + threadIdx.x % 32 / 4 * kGroupRows) >> is_gated;
    const HalfRows output = gemm.output;
    uint16_t* const first_target = static_cast<uint16_t*>(output.data) + first_row * output.stride + column;

    // `finish` gets members 0 and 2 in `even` and 1 and 3 in `odd`, each as [token][slab][fragment].
    const auto for_each_block = [&](auto finish) {
#pragma unroll
      for (int block = 0; block < Tile::kWarpBlocks; ++block) {
        if (block * kTokenBlock >= share.tokens) break;
        float even[kValues], odd[kValues];
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          const int token = i / (kSlabs * kFragments), slab = i / kFragments % kSlabs, fragment = i % kFragments;
          const float (&own)[4] = accum[block][slab][fragment];
          const float4& bias = biases[slab];
          even[i] = fmaf(own[token], scales[slab][2 * fragment], fragment ? bias.z : bias.x);
          odd[i] = fmaf(own[2 + token], scales[slab][2 * fragment + 1], fragment ? bias.w : bias.y);
        }
        finish(block * kTokenBlock, even, odd);
      }
    };
    const auto write = [&](int block_token, int slab_columns, auto vector_at) {
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int token = block_token + i / kSlabs, offset = i % kSlabs * slab_columns * rounds;
        auto vector = vector_at(kFragments * i);
        if (token < tokens && column + offset < output.width) {
          *reinterpret_cast<decltype(vector)*>(first_target + token * output.stride + offset) = vector;
        }
      }
    };
    const auto write_plain = [&]<Scalar kType>(int block_token, const float (&even)[kValues],
                                               const float (&odd)[kValues]) {
      write(block_token, kSlabRows,
            [&](int i) { return uint2{pack_pair<kType>(even[i], odd[i]), pack_pair<kType>(even[i + 1], odd[i + 1])}; });
    };

    if (work.gemm == 0) {
      for_each_block([&](int block_token, float (&gate)[kValues], float (&up)[kValues]) {
        activate(params.activation, gate, up);
        if (!is_gated) return write_plain.template operator()<Scalar::kBf16>(block_token, gate, up);
        write(block_token, kSlabRows / 2, [&](int i) { return pack_pair<Scalar::kBf16>(gate[i], gate[i + 1]); });
      });
    } else if (output.type == Scalar::kBf16) {
      for_each_block(
          [&](int token, auto&... values) { write_plain.template operator()<Scalar::kBf16>(token, values...); });
    } else {
      for_each_block(
          [&](int token, auto&... values) { write_plain.template operator()<Scalar::kFp16>(token, values...); });
    }
  }

 private:
  static constexpr int kSlabs = Tile::kWarpSlabs;
  static constexpr int kValues = 2 * kSlabs * kFragments;
  static constexpr bool kHoldsScales = !std::is_same_v<Tile, Medium>;  // which has no registers to spare
  using RowScales = dequant::RowScales<Decoder>;

  // Where this thread's entries of the tables are. A slab past the matrix's last reads that one's, and is not stored.
  static FP8MOE_DEVICE void for_each_slab(const LayerParams& params, const Work& work, const WarpShare<Tile>& share,
                                          auto apply) {
    const Weights& weights = params.gemms[work.gemm].weights;
    const int slabs = params.schedule.gemms[work.gemm].slabs, group = threadIdx.x / 4 % kRowGroups;
    const int groups = weights.row_scale_groups;
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) {
      const int64_t slab = int64_t{work.expert} * slabs + min(share.slab + i * work.rounds, slabs - 1);
      apply(i, static_cast<const RowScales*>(weights.row_scale) + slab * groups + (group & (groups - 1)),
            weights.bias ? reinterpret_cast<const float4*>(weights.bias) + slab * kRowGroups + group : nullptr);
    }
  }

  static FP8MOE_DEVICE void weigh_tokens(const float* weights, int tokens, Accumulators<Tile>& accum) {
#pragma unroll
    for (int i = 0; i < 2 * Tile::kWarpBlocks; ++i) {
      const int token = i / 2 * kTokenBlock + i % 2;
      const float weight = token < tokens ? weights[token] : 0.0f;
#pragma unroll
      for (int j = 0; j < kSlabs * kGroupRows; ++j)
        accum[i / 2][j / kGroupRows][j / 2 % 2][j % 2 * 2 + i % 2] *= weight;
    }
  }

  RowScales scales_[kSlabs];
};

}  // namespace fp8moe::sm80
