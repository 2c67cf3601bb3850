// Which pieces each thread takes. A thread's share is a patch, and a CTA stays within one matrix.
#pragma once

#include <stdexcept>
#include <string>

#include "quant/arguments.h"
#include "quant/swizzle.h"

namespace fp8moe::quant {

constexpr int kPatchPieces = 4;  // loads that a lane keeps in flight

struct Place {
  uint32_t row;
  uint32_t piece;

  FP8MOE_HOST_DEVICE bool is_in(const Extent& extent) const { return row < extent.rows && piece < extent.pieces; }
};

// Evenly spaced pieces, so that one address serves them all.
struct Patch {
  uint32_t matrix;
  Place first;
  Place step;

  FP8MOE_HOST_DEVICE Place at(int i) const { return {first.row + i * step.row, first.piece + i * step.piece}; }

  // Of piece i from the start of its matrix.
  FP8MOE_HOST_DEVICE int64_t offset(int i, int64_t row_stride, int piece_stride) const {
    const auto of = [&](Place place) { return place.row * row_stride + int64_t{place.piece} * piece_stride; };
    return of(first) + i * of(step);
  }
};

// Keeps an index, and whatever a last CTA adds to it, within 32 bits.
inline uint32_t checked_count(int64_t count, const char* what) {
  if (count <= INT32_MAX) return count;
  throw std::invalid_argument(std::string("tensor: expected under 2^31 ") + what + ", got " + std::to_string(count));
}

// Deals CTAs to matrices.
class Blocks {
 public:
  Blocks(uint32_t matrices, int64_t each)
      : each_(checked_count(each, "thread blocks")), count_(checked_count(matrices * each, "thread blocks")) {}

  uint32_t count() const { return count_; }
  FP8MOE_HOST_DEVICE uint32_t matrix(uint32_t block) const { return block / each_; }
  FP8MOE_HOST_DEVICE uint32_t in_matrix(uint32_t block) const { return block % each_; }

 private:
  Divisor each_;
  uint32_t count_;
};

// A warp takes a span of 1024 values in one row, whose plain scales fill whole sectors.
struct SpanWalk {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kSpanPieces = 32 * kPatchPieces;

  Divisor spans;  // of a row
  Blocks blocks;

  explicit SpanWalk(const Extent& extent)
      : spans(ceil_div(extent.pieces, kSpanPieces)),
        blocks(extent.matrices,
               ceil_div(checked_count(int64_t{extent.rows} * spans.value(), "warps in a matrix"), kWarps)) {}

  FP8MOE_HOST_DEVICE Patch patch(uint32_t matrix, uint32_t block_in_matrix, uint32_t thread) const {
    const uint32_t span = block_in_matrix * kWarps + thread / 32;
    return {matrix, {span / spans, span % spans * kSpanPieces + thread % 32}, {0, 32}};
  }

  FP8MOE_HOST_DEVICE Patch patch(uint32_t block, uint32_t thread) const {
    return patch(blocks.matrix(block), blocks.in_matrix(block), thread);
  }
};

// Makes one row of each dense matrix, unless a scale would then cover two. No width then leaves a span's lanes idle.
inline QuantizeParams with_rows_joined(QuantizeParams params, int scale_width) {
  Source& source = params.source;
  Extent& extent = source.extent;
  const int64_t pieces = int64_t{extent.rows} * extent.pieces;
  if (!source.is_quantized() && source.has_aligned_pieces && source.values.row_stride == extent.columns &&
      extent.columns % scale_width == 0 && pieces <= INT32_MAX) {
    extent = {extent.matrices, 1, uint32_t(pieces), pieces * kPieceValues};
  }
  return params;
}

constexpr int kStripPieces = kGroup / kPieceValues;
constexpr int kRowBlockWarps = kTileLines / 2;

// A warp takes a strip of 128 columns from the eight rows whose swizzled scales share a sector.
FP8MOE_HOST_DEVICE Patch sector_patch(uint32_t matrix, uint32_t sector, uint32_t strip, uint32_t lane) {
  static_assert(kPatchPieces == kLineRows && 2 * kStripPieces == 32);
  const Place first{first_row_of_sector(sector) + lane / kStripPieces, strip * kStripPieces + lane % kStripPieces};
  return {matrix, first, {kTileLines, 0}};
}

// Covers whole blocks of 128 rows and whole strips of 128 columns.
template <int kBlockThreads>
struct RowBlockWalk {
  static constexpr int kThreads = kBlockThreads;

  Divisor strips;
  Blocks blocks;

  explicit RowBlockWalk(const Extent& extent)
      : strips(ceil_div(extent.pieces, kStripPieces)),
        blocks(extent.matrices,
               checked_count(int64_t{ceil_div(extent.rows, kSwizzleRows)} * kRowBlockWarps * strips.value(),
                             "warps in a matrix") /
                   (kThreads / 32)) {}
};

// A CTA's warps lie side by side, so that it reads long runs of each row.
struct SwizzleWalk : RowBlockWalk<256> {
  using RowBlockWalk::RowBlockWalk;

  FP8MOE_HOST_DEVICE Patch patch(uint32_t block, uint32_t thread) const {
    const uint32_t warp = blocks.in_matrix(block) * (kThreads / 32) + thread / 32;
    return sector_patch(blocks.matrix(block), warp / strips, warp % strips, thread % 32);
  }
};

// A CTA takes one 128x128 block, in the order of their scales.
struct SquareWalk : RowBlockWalk<32 * kRowBlockWarps> {
  using RowBlockWalk::RowBlockWalk;

  FP8MOE_HOST_DEVICE Patch patch(uint32_t block, uint32_t thread) const {
    const uint32_t square = blocks.in_matrix(block);
    const uint32_t sector = square / strips * kRowBlockWarps + thread / 32;
    return sector_patch(blocks.matrix(block), sector, square % strips, thread % 32);
  }
};

// A thread group takes a row: a warp if that is enough, and else a CTA. A longer row takes several passes.
struct RowWalk {
  static constexpr int kMaxThreads = 512;
  static constexpr int kShortRows = 8;  // of a CTA whose thread groups are warps

  uint32_t passes;
  uint32_t thread_group;  // its threads
  Blocks blocks;

  explicit RowWalk(const Extent& extent)
      : passes(ceil_div(extent.pieces, kMaxThreads * kPatchPieces)),
        thread_group(round_up(ceil_div(extent.pieces, passes * kPatchPieces), 32)),
        blocks(extent.matrices, thread_groups_are_warps() ? ceil_div(extent.rows, kShortRows) : extent.rows) {}

  FP8MOE_HOST_DEVICE bool thread_groups_are_warps() const { return thread_group == 32; }
  int threads() const { return thread_groups_are_warps() ? 32 * kShortRows : thread_group; }

  FP8MOE_HOST_DEVICE Patch patch(uint32_t block, uint32_t thread, uint32_t pass) const {
    const uint32_t index = blocks.in_matrix(block);
    const Place first = thread_groups_are_warps() ? Place{index * kShortRows + thread / 32, thread % 32}
                                                  : Place{index, pass * thread_group * kPatchPieces + thread};
    return {blocks.matrix(block), first, {0, thread_group}};
  }
};

}  // namespace fp8moe::quant
