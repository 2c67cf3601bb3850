// The loop over K, for every decoder and tile: from a stage in shared memory to the MMA's operands, and into the
// accumulators. Weights are the MMA's 16-row side, and tokens its 8-row side (swap-AB).
#pragma once

#include "dequant/accumulators.cuh"
#include "sm80/producer.cuh"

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

  template <Scalar kType, class Accumulators>
  FP8MOE_DEVICE void multiply(int step, Accumulators& accum) const {
#pragma unroll
    for (int i = 0; i < kSlabs * kFragments; ++i) {
      uint32_t weights[4];
      slabs[i / kFragments].template decode<kType>(step, i % kFragments, weights);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ptx::mma<kType>(accum[block][i / kFragments][i % kFragments], weights, tokens[block]);
      }
    }
  }
};

// Operands are read a step ahead, so a chunk's one barrier comes before its last step. The copies come a step after it:
// ptxas would sink them below the last MMA, where the tensor core waits for them.
//
// With kFineScales, float scales change in the middle of a chunk too.
template <class Decoder, class Tile, Scalar kType, int kBlocks, bool kFineScales>
FP8MOE_DEVICE void mainloop(Producer<Decoder, Tile>& producer, const StageOffsets& offsets, int scale_period,
                            Accumulators<Tile>& accum) {
  constexpr bool kHasUnits = Decoder::kScaling == Scaling::kFloat && kBlocks > 0;
  AccumulatorUnits<Decoder, Tile, kBlocks> units;
  Operands<Decoder, Tile::kWarpSlabs, std::max(kBlocks, 1)> next;
  const auto has_scales = [](int step) { return step == 0 || (kFineScales && step == kSteps / 2); };
  const auto read_ahead = [&](int step) {
    if (kBlocks > 0) next.load(producer.stage(), offsets, step, has_scales(step));
  };
  read_ahead(0);

  int chunk = 0;
#pragma unroll 1
  do {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto operands = next;
      if constexpr (kHasUnits) {
        if (has_scales(step) && ((2 * chunk + step / 2) & (scale_period - 1)) == 0) units.change(operands.slabs, accum);
      }
      if (step == kSteps - 1) producer.advance();
      read_ahead((step + 1) % kSteps);
      if (step == 0) producer.refill();
      if constexpr (kBlocks > 0) operands.template multiply<kType>(step, accum);
    }
  } while (++chunk < producer.round_chunks());
  if constexpr (kHasUnits) units.remove(accum);
}

// Each warp takes the smallest tile that holds its tokens. One with none only loads.
template <class Decoder, class Tile, int... kBlocks>
FP8MOE_DEVICE void multiply_round(const LayerParams& params, const Work& work, const WarpShare<Tile>& share,
                                  Producer<Decoder, Tile>& producer, Accumulators<Tile>& accum,
                                  std::integer_sequence<int, kBlocks...>) {
  const Gemm& gemm = params.gemms[work.gemm];
  const StageOffsets offsets = StageOffsets::of<Decoder>(work, share);
  const int period = gemm.weights.scale_period;
  const auto run = [&]<int kCount, bool kFineScales>() {
    if (share.tokens > kCount * kTokenBlock && kCount < Tile::kWarpBlocks) return false;
    if (gemm.input.type == Scalar::kBf16 || kCount == 0) {
      mainloop<Decoder, Tile, Scalar::kBf16, kCount, kFineScales>(producer, offsets, period, accum);
    } else {
      mainloop<Decoder, Tile, Scalar::kFp16, kCount, kFineScales>(producer, offsets, period, accum);
    }
    return true;
  };
  if constexpr (std::is_same_v<Decoder, Fp8Blocks>) {
    // 32 x 32 blocks are rare, so they get only the largest count. A part of K has too few token rows for that.
    if constexpr (Tile::kSplitsK) {
      if (period == 1 && (run.template operator()<kBlocks, true>() || ...)) return;
    } else {
      if (period == 1 && run.template operator()<Tile::kWarpBlocks, true>()) return;
    }
  }
  (run.template operator()<kBlocks, std::is_same_v<Decoder, Fp8RowBlocks>>() || ...);
}

// Adds the other parts of K to the first one's accumulators, in order. The stages are idle, and serve as the
// go-between.
FP8MOE_DEVICE void join_parts(const Work& work, const WarpShare<Narrow>& share, float4* stages,
                              Accumulators<Narrow>& accum) {
  constexpr int kBlocks = Narrow::kWarpBlocks / 2;  // two parts have at most half the rows each
  const auto slot = [&](int part, int block, int fragment) {
    return stages + (block * kFragments + fragment) * kThreads + threadIdx.x + (part * kThreads >> work.log2_parts);
  };
  const auto for_each = [&](auto apply) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block * kTokenBlock >= share.tokens) break;
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) apply(block, fragment, accum[block][0][fragment]);
    }
  };
  __syncthreads();
  if (share.part > 0) {
    for_each([&](int block, int fragment, float (&own)[4]) {
      *slot(0, block, fragment) = {own[0], own[1], own[2], own[3]};
    });
  }
  __syncthreads();
  if (share.part > 0) return;
#pragma unroll 1
  for (int part = 1; part < 1 << work.log2_parts; ++part) {
    for_each([&](int block, int fragment, float (&own)[4]) {
      const float4 other = *slot(part, block, fragment);
      own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
    });
  }
}

}  // namespace fp8moe::sm80
