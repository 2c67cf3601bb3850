// Moves scales into the layouts that other libraries' GEMMs read: the 128x4 swizzle, and DeepGEMM's transposed words.
#include "common/launch.cuh"
#include "quant/stored.cuh"

namespace fp8moe::quant {
namespace {

constexpr int kThreads = 256;

// A thread takes one 16-byte line. Pairs of threads fill a sector, and a warp runs along the plain rows.
struct LineWalk {
  struct Line {
    uint32_t matrix;
    uint32_t row;
    uint32_t column;
  };

  Divisor tiles;
  Blocks blocks;

  explicit LineWalk(const SwizzleParams& params)
      : tiles(ceil_div(params.columns, kSwizzleColumns)),
        blocks(params.matrices, ceil_div(checked_count(int64_t{params.row_blocks} * tiles.value() * kTileLines,
                                                       "runs of 16 scales in a matrix"),
                                         kThreads)) {}

  FP8MOE_DEVICE Line own_line() const {
    const uint32_t index = blocks.in_matrix(blockIdx.x) * kThreads + threadIdx.x;
    return {blocks.matrix(blockIdx.x), first_row_of_sector(index / 2 / tiles) + index % 2,
            index / 2 % tiles * kSwizzleColumns};
  }

  FP8MOE_DEVICE uint4* swizzled(const SwizzleParams& params, const Line& line) const {
    const int64_t matrix_start = int64_t{line.matrix} * params.row_blocks * tiles.value() * kTileBytes;
    return reinterpret_cast<uint4*>(params.swizzled + matrix_start +
                                    swizzled_offset(line.row, line.column, tiles.value()));
  }
};

// Calls visit(word, byte, index in the plain scales) for all of a line but its padding.
template <class Visit>
FP8MOE_DEVICE void for_each_scale(const SwizzleParams& params, const LineWalk::Line& line, uint32_t end_row,
                                  Visit visit) {
#pragma unroll
  for (int word = 0; word < kLineRows; ++word) {
#pragma unroll
    for (int byte = 0; byte < kSwizzleColumns; ++byte) {
      const uint32_t row = line.row + word * kTileLines, column = line.column + byte;
      if (row >= end_row || column >= params.columns) continue;
      visit(word, byte, params.plain.row_start(line.matrix, row) + column * params.plain.column_stride);
    }
  }
}

// Moves a line from the swizzled rows to its expert's plain rows, and returns their end.
FP8MOE_DEVICE uint32_t locate(const ExpertRows& experts, LineWalk::Line& line) {
  int expert = 0;  // the last that starts at or before the line
  for (int end = experts.experts + 1; end - expert > 1;) {
    const int middle = (expert + end) / 2;
    (uint32_t(experts.swizzled_starts[middle]) <= line.row ? expert : end) = middle;
  }
  if (expert == experts.experts) return 0;
  line.row -= experts.swizzled_starts[expert] - experts.plain_starts[expert];
  return experts.plain_starts[expert + 1];
}

__global__ __launch_bounds__(kThreads, 4) void swizzle_kernel(SwizzleParams params, ExpertRows experts, LineWalk walk) {
  LineWalk::Line line = walk.own_line();
  if (line.row / kSwizzleRows >= params.row_blocks) return;
  uint4* const target = walk.swizzled(params, line);
  const uint32_t end_row = experts.swizzled_starts ? locate(experts, line) : params.rows;
  uint32_t words[kLineRows] = {};
  for_each_scale(params, line, end_row, [&](int word, int byte, int64_t index) {
    words[word] |= uint32_t{__ldg(static_cast<const uint8_t*>(params.plain.data) + index)} << 8 * byte;
  });
  *target = {words[0], words[1], words[2], words[3]};
}

__global__ __launch_bounds__(kThreads, 4) void unswizzle_kernel(SwizzleParams params, LineWalk walk) {
  const LineWalk::Line line = walk.own_line();
  if (line.row >= params.rows) return;
  const uint4 vector = *walk.swizzled(params, line);
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
  uint8_t* const plain = static_cast<uint8_t*>(const_cast<void*>(params.plain.data));
  for_each_scale(params, line, params.rows,
                 [&](int word, int byte, int64_t index) { plain[index] = words[word] >> 8 * byte; });
}

// The sum over this lane and those before it, held to `limit`, which is below 2^31 so that no step overflows.
FP8MOE_DEVICE uint32_t running_sum(uint32_t value, uint32_t before, uint32_t limit) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x >= distance) value = min(value + earlier, limit);
  }
  return min(value + before, limit);
}

// One warp. Negative counts are 0, and rows beyond the end are dropped.
__global__ __launch_bounds__(32, 1) void expert_starts_kernel(ExpertRows experts, uint32_t rows) {
  uint32_t plain = 0, swizzled = 0;
  if (threadIdx.x == 0) experts.plain_starts[0] = experts.swizzled_starts[0] = 0;
  for (int first = 0; first < experts.experts; first += 32) {
    const int expert = first + threadIdx.x;
    const uint32_t count = expert < experts.experts ? max(experts.counts[expert], 0) : 0;
    const uint32_t end = running_sum(count, plain, rows), end_before = __shfl_up_sync(~0u, end, 1);
    const uint32_t padded = round_up(end - (threadIdx.x == 0 ? plain : end_before), kSwizzleRows);
    const uint32_t swizzled_end = running_sum(padded, swizzled, INT32_MAX);
    if (expert < experts.experts) {
      experts.plain_starts[expert + 1] = end;
      experts.swizzled_starts[expert + 1] = swizzled_end;
    }
    plain = __shfl_sync(~0u, end, 31);
    swizzled = __shfl_sync(~0u, swizzled_end, 31);
  }
}

// As e8m0. Any scale that its exponent does not stand for is NaN, since an error would take a sync.
FP8MOE_DEVICE uint32_t exponent_or_nan(uint32_t bits) {
  const uint32_t exponent = bits >> kMantissaBits & 0xff;
  return bits == 0 || bits == bits_of(decode_e8m0(exponent)) ? exponent : kE8m0Nan;
}

__global__ __launch_bounds__(kThreads, 4) void transpose_kernel(TransposeParams params, Divisor padded_rows,
                                                                Blocks blocks) {
  const uint32_t matrix = blocks.matrix(blockIdx.x), index = blocks.in_matrix(blockIdx.x) * kThreads + threadIdx.x;
  const uint32_t word = index / padded_rows, row = index % padded_rows;
  if (word >= params.words) return;
  const auto scale_bits = [&](uint32_t column) -> uint32_t {
    if (row >= params.rows || column >= params.columns) return 0;
    const float scale = decode_scale(load_scale(params.grid, matrix, row, column), params.grid.scales.type);
    return bits_of(scale != scale ? not_a_number() : scale);
  };
  uint32_t result = params.packs_exponents ? 0 : scale_bits(word);
  if (params.packs_exponents) {
#pragma unroll
    for (int i = 0; i < 4; ++i) result |= exponent_or_nan(scale_bits(4 * word + i)) << 8 * i;
  }
  params.output[int64_t{matrix} * params.words * params.padded_rows + index] = result;
}

void launch_lines(const SwizzleParams& params, const ExpertRows& experts, Stream stream) {
  const LineWalk walk(params);
  launch<Overlap::kNone>(swizzle_kernel, {walk.blocks.count()}, kThreads, 0, stream, params, experts, walk);
}

}  // namespace

void launch_swizzle(const SwizzleParams& params, Stream stream) { launch_lines(params, {}, stream); }

void launch_unswizzle(const SwizzleParams& params, Stream stream) {
  const LineWalk walk(params);
  launch<Overlap::kNone>(unswizzle_kernel, {walk.blocks.count()}, kThreads, 0, stream, params, walk);
}

void launch_swizzle_experts(const SwizzleParams& params, const ExpertRows& experts, Stream stream) {
  launch<Overlap::kNone>(expert_starts_kernel, {1}, 32, 0, stream, experts, params.rows);
  if (params.row_blocks > 0 && params.columns > 0) launch_lines(params, experts, stream);
}

void launch_transpose_scales(const TransposeParams& params, Stream stream) {
  const uint32_t words = checked_count(int64_t{params.words} * params.padded_rows, "scales in a matrix");
  const Blocks blocks(params.matrices, ceil_div(words, kThreads));
  launch<Overlap::kNone>(transpose_kernel, {blocks.count()}, kThreads, 0, stream, params, Divisor(params.padded_rows),
                         blocks);
}

}  // namespace fp8moe::quant
