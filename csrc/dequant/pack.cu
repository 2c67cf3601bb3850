// Rearranges a checkpoint's codes and scales into the blocks of layout.h.
#include "common/launch.cuh"
#include "dequant/arguments.h"

namespace fp8moe::dequant {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;

// Float scales arrive relative to their row's largest. Smaller ones than this could overflow the accumulators, whose
// unit they become, and count as zero.
constexpr float kSmallestScale = 0x1p-80f;

// One row of the checkpoint. It is read by the element, since it may have any strides.
template <class Decoder>
class SourceRow {
 public:
  using Codes = Decoder::Codes;
  using Scale = Decoder::Scale;

  FP8MOE_DEVICE SourceRow(const PackParams& params, int expert, int row)
      : params_(params),
        codes_(start<uint8_t>(params.codes, expert, row)),
        scales_(start<Scale>(params.scales, expert, row / params.scale_height)) {}

  FP8MOE_DEVICE uint32_t code(int column) const {
    if (column >= params_.columns) return 0;
    constexpr int kPerByte = 8 / Codes::kBits;
    const uint32_t byte = codes_[column / kPerByte * params_.codes.column_stride];
    return byte >> column % kPerByte * Codes::kBits & ((1 << Codes::kBits) - 1);
  }

  // Padding repeats the last scale.
  FP8MOE_DEVICE Scale scale(int column) const {
    return scales_[min(column, params_.columns - 1) / params_.scale_width * params_.scales.column_stride];
  }

  FP8MOE_DEVICE bool has_zero_scale(int column) const {
    if constexpr (Decoder::kScaling == Scaling::kFloat) return scale(column) < kSmallestScale;
    if constexpr (Decoder::kScaling == Scaling::kE4m3) return (scale(column) & 0x7f) == 0;
    return false;
  }

  // Among the blocks that are not all zero. The whole warp calls this.
  FP8MOE_DEVICE int largest_exponent() const {
    uint32_t largest = 0;
    for (int column = threadIdx.x % 32; column < params_.columns; column += 32) {
      if (code(column) << (33 - Codes::kBits)) largest = max(largest, uint32_t(scale(column)));
    }
    return __reduce_max_sync(~0u, largest);
  }

  FP8MOE_DEVICE Scale stored_scale(int column, int largest_exponent) const {
    if constexpr (Decoder::kScaling == Scaling::kExponent) {
      return Decoder::store(scale(column), largest_exponent);
    } else if constexpr (Decoder::kScaling == Scaling::kE4m3) {
      return Decoder::store(scale(column));
    } else {
      return has_zero_scale(column) ? 0.0f : scale(column);
    }
  }

 private:
  template <class T>
  static FP8MOE_DEVICE const T* start(const Strided& array, int expert, int row) {
    return static_cast<const T*>(array.data) + expert * array.expert_stride + row * array.row_stride;
  }

  const PackParams& params_;
  const uint8_t* codes_;
  const Scale* scales_;
};

// A warp packs one row. No word or scale holds anything of another row, so pieces may meet anywhere.
// Without a stated number of blocks for each SM, ptxas spills to fit more of them.
template <class Decoder>
__global__ void __launch_bounds__(kThreads, 4) pack_kernel(const __grid_constant__ PackParams params) {
  using Codes = Decoder::Codes;
  using Layout = BlockCodes<Codes>;
  const int expert = blockIdx.y, row = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= params.rows) return;
  const SourceRow<Decoder> source(params, expert, row);
  const PackedRow place = packed_row(params.first_row + row, params.gate_rows);
  const int64_t slab = int64_t{expert} * params.shape.slabs + place.slab;
  const auto block = [&](int chunk) {
    const BlockOrder order{params.shape.slabs, params.shape.chunks, params.panel_slabs};
    return params.blocks + order.index(expert, place.slab, chunk) * Decoder::kBlockBytes;
  };

  for (int index = lane; index < params.shape.chunks * Layout::kRowWords; index += 32) {
    const int chunk = index / Layout::kRowWords, word = index % Layout::kRowWords;
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < 2 * Codes::kPairs; ++i) {
      const int column = chunk * kChunk + Layout::column(word, i);
      if (!source.has_zero_scale(column)) codes |= source.code(column) << i * Codes::kBits;
    }
    *reinterpret_cast<uint32_t*>(block(chunk) + Layout::offset(place, word)) = encode<Codes>(codes);
  }

  if constexpr (Decoder::kScaling != Scaling::kNone) {
    if (place.group >= Decoder::kScaleGroups || place.member >= Decoder::kScaleMembers) return;  // another row's serve
    int largest = 0;
    if constexpr (Decoder::kScaling == Scaling::kExponent) {
      largest = source.largest_exponent();
      if (lane == 0) params.row_exponent[slab * kSlabRows + place.group * kGroupRows + place.member] = largest;
    }
    for (int index = lane; index < params.shape.chunks * Decoder::kScaleSteps; index += 32) {
      uint8_t* target =
          block(index / Decoder::kScaleSteps) + Decoder::scale_offset(place, index % Decoder::kScaleSteps);
      *reinterpret_cast<Decoder::Scale*>(target) = source.stored_scale(index * Decoder::kScaleColumns, largest);
    }
  }
}

}  // namespace

void launch_pack(const PackParams& params, DecoderId decoder, Stream stream) {
  const dim3 grid(ceil_div(params.rows, kWarps), params.experts);
  with_decoder(decoder, [&]<class Decoder>(Decoder) { pack_kernel<Decoder><<<grid, kThreads, 0, stream>>>(params); });
  check_cuda(cudaGetLastError());
}

}  // namespace fp8moe::dequant
