// From a stage in shared memory to the MMA's operands. Weights are its 16-row side, and tokens its 8-row side.
#pragma once

#include "common/convert.cuh"
#include "ptx/arithmetic.cuh"
#include "ptx/mma.cuh"
#include "sm80/loader.cuh"

namespace fp8moe::sm80 {

constexpr int kFragments = kSlabRows / 16;

// A thread's sums: [token block][slab][fragment f][2h + j] is member 2f + h of its group, times token 2t + j.
template <class Tile>
using Sums = float[Tile::kWarpBlocks][Tile::kWarpSlabs][kFragments][4];

template <int kBlocks, class Sums>
FP8MOE_DEVICE void scale_row(Sums& sums, int slab, int member, float factor) {
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) sums[i / 2][slab][member / 2][member % 2 * 2 + i % 2] *= factor;
}

// Where a thread reads within a stage.
struct StageOffsets {
  uint32_t codes;
  uint32_t scales;
  uint32_t tokens;

  template <class Decoder, class Tile>
  static FP8MOE_DEVICE StageOffsets of(const Work& work, const WarpShare<Tile>& share) {
    const uint32_t lane = threadIdx.x % 32, part_rows = Tile::kRows >> share.log2_parts(work);
    const uint32_t block = threadIdx.x / (32 * Tile::kWarpSlabs) * Tile::kWarpSlabs * Decoder::kBlockBytes;
    // A part may have fewer rows than a token block.
    const uint32_t row = share.part * part_rows + share.first_token + ((lane % 8 + lane / 16 * 8) & (part_rows - 1));
    return {block + lane * kVectorBytes, block + Decoder::group_offset(lane / 4),
            token_offset<Decoder>(row, lane / 8 % 2)};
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
  FP8MOE_DEVICE void load(uint32_t block, const StageOffsets& offsets, int step, bool with_scales) {
    if (step % kVectorSteps == 0) {
      ptx::load_shared(block + offsets.codes + step / kVectorSteps * kWarpVectorBytes, words);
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

// What a warp multiplies in one step.
template <class Decoder, int kSlabs, int kBlocks>
struct Operands {
  PackedSlab<Decoder> slabs[kSlabs];
  uint32_t tokens[kBlocks][2];

  FP8MOE_DEVICE void load(uint32_t stage, const StageOffsets& offsets, int step, bool with_scales) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      slabs[slab].load(stage + slab * Decoder::kBlockBytes, offsets, step, with_scales);
    }
    const uint32_t first_row = (stage + offsets.tokens) ^ step * 2 * kVectorBytes;
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      const uint32_t row = first_row + block * kTokenBlock * kTokenRowBytes;
      if (block + 1 < kBlocks) {
        ptx::load_matrices(row, tokens[block], tokens[block + 1]);
      } else {
        ptx::load_matrices(row, tokens[block]);
      }
    }
  }

  template <Scalar kType, class Sums>
  FP8MOE_DEVICE void multiply(int step, Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kSlabs * kFragments; ++i) {
      uint32_t weights[4];
      slabs[i / kFragments].template decode<kType>(step, i % kFragments, weights);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ptx::mma<kType>(sums[block][i / kFragments][i % kFragments], weights, tokens[block]);
      }
    }
  }
};

}  // namespace fp8moe::sm80
