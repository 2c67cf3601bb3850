// What every family's weights and tiles have in common. A panel is 128 weight rows, and an item's weight tile is two
// panels.
#pragma once

#include "common/math.h"
#include "common/params.h"

namespace fp8moe::sm90 {

constexpr int kTileColumns = kPanels * kPanelRows;
constexpr int kSwizzleRows = 8;
constexpr int kVectorFloats = kVectorBytes / sizeof(float);

// Where a 16-byte vector of a block lies, under wgmma's 128-byte or 64-byte swizzle.
FP8MOE_HOST_DEVICE constexpr int swizzled_offset(int row, int vector, int row_bytes) {
  const int plain = row * row_bytes + vector * kVectorBytes;
  return plain ^ (plain >> 3 & (row_bytes - kVectorBytes));
}

}  // namespace fp8moe::sm90
