// The packed weights of the weight-only kernels (W8A16, W4A16), in the order of mma.sync's fragments.
//
// A slab is 32 rows of a matrix, and a chunk 64 columns. A matrix is a sequence of slabs, and a slab a sequence of
// blocks, one for each chunk. A block is its codes and then its scales. The codes are 16-byte vectors, one for each
// lane in turn. Lane 4g + t has a word of each of the four rows of group g, and the word's pair i is columns 8i + 2t
// and 8i + 2t + 1 of those the vector spans. Some codes cut each vector in two, and have all first halves ahead of the
// second.
#pragma once

#include <algorithm>

#include "common/params.h"
#include "dequant/codes.h"

namespace fp8moe::dequant {

constexpr int kStep = 16;  // columns of one MMA
constexpr int kSteps = kChunk / kStep;
constexpr int kSpan = 32;  // columns that are the unit of a scale period
constexpr int kChunkSpans = kChunk / kSpan;
constexpr int kWarpVectorBytes = 32 * kVectorBytes;

// A thread's accumulators belong to one group, so its results are neighbours in the output.
struct PackedRow {
  int slab;
  int group;
  int member;
};

// A group of a gated matrix is gate, up, gate, up. `gate_rows` is 0 for any other.
FP8MOE_HOST_DEVICE constexpr PackedRow packed_row(int row, int gate_rows) {
  const int index = gate_rows == 0 ? row : row < gate_rows ? 2 * row : 2 * (row - gate_rows) + 1;
  return {index / kSlabRows, index % kSlabRows / kGroupRows, index % kGroupRows};
}

// For sm90, slabs are grouped into its panels, which lie chunk by chunk so that one copy takes a chunk of each slab.
// The last panel may be short.
struct BlockOrder {
  int slabs;
  int chunks;
  int panel_slabs;

  FP8MOE_HOST_DEVICE int slabs_from(int first_slab) const { return std::clamp(slabs - first_slab, 0, +panel_slabs); }

  FP8MOE_HOST_DEVICE int64_t index(int expert, int slab, int chunk) const {
    const int in_panel = slab % panel_slabs, first_slab = slab - in_panel;
    return (int64_t{expert} * slabs + first_slab) * chunks + chunk * slabs_from(first_slab) + in_panel;
  }
};

// INT4's scales, which decoders.h describes.
struct Records {
  const uint8_t* data;
  Divisor period;  // the spans that each serves
  int per_slab;
};

template <class Codes>
struct BlockCodes {
  static constexpr int kBytes = kSlabRows * kChunk * Codes::kBits / 8;
  static constexpr int kVectors = kBytes / kWarpVectorBytes;  // of a lane
  static constexpr int kLaneBytes = 4 * Codes::kVectorRows;
  static constexpr int kRowWords = kBytes / kSlabRows / 4;

  // `word` counts within the row's chunk.
  static FP8MOE_HOST_DEVICE constexpr int offset(const PackedRow& row, int word) {
    const int lane = row.member / Codes::kVectorRows * 32 + 4 * row.group + word % 4;
    return word / 4 * kWarpVectorBytes + lane * kLaneBytes + row.member % Codes::kVectorRows * 4;
  }

  static FP8MOE_HOST_DEVICE constexpr int column(int word, int code) {
    return word / 4 * (kChunk / kVectors) + code / 2 * 8 + word % 4 * 2 + code % 2;
  }
};

}  // namespace fp8moe::dequant
