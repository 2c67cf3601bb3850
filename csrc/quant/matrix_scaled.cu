// The largest magnitude of each matrix, which fp8_tensor and nvfp4 need first, and the quantizer for fp8_tensor.
#include "quant/steps.cuh"

namespace fp8moe::quant {
namespace {

constexpr int kThreads = SpanWalk::kThreads;
constexpr int kMaximumPatches = 4;  // a thread's; every CTA of a matrix ends with an atomic on the same word

// Runs backwards, so that the quantizer after it starts on what is still in L2.
template <class Reader>
__global__ __launch_bounds__(kThreads, Reader::kResidentThreads / kThreads)  //
    void maximum_kernel(QuantizeParams params, SpanWalk walk, Blocks blocks) {
  const uint32_t block = gridDim.x - 1 - blockIdx.x, matrix = blocks.matrix(block);
  uint32_t largest = 0;
#pragma unroll 1
  for (int i = 0; i < kMaximumPatches; ++i) {
    typename Reader::Piece pieces[kPatchPieces];
    Reader::read(params.source, walk.patch(matrix, blocks.in_matrix(block) * kMaximumPatches + i, threadIdx.x), pieces);
    largest = max(largest, patch_maximum(pieces));
  }
  largest = block_maximum(largest);
  if (threadIdx.x == 0) atomicMax(params.maxima + matrix, largest);
}

template <class Reader>
__global__ __launch_bounds__(kThreads, Reader::kResidentThreads / kThreads)  //
    void matrix_kernel(QuantizeParams params, SpanWalk walk) {
  const Patch patch = walk.patch(blockIdx.x, threadIdx.x);
  typename Reader::Piece pieces[kPatchPieces];
  Reader::read(params.source, patch, pieces);
  const FloatScaling scaling{params.rounding};
  const float scale = matrix_scale(params, patch, [&](uint32_t maximum) { return scaling.stored(maximum); });
  write_fp8_patch<Reader>(params, patch, pieces, inverse_of(scale));
}

}  // namespace

void launch_matrix_maxima(const QuantizeParams& params, Stream stream) {
  const QuantizeParams joined = with_rows_joined(params, kPieceValues);
  const Extent& extent = joined.source.extent;
  const SpanWalk walk(extent);
  const Blocks blocks(extent.matrices, ceil_div(walk.blocks.count() / extent.matrices, kMaximumPatches));
  with_reader(params.source, [&]<class Reader>(Reader) {
    launch<Overlap::kNone>(maximum_kernel<Reader>, {blocks.count()}, kThreads, 0, stream, joined, walk, blocks);
  });
}

void launch_quantize_matrices(const QuantizeParams& params, Stream stream) {
  const QuantizeParams joined = with_rows_joined(params, kPieceValues);
  with_reader(params.source, [&]<class Reader>(Reader) {
    launch_walk(matrix_kernel<Reader>, joined, SpanWalk(joined.source.extent), stream);
  });
}

}  // namespace fp8moe::quant
