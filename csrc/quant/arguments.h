// What the quantizers, the dequantizer and the scale layouts take. Each launch serves a stack of matrices.
#pragma once

#include "common/math.h"
#include "common/params.h"

namespace fp8moe::quant {

constexpr int kPieceValues = kLaneValues;  // a lane handles a row in pieces of this many values

enum class Element : int { kBf16, kFp16, kFp32, kE8m0, kE4m3, kE2m1 };

static_assert(member_count(CodeType{}) == 2,
              "a new type of code needs an Element, and cases in readers.cuh, to_floats.cu and bindings/quantize.cpp");

// Nothing is empty. Rows and pieces are counted in 32 bits, and addresses in 64.
struct Extent {
  uint32_t matrices;
  uint32_t rows;
  uint32_t pieces;  // of a row; the last may be short
  int64_t columns;

  FP8MOE_HOST_DEVICE bool has_whole_pieces() const { return columns % kPieceValues == 0; }

  FP8MOE_HOST_DEVICE int values_in(uint32_t piece) const {
    return piece + 1 < pieces ? kPieceValues : (uint32_t(columns) - 1) % kPieceValues + 1;
  }
};

// Strides count elements, or bytes for e2m1.
struct Stack {
  const void* data;
  int64_t matrix_stride;
  int64_t row_stride;
  int64_t column_stride;
  Element type;

  FP8MOE_HOST_DEVICE int64_t row_start(uint32_t matrix, uint32_t row) const {
    return matrix * matrix_stride + row * row_stride;
  }
};

struct ScaleGrid {
  Stack scales;
  Divisor height;           // rows of values that share a scale
  uint32_t swizzled_tiles;  // across a matrix; 0 for plain scales
};

// Floats, or codes with their scales.
struct Source {
  Extent extent;
  Stack values;
  bool has_aligned_pieces;  // each is whole, contiguous, and can be loaded as vectors
  ScaleGrid grid;
  Divisor scale_pieces;        // of a row that share a scale
  const float* global_scales;  // null except for nvfp4

  FP8MOE_HOST_DEVICE bool is_quantized() const { return values.type >= Element::kE4m3; }
};

// The outputs are contiguous.
struct QuantizeParams {
  Source source;
  Format format;
  Rounding rounding;
  bool swizzles;
  uint8_t* codes;
  void* scales;
  float* matrix_scales;  // fp8_tensor's scales or nvfp4's global ones: written if there are `maxima`, and else read
  uint32_t* maxima;      // of each matrix, zeroed
};

void launch_matrix_maxima(const QuantizeParams& params, Stream stream);
void launch_quantize_matrices(const QuantizeParams& params, Stream stream);
void launch_quantize_rows(const QuantizeParams& params, Stream stream);
void launch_quantize_blocks(const QuantizeParams& params, Stream stream);
void launch_quantize_groups(const QuantizeParams& params, Stream stream);

void launch_dequantize(const Source& source, void* output, Element type, Stream stream);

struct SwizzleParams {
  Stack plain;  // of bytes
  uint8_t* swizzled;
  uint32_t matrices;
  uint32_t rows;
  uint32_t columns;
  uint32_t row_blocks;  // of 128 swizzled rows in a matrix
};

// One matrix whose rows are sorted by expert. Both outputs have an entry for each expert and one for the end.
struct ExpertRows {
  const int* counts;
  int experts;
  int* plain_starts;
  int* swizzled_starts;
};

void launch_swizzle(const SwizzleParams& params, Stream stream);
void launch_unswizzle(const SwizzleParams& params, Stream stream);
void launch_swizzle_experts(const SwizzleParams& params, const ExpertRows& experts, Stream stream);

// Writes 32-bit words [matrices, words, padded_rows]: a float32 scale each, or the exponents of four.
struct TransposeParams {
  ScaleGrid grid;
  uint32_t* output;
  uint32_t matrices;
  uint32_t rows;
  uint32_t padded_rows;
  uint32_t columns;
  uint32_t words;
  bool packs_exponents;
};

void launch_transpose_scales(const TransposeParams& params, Stream stream);

}  // namespace fp8moe::quant
