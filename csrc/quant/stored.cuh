// Reads what a QTensor stores, in any format and with any strides. Loading is apart from decoding, so that a thread can
// start several loads before it waits for one.
#pragma once

#include "common/convert.cuh"
#include "quant/minifloats.h"
#include "quant/walks.h"

namespace fp8moe::quant {

FP8MOE_DEVICE uint32_t load_bits(const Stack& stack, int64_t index) {
  if (stack.type == Element::kFp32) return __ldg(static_cast<const uint32_t*>(stack.data) + index);
  if (stack.type < Element::kFp32) return __ldg(static_cast<const uint16_t*>(stack.data) + index);
  return __ldg(static_cast<const uint8_t*>(stack.data) + index);
}

FP8MOE_DEVICE float decode_float(uint32_t bits, Element type) {
  if (type == Element::kFp32) return float_of(bits);
  return type == Element::kBf16 ? unpack_pair<Scalar::kBf16>(bits).x : unpack_pair<Scalar::kFp16>(bits).x;
}

FP8MOE_DEVICE float decode_scale(uint32_t bits, Element type) {
  if (type <= Element::kFp32) return decode_float(bits, type);
  return type == Element::kE8m0 ? decode_e8m0(bits) : Fp8::decode(bits);
}

// `row` is a row of values, and `column` a column of scales.
FP8MOE_DEVICE uint32_t load_scale(const ScaleGrid& grid, uint32_t matrix, uint32_t row, uint32_t column) {
  const Stack& scales = grid.scales;
  const int64_t index = grid.swizzled_tiles
                            ? scales.row_start(matrix, 0) + swizzled_offset(row, column, grid.swizzled_tiles)
                            : scales.row_start(matrix, row / grid.height) + column * scales.column_stride;
  return load_bits(scales, index);
}

template <class Codes>
struct StoredPiece {
  using Word = typename Codes::Word;

  Word codes = 0;
  uint32_t scale = 0;

  FP8MOE_DEVICE void load(const Source& source, uint32_t matrix, Place place) {
    const Stack& values = source.values;
    const uint8_t* row = static_cast<const uint8_t*>(values.data) + values.row_start(matrix, place.row);
    if (source.has_aligned_pieces) {
      codes = __ldg(reinterpret_cast<const Word*>(row) + place.piece);
    } else {
      const int bytes = source.extent.values_in(place.piece) * Codes::kBits / 8;
#pragma unroll 1
      for (int i = 0; i < bytes; ++i) {
        codes |= Word{__ldg(row + (int64_t{place.piece} * int{sizeof(Word)} + i) * values.column_stride)} << 8 * i;
      }
    }
    scale = load_scale(source.grid, matrix, place.row, place.piece / source.scale_pieces);
  }

  FP8MOE_DEVICE Floats decode(const Source& source, float global_scale) const {
    const float factor = decode_scale(scale, source.grid.scales.type);
    Floats values;
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) {
      values[i] = multiply(Codes::decode(codes >> Codes::kBits * i), factor);
      if (std::is_same_v<Codes, Fp4>) values[i] = multiply(values[i], global_scale);
    }
    return values;
  }
};

FP8MOE_DEVICE float load_global_scale(const Source& source, uint32_t matrix) {
  return source.global_scales ? __ldg(source.global_scales + matrix) : 1.0f;
}

}  // namespace fp8moe::quant
