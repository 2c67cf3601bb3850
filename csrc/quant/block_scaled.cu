// Quantizes to fp8_block and fp8_channel. A CTA holds all the values of a scale in registers, so it reads them once.
#include "quant/steps.cuh"

namespace fp8moe::quant {
namespace {

template <class Reader>
__global__ __launch_bounds__(SquareWalk::kThreads, Reader::kResidentThreads / SquareWalk::kThreads)  //
    void square_kernel(QuantizeParams params, SquareWalk walk) {
  const Patch patch = walk.patch(blockIdx.x, threadIdx.x);
  typename Reader::Piece pieces[kPatchPieces];
  Reader::read(params.source, patch, pieces);
  const Scale<float> scale = FloatScaling{params.rounding}(block_maximum(patch_maximum(pieces)));
  if (threadIdx.x == 0) static_cast<float*>(params.scales)[blockIdx.x] = scale.stored;
  write_fp8_patch<Reader>(params, patch, pieces, scale.inverse);
}

// Only one pass over a long row stays in registers. The others are read again, from L2.
template <class Reader>
__global__ __launch_bounds__(RowWalk::kMaxThreads, Reader::kResidentThreads / RowWalk::kMaxThreads)  //
    void row_kernel(QuantizeParams params, RowWalk walk) {
  const auto patch_of = [&](uint32_t pass) { return walk.patch(blockIdx.x, threadIdx.x, pass); };
  typename Reader::Piece pieces[kPatchPieces];
  uint32_t largest = 0, pass = walk.passes;
#pragma unroll 1
  do {
    Reader::read(params.source, patch_of(--pass), pieces);
    largest = max(largest, patch_maximum(pieces));
  } while (pass > 0);
  largest = walk.thread_groups_are_warps() ? __reduce_max_sync(~0u, largest) : block_maximum(largest);
  const Scale<float> scale = FloatScaling{params.rounding}(largest);

  const Patch head = patch_of(0);
  const uint32_t rows = params.source.extent.rows;
  if (head.first.piece == 0 && head.first.row < rows) {
    static_cast<float*>(params.scales)[int64_t{head.matrix} * rows + head.first.row] = scale.stored;
  }
#pragma unroll 1
  while (true) {
    write_fp8_patch<Reader>(params, patch_of(pass), pieces, scale.inverse);
    if (++pass == walk.passes) return;
    Reader::read(params.source, patch_of(pass), pieces);
  }
}

}  // namespace

void launch_quantize_blocks(const QuantizeParams& params, Stream stream) {
  with_reader(params.source, [&]<class Reader>(Reader) {
    launch_walk(square_kernel<Reader>, params, SquareWalk(params.source.extent), stream);
  });
}

void launch_quantize_rows(const QuantizeParams& params, Stream stream) {
  const RowWalk walk(params.source.extent);
  with_reader(params.source, [&]<class Reader>(Reader) {
    launch<Overlap::kNone>(row_kernel<Reader>, {walk.blocks.count()}, walk.threads(), 0, stream, params, walk);
  });
}

}  // namespace fp8moe::quant
