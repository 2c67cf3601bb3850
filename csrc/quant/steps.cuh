// The steps that all quantizers share once they have read a patch.
#pragma once

#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "quant/readers.cuh"
#include "quant/scaling.h"

namespace fp8moe::quant {

template <class Piece>
FP8MOE_DEVICE uint32_t patch_maximum(const Piece (&pieces)[kPatchPieces]) {
  uint32_t largest = 0;
#pragma unroll
  for (const Piece& piece : pieces) largest = max(largest, piece.maximum());
  return largest;
}

// The given scale of a patch's matrix, or the one that its maximum implies, which the first thread also stores.
template <class Rule>
FP8MOE_DEVICE float matrix_scale(const QuantizeParams& params, const Patch& patch, Rule scale_of_maximum) {
  if (!params.maxima) return params.matrix_scales[patch.matrix];
  const float scale = scale_of_maximum(__ldg(params.maxima + patch.matrix));
  if (patch.first.row == 0 && patch.first.piece == 0) params.matrix_scales[patch.matrix] = scale;
  return scale;
}

template <class Codes, class Reader>
FP8MOE_DEVICE void write_piece(const QuantizeParams& params, const Patch& patch, int i,
                               const typename Reader::Piece& piece, float inverse_scale) {
  using Word = typename Codes::Word;
  Floats values = piece.floats();
#pragma unroll
  for (float& value : values) value = multiply(value, inverse_scale);
  const Word codes = Codes::encode(values);

  const Extent& extent = params.source.extent;
  const Place place = patch.at(i);
  if (!place.is_in(extent)) return;
  if (Reader::kHasWholePieces || extent.has_whole_pieces()) {
    Word* const words = reinterpret_cast<Word*>(params.codes) + uint64_t{patch.matrix} * extent.rows * extent.pieces;
    words[patch.offset(i, extent.pieces, 1)] = codes;
    return;
  }
  const int64_t row_bytes = extent.columns / (8 / Codes::kBits);
  uint8_t* const bytes =
      params.codes + row_bytes * extent.rows * patch.matrix + patch.offset(i, row_bytes, sizeof(Word));
#pragma unroll 1
  for (int j = 0; j < extent.values_in(place.piece) * Codes::kBits / 8; ++j) bytes[j] = codes >> 8 * j;
}

template <class Reader>
FP8MOE_DEVICE void write_fp8_patch(const QuantizeParams& params, const Patch& patch,
                                   const typename Reader::Piece (&pieces)[kPatchPieces], float inverse_scale) {
#pragma unroll
  for (int i = 0; i < kPatchPieces; ++i) {
    write_piece<Fp8, Reader>(params, patch, i, pieces[i], inverse_scale);
  }
}

template <class Params, class Walk>
void launch_walk(void (*kernel)(Params, Walk), const Params& params, const Walk& walk, Stream stream) {
  launch<Overlap::kNone>(kernel, {walk.blocks.count()}, Walk::kThreads, 0, stream, params, walk);
}

}  // namespace fp8moe::quant
