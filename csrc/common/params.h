// Plain argument structs, and the launchers that take them. Kernels never see torch.
#pragma once

#include <cstdint>

#include "generated/abi.h"
#include "ptx/base.h"

struct CUstream_st;

namespace fp8moe {

using Stream = CUstream_st*;

constexpr int kVectorBytes = 16;               // kernels move rows in aligned pieces of this size
constexpr int kLaneValues = kVectorBytes / 2;  // one such piece of 16-bit values
constexpr int kGemms = 2;                      // of a layer

// Whether a kernel may start before the one ahead of it ends, which takes code compiled for Hopper or later.
enum class Overlap { kNone, kEarly, kEarlyIfAble };

// A contiguous array whose element type is known only at run time.
struct Array {
  const void* data;
  Scalar type;
};

// bf16 or fp16 rows. `stride` and `width` count values, and are whole vectors.
struct HalfRows {
  void* data;
  int64_t stride;
  int width;
  Scalar type;
};

// 16-bit rows, seen as strips of 256 columns. Tiled ones lie strip after strip, with each row's vectors swizzled as
// shared memory wants them, so that a GEMM's tile is one contiguous copy.
struct StripRows {
  static constexpr int kStripValues = 256;

  HalfRows rows;  // of the first strip
  int64_t strip_stride = kStripValues;
  bool is_tiled = false;

  // `column` is that of a vector's first value.
  constexpr uint16_t* at(uint32_t row, uint32_t column) const {
    const uint32_t in_strip = column % kStripValues ^ (row & (is_tiled ? 7 : 0)) * kLaneValues;
    uint16_t* const strip = static_cast<uint16_t*>(rows.data) + column / kStripValues * strip_stride;
    return strip + uint64_t{row} * uint32_t(rows.stride) + in_strip;
  }
};

// e4m3 rows with a scale for each group. `stride` is whole vectors, and `width` whole groups, padded with zeros.
struct Fp8Rows {
  uint8_t* data;
  float* scale;
  uint32_t scale_row_stride;  // scales are indexed in 32 bits, which is enough for 512 GB of values
  uint32_t scale_group_stride;
  uint32_t stride;
  int width;
};

// What the planning kernel leaves for the GEMMs.
struct Plan {
  RasterGroup* raster_groups;  // for each token tile, the raster group that it belongs to
  int* tile_count;
  int* most_rows;  // of any expert; optional
  int* counters;   // zeroed by the planning kernel
  int counter_count;
  int tile_rows;
};

struct QuantizeRowsParams {
  HalfRows input;
  Fp8Rows output;
  int rows;           // 0 when the caller quantized the tokens
  const int* counts;  // if set, only the first counts[e] of each `capacity` rows are read
  int capacity;
};

// Tokens that the caller quantized become bf16 rows.
struct DequantizeRowsParams {
  Fp8Rows input;
  HalfRows output;
  int rows;           // 0 when there are none
  const int* counts;  // as above
  int capacity;
};

// The expert of each (token, slot) pair.
struct Routing {
  Array ids;
  Array expert_map;  // data is null when ids are local already
  int64_t id_limit;
  int experts;
  int pairs;
};

constexpr int kPaddedRows = 8;

// Where a sorted row lies if each expert's begin at a multiple of kPaddedRows. `row` is such a multiple past its
// expert's first.
constexpr int64_t padded_row(int expert, int64_t row) {
  return (row + kPaddedRows - 1) / kPaddedRows * kPaddedRows + expert * kPaddedRows;
}

// Sorts the pairs by expert.
struct SortParams {
  Routing routing;
  Array weights;
  int top_k;
  int* row_of_pair;         // -1 for a pair without an expert
  int* padded_row_of_pair;  // likewise; optional
  int* token_of_row;
  float* weight_of_row;  // null unless the router weight applies to the input
  Plan plan;
};

// A dense layer's, as the caller has it.
struct Bias {
  Array values;
  int width;  // 0 when there is none
};

constexpr int kBiasTableMultiple = 256;  // every GEMM reads whole tiles of a table, and none is wider

// Plans rows that arrive grouped by expert: `capacity` apart, or back to back if that is 0.
struct CountParams {
  const int* counts;  // null for a dense layer, whose one expert has every row
  int experts;
  int capacity;
  int rows;
  Plan plan;
  Bias bias;
  float* bias_table;  // if there is a bias, gets it as floats, padded with zeros
};

struct CombineParams {
  StripRows rows;  // bf16
  HalfRows output;
  const int* row_of_pair;
  Array weights;  // data is null when the router weight went on the input
  float output_scale;
  int tokens;
  int top_k;
  int usual_slots;  // of a token, that have an expert on this GPU
  // If set, the GEMM counts here the token tiles that it has finished of each strip, and the combine runs beside it.
  const int* strips_done;
  const int* tile_count;
  bool discards_rows;  // tiled ones only
};

template <Overlap kOverlap>
void launch_combine(const CombineParams& params, Stream stream);

}  // namespace fp8moe
