// Rearranges a checkpoint's codes and scales into the blocks of layout.h.
#include "common/launch.cuh"
#include "dequant/source_row.cuh"

namespace fp8moe::dequant {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;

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
    return params.blocks + order.index(expert, place.slab, chunk) * Decoder::kStoredBytes;
  };

  for (int index = lane; index < params.shape.chunks * Layout::kRowWords; index += 32) {
    const int chunk = index / Layout::kRowWords, word = index % Layout::kRowWords;
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < 2 * Codes::kPairs; ++i)
      codes |= source.stored_code(chunk * kChunk + Layout::column(word, i)) << i * Codes::kBits;
    *reinterpret_cast<uint32_t*>(block(chunk) + Layout::offset(place, word)) = encode<Codes>(codes);
  }

  if (kHasRowExponents<Decoder> && lane == 0)
    params.row_exponent[slab * kSlabRows + place.group * kGroupRows + place.member] = source.exponent;
  if constexpr (kHasRecords<Decoder>) {
    const BlockOrder order{params.shape.slabs, params.slab_records, params.panel_slabs};
    for (int record = lane; record < params.slab_records; record += 32) {
      const int column = record * (params.shape.chunks * kChunk / params.slab_records);
      uint8_t* const first = params.records + order.index(expert, place.slab, record) * Decoder::kRecordBytes;
      uint16_t* const own = reinterpret_cast<uint16_t*>(first + place.group * Decoder::kGroupScaleBytes) + place.member;
      own[0] = source.stored_scale(column);
      if (Decoder::kHasZeroPoints) own[kGroupRows] = source.stored_zero_point(column);
    }
  } else if constexpr (Decoder::kScaling != Scaling::kNone) {
    if (place.group >= Decoder::kScaleGroups || place.member >= Decoder::kScaleMembers) return;  // another row's serve
    for (int index = lane; index < params.shape.chunks * Decoder::kScaleSteps; index += 32) {
      uint8_t* target =
          block(index / Decoder::kScaleSteps) + Decoder::scale_offset(place, index % Decoder::kScaleSteps);
      *reinterpret_cast<Decoder::Scale*>(target) = source.stored_scale(index * Decoder::kScaleColumns);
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
