// The compiled tiles, their pipelines, and the choice between them.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "sm80/decoders.h"

namespace fp8moe::sm80 {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kTileSlabs = kWarps;  // each warp loads one
constexpr int kTokenBlock = 8;      // tokens of one MMA
constexpr int kWarpBlocks = 8;      // the most that a warp takes
constexpr int kTokenRowBytes = 2 * kChunk;

constexpr int kA100SharedBytes = 163 << 10;
constexpr int kSmallSharedBytes = 99 << 10;
constexpr int kReservedSharedBytes = 1 << 10;  // by CUDA, for each CTA
constexpr int kHeaderBytes = 256;              // of shared memory, ahead of the stages

// A pipeline. A stage is one block for each warp, and a chunk of each token row.
struct Ring {
  int token_rows;
  int stage_bytes;
  int stages;

  static constexpr Ring fitting(int shared_bytes, int token_rows, int block_bytes) {
    const int stage_bytes = kTileSlabs * block_bytes + token_rows * kTokenRowBytes;
    return {token_rows, stage_bytes, std::min((shared_bytes - kHeaderBytes) / stage_bytes, 6)};
  }

  constexpr int shared_bytes() const { return kHeaderBytes + stages * stage_bytes; }
};

// For few rows an expert. Each weight is decoded once, and two CTAs on an SM hide each other's waits.
struct Narrow {
  static constexpr int kWarpSlabs = 1;
  static constexpr int kCtasPerSm = 2;
  using BlockCounts = std::integer_sequence<int, 0, 1, 2, 4, 6, kWarpBlocks>;

  static constexpr Ring ring(bool is_deep, int block_bytes) {
    return Ring::fitting((kA100SharedBytes - kReservedSharedBytes) / kCtasPerSm, is_deep ? 32 : 64, block_bytes);
  }
};

// For many. Two warps share two slabs and halve the tokens, which halves the token fragments read for each MMA.
struct Wide {
  static constexpr int kWarpSlabs = 2;
  static constexpr int kCtasPerSm = 1;
  using BlockCounts = std::integer_sequence<int, 0, 2, 4, 5, 6, kWarpBlocks>;

  static constexpr Ring ring(bool is_deep, int block_bytes) {
    return Ring::fitting(is_deep ? kA100SharedBytes : kSmallSharedBytes, 128, block_bytes);
  }
};

// A scale for each row costs too many registers for the wide tile.
template <class Decoder>
constexpr bool kHasWideTile = !std::is_same_v<Decoder, Fp8RowBlocks>;

inline bool has_wide_tile(DecoderId id) {
  return with_decoder(id, []<class Decoder>(Decoder) { return kHasWideTile<Decoder>; });
}

struct Gpu {
  int multiprocessors;
  int shared_bytes;  // that a CTA may have
  float ridge;       // tensor-core operations in the time of one byte from DRAM
};

struct TileChoice {
  bool is_wide;
  bool is_deep;

  constexpr Ring ring(int block_bytes) const {
    return is_wide ? Wide::ring(is_deep, block_bytes) : Narrow::ring(is_deep, block_bytes);
  }

  constexpr int tile_rows() const { return ring(0).token_rows; }

  constexpr int ctas(const Gpu& gpu, int block_bytes) const {
    const int fitting =
        (gpu.shared_bytes + kReservedSharedBytes) / (ring(block_bytes).shared_bytes() + kReservedSharedBytes);
    return gpu.multiprocessors * std::min(fitting, is_wide ? Wide::kCtasPerSm : Narrow::kCtasPerSm);
  }
};

// `mean_rows` is what an expert can expect, and `most_rows` what it has at most if no token repeats an id.
inline TileChoice choose_tiles(const Gpu& gpu, DecoderId decoder, float mean_rows, int64_t most_rows,
                               bool allows_wide) {
  const float weight_bytes = float(block_bytes(decoder)) / (kSlabRows * kChunk);
  const float rows_at_ridge = gpu.ridge * weight_bytes / 2;
  if (allows_wide && mean_rows > std::clamp(rows_at_ridge / 2, 48.0f, 64.0f)) {
    return {.is_wide = true, .is_deep = gpu.shared_bytes >= kA100SharedBytes};
  }
  return {.is_wide = false, .is_deep = most_rows <= 32 || mean_rows <= 12};
}

}  // namespace fp8moe::sm80
