// Rearranges a checkpoint's e4m3 codes into the layout of layout.h.
#include "common/launch.cuh"
#include "sm90/w8a8/arguments.h"

namespace fp8moe::sm90::w8a8 {
namespace {

constexpr int kPackThreads = 256;

// A thread moves one vector. It reads bytes, since the source may have any strides.
__global__ void pack_kernel(const PackParams params, const MatrixLayout layout) {
  const int64_t first = (int64_t{blockIdx.x} * kPackThreads + threadIdx.x) * kVectorBytes;
  if (first >= layout.bytes()) return;
  const int row = first / layout.depth, column = first % layout.depth;
  const uint8_t* source = params.source + blockIdx.y * params.expert_stride + row * params.row_stride;
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i) {
    if (row < params.rows && column + i < params.depth) {
      words[i / 4] |= uint32_t{source[(column + i) * params.column_stride]} << i % 4 * 8;
    }
  }
  uint8_t* target = params.packed + blockIdx.y * params.packed_stride + layout.offset(row, column);
  *reinterpret_cast<uint4*>(target) = {words[0], words[1], words[2], words[3]};
}

}  // namespace

void launch_pack(const PackParams& params, Stream stream) {
  const MatrixLayout layout = MatrixLayout::of(params.rows, params.depth);
  const dim3 grid(ceil_div(layout.bytes(), kPackThreads * kVectorBytes), params.experts);
  pack_kernel<<<grid, kPackThreads, 0, stream>>>(params, layout);
  check_cuda(cudaGetLastError());
}

}  // namespace fp8moe::sm90::w8a8
