// The 128x4 layout of one-byte scales that Blackwell's block-scaled MMA reads.
//
// A tile is 32 lines of 16 bytes. Line r holds four scales from each of the rows r, r + 32, r + 64 and r + 96.
#pragma once

#include "common/math.h"
#include "generated/abi.h"

namespace fp8moe::quant {

constexpr int kTileLines = 32;
constexpr int kLineRows = kSwizzleRows / kTileLines;
constexpr int kTileBytes = kSwizzleRows * kSwizzleColumns;

// `tiles` lie across the matrix, and make one row block.
FP8MOE_HOST_DEVICE int64_t swizzled_offset(uint32_t row, uint32_t column, uint32_t tiles) {
  const uint32_t in_line = row % kSwizzleRows / kTileLines * kSwizzleColumns + column % kSwizzleColumns;
  const uint32_t in_tile = row % kTileLines * (kTileBytes / kTileLines) + in_line;
  return (int64_t{row / kSwizzleRows} * tiles + column / kSwizzleColumns) * kTileBytes + in_tile;
}

// The first row of the two lines that share a 32-byte sector. Sectors are counted down the matrix.
FP8MOE_HOST_DEVICE uint32_t first_row_of_sector(uint32_t sector) {
  constexpr int kSectors = kTileLines / 2;
  return sector / kSectors * kSwizzleRows + sector % kSectors * 2;
}

}  // namespace fp8moe::quant
