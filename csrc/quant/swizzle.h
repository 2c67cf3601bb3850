// The 128x4 layout of one-byte scales that Blackwell's block-scaled MMA reads.
//
// A tile is 32 lines of 16 bytes. Line r holds four scales from each of the rows r, r + 32, r + 64 and r + 96.
#pragma once

#include "common/math.h"

namespace fp8moe::quant {

constexpr int kTileRows = 128;
constexpr int kTileColumns = 4;
constexpr int kTileLines = 32;
constexpr int kLineRows = kTileRows / kTileLines;
constexpr int kTileBytes = kTileRows * kTileColumns;

// `tiles` lie across the matrix, and make one row block.
FP8MOE_HOST_DEVICE int64_t swizzled_offset(uint32_t row, uint32_t column, uint32_t tiles) {
  const uint32_t in_line = row % kTileRows / kTileLines * kTileColumns + column % kTileColumns;
  const uint32_t in_tile = row % kTileLines * (kTileBytes / kTileLines) + in_line;
  return (int64_t{row / kTileRows} * tiles + column / kTileColumns) * kTileBytes + in_tile;
}

// The first row of the two lines that share a 32-byte sector. Sectors are counted down the matrix.
FP8MOE_HOST_DEVICE uint32_t first_row_of_sector(uint32_t sector) {
  constexpr int kSectors = kTileLines / 2;
  return sector / kSectors * kTileRows + sector % kSectors * 2;
}

}  // namespace fp8moe::quant
