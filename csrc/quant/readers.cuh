// Brings a thread's patch into registers. Whatever lies outside the matrix reads as zero.
#pragma once

#include "quant/group.cuh"
#include "quant/stored.cuh"

namespace fp8moe::quant {

// Threads that an SM should hold, which sets their registers. Other GPUs' code needs more of those than Hopper's.
#if __CUDA_ARCH__ == 900
constexpr int kHalfResidents = 1536, kFloatResidents = 1024;
#else
constexpr int kHalfResidents = 1024, kFloatResidents = 512;
#endif

// Values stay packed until they are encoded, which lets more warps be resident.
template <Scalar kType>
struct HalfPiece {
  using Value = uint16_t;
  static constexpr int kResidentThreads = kHalfResidents;

  uint4 pairs;

  static FP8MOE_DEVICE HalfPiece load(const Value* first) { return {__ldg(reinterpret_cast<const uint4*>(first))}; }

  FP8MOE_DEVICE uint32_t maximum() const {
    return bits_of(unpack_pair<kType>(largest_magnitude({pairs.x, pairs.y, pairs.z, pairs.w})).x);
  }

  FP8MOE_DEVICE Floats floats() const {
    const float2 a = unpack_pair<kType>(pairs.x), b = unpack_pair<kType>(pairs.y);
    const float2 c = unpack_pair<kType>(pairs.z), d = unpack_pair<kType>(pairs.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }
};

struct FloatPiece {
  using Value = float;
  static constexpr int kResidentThreads = kFloatResidents;

  Floats values;

  static FP8MOE_DEVICE FloatPiece load(const Value* first) {
    const float4* vectors = reinterpret_cast<const float4*>(first);
    const float4 a = __ldg(vectors), b = __ldg(vectors + 1);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  FP8MOE_DEVICE uint32_t maximum() const {
    uint32_t largest = 0;
#pragma unroll
    for (float value : values) largest = max(largest, bits_of(value) & kMagnitudeMask);
    return largest;
  }

  FP8MOE_DEVICE Floats floats() const { return values; }
};

// Floats whose pieces are aligned.
template <class VectorPiece>
struct VectorReader {
  using Piece = VectorPiece;
  static constexpr int kResidentThreads = Piece::kResidentThreads;
  static constexpr bool kHasWholePieces = true;

  static FP8MOE_DEVICE void read(const Source& source, const Patch& patch, Piece (&pieces)[kPatchPieces]) {
    const Stack& values = source.values;
    const auto* const matrix =
        static_cast<const typename Piece::Value*>(values.data) + values.row_start(patch.matrix, 0);
#pragma unroll
    for (int i = 0; i < kPatchPieces; ++i) {
      const auto* const first = matrix + patch.offset(i, values.row_stride, kPieceValues);
      pieces[i] = patch.at(i).is_in(source.extent) ? Piece::load(first) : Piece{};
    }
  }
};

// Everything else: floats with any strides, and quantized values.
struct GeneralReader {
  using Piece = FloatPiece;
  static constexpr int kResidentThreads = 512;
  static constexpr bool kHasWholePieces = false;

  // Pieces shift through the array, which keeps it in registers without four copies of this much code.
  static FP8MOE_DEVICE void read(const Source& source, const Patch& patch, Piece (&pieces)[kPatchPieces]) {
#pragma unroll
    for (Piece& piece : pieces) piece = {};
#pragma unroll 1
    for (int i = 0; i < kPatchPieces; ++i) {
#pragma unroll
      for (int j = 1; j < kPatchPieces; ++j) pieces[j - 1] = pieces[j];
      const Place place = patch.at(i);
      pieces[kPatchPieces - 1] = {place.is_in(source.extent) ? read_piece(source, patch.matrix, place) : Floats{}};
    }
  }

 private:
  static FP8MOE_DEVICE Floats read_piece(const Source& source, uint32_t matrix, Place place) {
    const int count = source.extent.values_in(place.piece);
    Floats values = !source.is_quantized()                 ? gather(source.values, matrix, place, count)
                    : source.values.type == Element::kE4m3 ? dequantize<Fp8>(source, matrix, place)
                                                           : dequantize<Fp4>(source, matrix, place);
#pragma unroll
    for (int i = 1; i < kPieceValues; ++i) values[i] = i < count ? values[i] : 0.0f;
    return values;
  }

  // A short piece repeats its last value.
  static FP8MOE_DEVICE Floats gather(const Stack& stack, uint32_t matrix, Place place, int count) {
    const int64_t first = stack.row_start(matrix, place.row) + place.piece * stack.column_stride * kPieceValues;
    const auto load_all = [&]<class Bits>(const Bits* data, Element type) {
      Floats values;
#pragma unroll
      for (int i = 0; i < kPieceValues; ++i) {
        values[i] = decode_float(__ldg(data + first + min(i, count - 1) * stack.column_stride), type);
      }
      return values;
    };
    if (stack.type == Element::kFp32) return load_all(static_cast<const uint32_t*>(stack.data), Element::kFp32);
    return load_all(static_cast<const uint16_t*>(stack.data), stack.type);
  }

  template <class Codes>
  static FP8MOE_DEVICE Floats dequantize(const Source& source, uint32_t matrix, Place place) {
    StoredPiece<Codes> piece;
    piece.load(source, matrix, place);
    return piece.decode(source, load_global_scale(source, matrix));
  }
};

template <class Use>
void with_reader(const Source& source, Use use) {
  if (source.is_quantized() || !source.has_aligned_pieces) return use(GeneralReader{});
  if (source.values.type == Element::kBf16) return use(VectorReader<HalfPiece<Scalar::kBf16>>{});
  if (source.values.type == Element::kFp16) return use(VectorReader<HalfPiece<Scalar::kFp16>>{});
  use(VectorReader<FloatPiece>{});
}

}  // namespace fp8moe::quant
