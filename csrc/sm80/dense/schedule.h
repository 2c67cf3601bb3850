// The work of the dense kernel. A CTA has one item. Where tiles are few, K is shared among its warps as far as the
// tokens allow, and then among CTAs.
#pragma once

#include <optional>

#include "dense/arguments.h"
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
  TileId tile;
  int tokens;
  int tile_rows;
  int column_tiles;
  int log2_parts;
  int part_chunks;
  Divisor token_tiles;
  Divisor splits;

  int64_t ctas() const { return int64_t{column_tiles} * token_tiles.value() * splits.value(); }

  FP8MOE_HOST_DEVICE DenseWork work(uint32_t cta) const {
    const uint32_t share = cta / token_tiles, column_tile = share / splits;
    const int first_row = (cta - share * token_tiles.value()) * tile_rows, split = share - column_tile * splits.value();
    return {{.gemm = 1,
             .first_row = first_row,
             .rows = std::min(tokens - first_row, +tile_rows),
             .first_slab = int(column_tile) << (kLog2Warps - log2_parts),
             .rounds = 1,
             .log2_parts = log2_parts,
             .part_chunks = part_chunks},
            split,
            split * part_chunks << log2_parts};
  }
};

// Nothing where the layer kernel is the faster, which is once its CTAs each have several items to run together.
inline std::optional<DenseShape> choose_dense(const Gpu& gpu, DecoderId decoder, int64_t tokens, const GemmShape& gemm,
                                              const ForcedDense& forced) {
  constexpr int kLeastChunks = 4;  // that are worth a warp
  const int most_rows = forced_or(forced.most_tile_rows, Medium::kRows, kTokenBlock, Medium::kRows);
  const int64_t token_tiles = ceil_div(tokens, most_rows);
  const int tile_rows = (tokens - 1) / token_tiles + 1;
  const TileId tile = tile_rows <= Narrow::kRows ? TileId::kNarrow : TileId::kMedium;
  const auto column_tiles = [&](int log2_parts) { return ceil_div(gemm.slabs, kWarps >> log2_parts); };
  const auto tiles = [&](int log2_parts) { return token_tiles * column_tiles(log2_parts); };
  const int resident = with_decoder(decoder, [&]<class Decoder>(Decoder) {
    return tile == TileId::kNarrow ? resident_ctas<Decoder, Narrow>(gpu) : resident_ctas<Decoder, Medium>(gpu);
  });
  if (!forced_or(forced.is_dense, token_tiles == 1 || tiles(0) <= resident, 0, 1)) return {};

  // The parts share a stage's token rows.
  int most_parts = 0, log2_parts = 0;
  while (most_parts < kLog2Warps && tile_rows <= Narrow::kRows >> (most_parts + 1)) ++most_parts;
  while (log2_parts < most_parts && tiles(log2_parts + 1) <= resident &&
         gemm.chunks >> (log2_parts + 1) >= kLeastChunks)
    ++log2_parts;
  log2_parts = forced_or(forced.log2_parts, log2_parts, 0, most_parts);

  // One narrow CTA keeps up with its SM's share of the memory, and more would only add partial sums.
  const int ctas = tile == TileId::kNarrow ? gpu.multiprocessors : resident;
  const int wanted = std::min<int64_t>(ctas / tiles(log2_parts), (gemm.chunks >> log2_parts) / kLeastChunks);
  const int splits =
      forced_or(forced.splits, wanted, 1, std::clamp<int64_t>(kMaxSplitCtas / tiles(log2_parts), 1, kMaxSplits));
  // Parts begin where blocks of 128 columns do.
  const int parts = splits << log2_parts, part_chunks = parts > 1 ? 2 * ceil_div(gemm.chunks, 2 * parts) : gemm.chunks;
  return DenseShape{.tile = tile,
                    .tokens = int(tokens),
                    .tile_rows = tile_rows,
                    .column_tiles = column_tiles(log2_parts),
                    .log2_parts = log2_parts,
                    .part_chunks = part_chunks,
                    .token_tiles = Divisor(ceil_div(tokens, tile_rows)),
                    .splits = Divisor(ceil_div(gemm.chunks, part_chunks << log2_parts))};
}

}  // namespace fp8moe::sm80
