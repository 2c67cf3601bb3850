// The compiled tiles, their pipelines, and the choice between them.
#pragma once

#include <algorithm>
#include <type_traits>

#include "dequant/arguments.h"
#include "dequant/tile_shape.h"

namespace fp8moe::sm80 {

using namespace dequant;

constexpr int kLog2Warps = 3;
constexpr int kWarps = 1 << kLog2Warps;
constexpr int kThreads = 32 * kWarps;
constexpr int kTokenRowBytes = 2 * kChunk;

constexpr int kA100SharedBytes = 163 << 10;
constexpr int kReservedSharedBytes = 1 << 10;  // by CUDA, for each CTA
constexpr int kHeaderBytes = 256;              // of shared memory, ahead of the stages

template <int kSlabs, int... kBlocks>
struct CtaTile : TileShape<kSlabs, kBlocks...> {
  static constexpr int kRows = kSlabs * CtaTile::kWarpBlocks * kTokenBlock;
  static constexpr int kCtasPerSm = 2 / kSlabs;
  static constexpr bool kSplitsK = kRows <= 32;
};

// In these two each weight is decoded once, and two CTAs on an SM hide each other's waits. A third narrow one gains
// at most 1% on an H100.
struct Narrow : CtaTile<1, 1, 2, 3, 4> {};
// This one uses all of its 128 registers, and small changes decide whether it spills a few. Spills inside a loop over K
// cost about 5%: look for LDL there.
struct Medium : CtaTile<1, 2, 4, 5, 6, 8> {};
// Two warps share two slabs and halve the tokens, which halves the token fragments read for each MMA.
struct Wide : CtaTile<2, 2, 4, 5, 6, 8> {};

enum class TileId { kNarrow, kMedium, kWide };

template <class Visit>
auto with_tile(TileId id, Visit visit) {
  return id == TileId::kNarrow ? visit(Narrow{}) : id == TileId::kMedium ? visit(Medium{}) : visit(Wide{});
}

inline int tile_rows(TileId id) {
  return with_tile(id, []<class Tile>(Tile) { return Tile::kRows; });
}

// The pipeline. A stage is one block for each warp, and a chunk of each token row.
template <class Decoder, class Tile>
struct Pipeline {
  static constexpr int kBudget =
      Tile::kCtasPerSm == 1 ? kSmallSharedBytes : (kA100SharedBytes - kReservedSharedBytes) / Tile::kCtasPerSm;
  static constexpr int kStageBytes = kWarps * Decoder::kBlockBytes + Tile::kRows * kTokenRowBytes;
  // A warp blocks while the SM's copies in flight are at their limit, so further stages would only delay the first MMA.
  static constexpr int kStages = std::min((kBudget - kHeaderBytes) / kStageBytes, 5);
  static constexpr int kSharedBytes = kHeaderBytes + kStages * kStageBytes;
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
  int device;
};

template <class Decoder, class Tile>
constexpr int resident_ctas(const Gpu& gpu) {
  const int fitting =
      (gpu.shared_bytes + kReservedSharedBytes) / (Pipeline<Decoder, Tile>::kSharedBytes + kReservedSharedBytes);
  return gpu.multiprocessors * std::min(fitting, Tile::kCtasPerSm);
}

// `mean_rows` is what an expert can expect, and `most_rows` what it has at most if no token repeats an id.
inline TileId choose_tile(const Gpu& gpu, DecoderId decoder, float mean_rows, int64_t most_rows, bool allows_wide) {
  if (most_rows <= Narrow::kRows || mean_rows <= Narrow::kRows * 3 / 4) return TileId::kNarrow;
  return with_decoder(decoder, [&]<class Decoder>(Decoder) {
    // The wide tile halves the weights' traffic from L2, which 4-bit weights do not need if two medium CTAs fit.
    const bool gains = Decoder::Codes::kBits == 8 || resident_ctas<Decoder, Medium>(gpu) == gpu.multiprocessors;
    const float rows_at_ridge = gpu.ridge * Decoder::kBlockBytes / (2 * kSlabRows * kChunk);
    const bool is_compute_bound = mean_rows > std::clamp<float>(rows_at_ridge, Medium::kRows, Wide::kRows);
    return allows_wide && gains && is_compute_bound ? TileId::kWide : TileId::kMedium;
  });
}

}  // namespace fp8moe::sm80
