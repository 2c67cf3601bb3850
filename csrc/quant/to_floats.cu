// Dequantizes any format to contiguous bf16, fp16 or float32.
#include "common/launch.cuh"
#include "quant/stored.cuh"

namespace fp8moe::quant {
namespace {

template <Scalar kType>
FP8MOE_DEVICE void write_floats(const Extent& extent, void* output, uint32_t matrix, Place place,
                                const Floats& values) {
  using Bits = std::conditional_t<kType == Scalar::kFp32, uint32_t, uint16_t>;
  constexpr int kWords = kPieceValues * sizeof(Bits) / 4, kWordValues = kPieceValues / kWords;
  uint32_t words[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    words[i] = kType == Scalar::kFp32 ? bits_of(values[i])
                                      : pack_pair<kType>(values[kWordValues * i], values[kWordValues * i | 1]);
  }
  const int64_t row = int64_t{matrix} * extent.rows + place.row;
  Bits* const target = static_cast<Bits*>(output) + row * extent.columns + int64_t{place.piece} * kPieceValues;
  if (extent.has_whole_pieces()) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      reinterpret_cast<uint4*>(target)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kPieceValues; ++i) {
    if (i < extent.values_in(place.piece)) target[i] = words[i / kWordValues] >> i % kWordValues * 16;
  }
}

template <class Codes, Scalar kType>
__global__ __launch_bounds__(SpanWalk::kThreads, 5) void dequantize_kernel(Source source, void* output, SpanWalk walk) {
  const Patch patch = walk.patch(blockIdx.x, threadIdx.x);
  const float global_scale = load_global_scale(source, patch.matrix);
  StoredPiece<Codes> pieces[kPatchPieces];
#pragma unroll
  for (int i = 0; i < kPatchPieces; ++i) {
    if (patch.at(i).is_in(source.extent)) pieces[i].load(source, patch.matrix, patch.at(i));
  }
#pragma unroll
  for (int i = 0; i < kPatchPieces; ++i) {
    if (!patch.at(i).is_in(source.extent)) return;
    write_floats<kType>(source.extent, output, patch.matrix, patch.at(i), pieces[i].decode(source, global_scale));
  }
}

template <class Codes>
auto kernel_for(Element type) {
  if (type == Element::kBf16) return dequantize_kernel<Codes, Scalar::kBf16>;
  return type == Element::kFp16 ? dequantize_kernel<Codes, Scalar::kFp16> : dequantize_kernel<Codes, Scalar::kFp32>;
}

}  // namespace

void launch_dequantize(const Source& source, void* output, Element type, Stream stream) {
  const SpanWalk walk(source.extent);
  const auto kernel = source.values.type == Element::kE4m3 ? kernel_for<Fp8>(type) : kernel_for<Fp4>(type);
  launch<Overlap::kNone>(kernel, {walk.blocks.count()}, SpanWalk::kThreads, 0, stream, source, output, walk);
}

}  // namespace fp8moe::quant
