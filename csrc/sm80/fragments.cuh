// From a stage in shared memory to the MMA's operands. Weights are its 16-row side, and tokens its 8-row side.
#pragma once

#include "dequant/sums.cuh"
#include "sm80/loader.cuh"

namespace fp8moe::sm80 {

// Where a thread reads within a stage.
struct StageOffsets : SlabOffsets {
  uint32_t tokens;

  template <class Decoder, class Tile>
  static FP8MOE_DEVICE StageOffsets of(const Work& work, const WarpShare<Tile>& share) {
    const uint32_t lane = threadIdx.x % 32, part_rows = Tile::kRows >> share.log2_parts(work);
    const uint32_t block = threadIdx.x / (32 * Tile::kWarpSlabs) * Tile::kWarpSlabs * Decoder::kBlockBytes;
    // A part may have fewer rows than a token block.
    const uint32_t row = share.part * part_rows + share.first_token + ((lane % 8 + lane / 16 * 8) & (part_rows - 1));
    return {SlabOffsets::of<Decoder>(block, lane), token_offset<Decoder>(row, lane / 8 % 2)};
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
