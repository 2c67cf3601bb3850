// What the dense kernel takes, and how a call is cut up for it. A CTA has one item. Where tiles are few, K is shared
// among its warps as far as the tokens allow, and then among CTAs.
#pragma once

#include <cmath>
#include <optional>

#include "common/dense/arguments.h"
#include "sm80/arguments.h"
#include "sm80/schedule.h"

namespace fp8moe::sm80 {

constexpr int kMaxSplits = 32;
constexpr int kMaxSplitCtas = 288;  // whose partial sums the workspace has room for

constexpr int64_t partial_floats(int64_t tokens, int width) {
  return std::min<int64_t>(kMaxSplits * tokens * width, kMaxSplitCtas * Medium::kRows * kWarps * kSlabRows);
}

struct DenseWork : Work {
  int split;
  int first_chunk;
};

struct DenseShape {
  int tokens;
  int tile_rows;
  int column_tiles;
  int log2_parts;
  int part_chunks;
  int token_tiles;
  int splits;

  int64_t ctas() const { return int64_t{column_tiles} * token_tiles * splits; }

  FP8MOE_HOST_DEVICE DenseWork work(int token_tile, int split, int column_tile) const {
    return {{.gemm = 1,
             .first_row = token_tile * tile_rows,
             .rows = std::min(tokens - token_tile * tile_rows, +tile_rows),
             .first_slab = column_tile << (kLog2Warps - log2_parts),
             .rounds = 1,
             .log2_parts = log2_parts,
             .part_chunks = part_chunks},
            split,
            split * part_chunks << log2_parts};
  }
};

// CTAs that share weights are neighbours.
struct DenseGrid {
  Divisor token_tiles;
  Divisor splits;

  explicit DenseGrid(const DenseShape& shape) : token_tiles(shape.token_tiles), splits(shape.splits) {}

  FP8MOE_HOST_DEVICE DenseWork work(const DenseShape& shape, uint32_t cta) const {
    const uint32_t share = cta / token_tiles;
    return shape.work(cta % token_tiles, share % splits, share / splits);
  }
};

// Cuts a call up as evenly as it can, into at most these many rows a tile, parts a CTA and CTAs a tile.
inline DenseShape cut(int64_t tokens, const GemmShape& gemm, int most_rows, int log2_parts, int64_t most_splits) {
  const int tile_rows = (tokens - 1) / ceil_div(tokens, most_rows) + 1;
  while (log2_parts > 0 && tile_rows > Narrow::kRows >> log2_parts) --log2_parts;  // they share a stage's token rows
  const int64_t token_tiles = ceil_div(tokens, tile_rows);
  const int column_tiles = ceil_div(gemm.slabs, kWarps >> log2_parts);
  const int64_t splits = std::min(most_splits, kMaxSplitCtas / (token_tiles * column_tiles));
  const int parts = std::clamp<int64_t>(splits, 1, kMaxSplits) << log2_parts;
  // Parts begin where blocks of 128 columns do.
  const int part_chunks = parts > 1 ? 2 * ceil_div(gemm.chunks, 2 * parts) : gemm.chunks;
  return {.tokens = int(tokens),
          .tile_rows = tile_rows,
          .column_tiles = column_tiles,
          .log2_parts = log2_parts,
          .part_chunks = part_chunks,
          .token_tiles = int(token_tiles),
          .splits = ceil_div(gemm.chunks, part_chunks << log2_parts)};
}

// Microseconds on an H100, less what every shape takes. Only their ratios matter.
inline float estimate(const DenseShape& shape, const GemmShape& gemm, int block_bytes, int multiprocessors) {
  constexpr float kChunkTime = 0.35f, kChunkPerBlock = 0.125f;  // a lone CTA's, and the more for each block of tokens
  constexpr float kFurtherCta = 0.85f;                          // on an SM, relative to the first
  constexpr float kByte = 1 / 23e3f, kRereadShare = 0.4f;       // of an SM's weights from DRAM, and again from L2
  constexpr float kSecondLaunch = 1.6f, kPartialSlab = 0.016f, kFurtherWave = 2.3f, kExposedShare = 1.0f / 16;
  const float sm_slabs = float(gemm.slabs) / multiprocessors;
  const int64_t sm_ctas = ceil_div(shape.ctas(), multiprocessors);
  const float compute = (1 + kFurtherCta * (sm_ctas - 1)) * shape.part_chunks *
                        (kChunkTime + kChunkPerBlock * ceil_div(shape.tile_rows, kTokenBlock));
  const float memory = sm_slabs * gemm.chunks * block_bytes * kByte * (1 + kRereadShare * (shape.token_tiles - 1));
  const float join = shape.splits > 1 ? kSecondLaunch + kPartialSlab * sm_slabs * shape.splits * shape.tokens : 0;
  return std::max(compute, memory) + kExposedShare * std::min(compute, memory) + join +
         kFurtherWave * ((sm_ctas - 1) / 2);
}

// Nothing for calls so large that the layer kernel is as fast. Its order of work keeps their tokens in L2.
inline std::optional<DenseShape> choose_dense(int multiprocessors, int block_bytes, int64_t tokens,
                                              const GemmShape& gemm, const ForcedDense& forced) {
  constexpr int kMostRounds = 16;
  DenseShape best = cut(tokens, gemm, Medium::kRows, 0, 1);
  if (!forced_or(forced.is_dense, best.token_tiles == 1 || best.ctas() <= kMostRounds * multiprocessors, 0, 1))
    return {};
  float least = INFINITY;
  for (int rows = Medium::kRows; rows >= Narrow::kRows / kWarps; rows /= 2) {
    if (rows / 2 >= std::max<int64_t>(tokens, Narrow::kRows / kWarps)) continue;  // the next gives the same tile
    for (int log2_parts = 0; log2_parts == 0 || rows << log2_parts <= Narrow::kRows; ++log2_parts) {
      const int64_t tiles = ceil_div(tokens, rows) * ceil_div(gemm.slabs, kWarps >> log2_parts);
      for (const int ctas : {0, multiprocessors / 2, multiprocessors, 2 * multiprocessors}) {
        if (ctas > 0 && ctas < 2 * tiles) continue;
        const DenseShape shape = cut(tokens, gemm, rows, log2_parts, ctas / tiles);
        if (const float time = estimate(shape, gemm, block_bytes, multiprocessors); time < least)
          best = shape, least = time;
      }
    }
  }
  if (forced.most_tile_rows < 0 && forced.log2_parts < 0 && forced.splits < 0) return best;
  return cut(tokens, gemm, forced_or(forced.most_tile_rows, Medium::kRows, 1, Medium::kRows),
             forced_or(forced.log2_parts, best.log2_parts, 0, kLog2Warps),
             forced_or(forced.splits, best.splits, 1, kMaxSplits));
}

struct DenseParams {
  DenseShape shape;
  DenseGrid grid;
  LayerParams layer;  // only its second GEMM is read
  DenseOutput output;
  float* partials;  // [splits, tokens, the output's width]
};

// Where CTAs share K, a second kernel adds their sums.
void launch_dense(const DenseParams& params, int device, Stream stream);

// Each decoder's is compiled in its own file of kernels/.
template <class Decoder>
void launch_dense_kernel(const DenseParams& params, int device, Stream stream);

}  // namespace fp8moe::sm80
