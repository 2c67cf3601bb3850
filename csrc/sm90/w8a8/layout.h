// The packed weights. They are stored as the image that wgmma reads from shared memory, so that a pipeline stage is
// one contiguous TMA copy a panel, and needs no tensor map.
//
// A matrix is a sequence of panels, and a panel a sequence of blocks of 128 columns. Rows are padded to 8 and columns
// to 64, so the last panel may be short and the last block half as wide.
#pragma once

#include <algorithm>

#include "sm90/common/layout.h"

namespace fp8moe::sm90::w8a8 {

constexpr int kBlockK = kGroup;

struct MatrixLayout {
  int rows;   // padded
  int depth;  // padded

  static constexpr MatrixLayout of(int rows, int depth) {
    return {round_up(rows, kSwizzleRows), round_up(depth, kBlockK / 2)};
  }

  FP8MOE_HOST_DEVICE int64_t bytes() const { return int64_t{rows} * depth; }
  FP8MOE_HOST_DEVICE int k_blocks() const { return ceil_div(depth, kBlockK); }
  FP8MOE_HOST_DEVICE int row_bytes(int block) const { return std::min(depth - block * kBlockK, +kBlockK); }

  FP8MOE_HOST_DEVICE int panel_rows(int panel) const {
    return std::max(std::min(rows - panel * kPanelRows, +kPanelRows), 0);
  }

  FP8MOE_HOST_DEVICE int64_t block_offset(int panel, int block) const {
    return int64_t{panel} * kPanelRows * depth + int64_t{block} * kBlockK * panel_rows(panel);
  }

  FP8MOE_HOST_DEVICE int64_t offset(int row, int column) const {
    const int block = column / kBlockK;
    return block_offset(row / kPanelRows, block) + column % kVectorBytes +
           swizzled_offset(row % kPanelRows, column % kBlockK / kVectorBytes, row_bytes(block));
  }
};

// A tile pairs a gate panel with its up panel, or else two consecutive panels.
struct WeightLayout {
  MatrixLayout matrix;
  bool gated;

  FP8MOE_HOST_DEVICE int parts() const { return gated ? 2 : 1; }
  FP8MOE_HOST_DEVICE int64_t expert_bytes() const { return parts() * matrix.bytes(); }
  FP8MOE_HOST_DEVICE int tiles() const { return ceil_div(uint32_t(parts() * matrix.rows), kTileColumns); }
  FP8MOE_HOST_DEVICE bool has_half_panels(int tile) const { return gated && matrix.panel_rows(tile) <= kPanelRows / 2; }
  FP8MOE_HOST_DEVICE int panel(int tile, int half) const { return gated ? tile : kPanels * tile + half; }

  FP8MOE_HOST_DEVICE int64_t block_offset(int expert, int tile, int half, int block) const {
    return (gated ? 2 * expert + half : expert) * matrix.bytes() + matrix.block_offset(panel(tile, half), block);
  }
};

}  // namespace fp8moe::sm90::w8a8
