// Quantizes to the formats whose scales cover a few neighbours in a row: fp8_group, MX and NVFP4. Warps work alone.
#include <stdexcept>

#include "quant/steps.cuh"

namespace fp8moe::quant {
namespace {

template <class Scaling>
constexpr int kLanesOf = Scaling::kWidth / kPieceValues;

template <class Scaling>
FP8MOE_DEVICE Scaling scaling_for(const QuantizeParams& params, const Patch& patch) {
  if constexpr (std::is_same_v<Scaling, Nvfp4Scaling>) {
    return Scaling(matrix_scale(params, patch, [](uint32_t maximum) { return Scaling::global_scale(maximum); }));
  } else {
    return {params.rounding};
  }
}

template <class Scaling, class Walk>
FP8MOE_DEVICE void write_scale(const QuantizeParams& params, uint32_t matrix, Place place,
                               typename Scaling::Stored scale) {
  const Extent& extent = params.source.extent;
  const uint32_t group = place.piece / kLanesOf<Scaling>, groups = (extent.pieces - 1) / kLanesOf<Scaling> + 1;
  const bool is_padding = place.row >= extent.rows || group >= groups;
  auto* const scales = static_cast<typename Scaling::Stored*>(params.scales);
  if constexpr (std::is_same_v<Walk, SwizzleWalk>) {
    const uint32_t tiles = ceil_div(groups, kSwizzleColumns), row_blocks = ceil_div(extent.rows, kSwizzleRows);
    const int64_t offset = int64_t{matrix} * row_blocks * tiles * kTileBytes + swizzled_offset(place.row, group, tiles);
    if (group / kSwizzleColumns < tiles) scales[offset] = is_padding ? 0 : scale;
  } else if (!is_padding) {
    scales[(int64_t{matrix} * extent.rows + place.row) * groups + group] = scale;
  }
}

// The lanes of a group each work out the scale of a different piece, and then trade. That shares the arithmetic, and
// lets one instruction store the scales of several pieces.
template <class Reader, class Scaling, class Walk>
__global__ __launch_bounds__(Walk::kThreads, Reader::kResidentThreads / Walk::kThreads)  //
    void group_kernel(QuantizeParams params, Walk walk) {
  constexpr int kLanes = kLanesOf<Scaling>, kTurns = std::min(kLanes, kPatchPieces);
  const Patch patch = walk.patch(blockIdx.x, threadIdx.x);
  typename Reader::Piece pieces[kPatchPieces];
  Reader::read(params.source, patch, pieces);
  const Scaling scaling = scaling_for<Scaling>(params, patch);
  const int own_turn = threadIdx.x % kTurns;
#pragma unroll
  for (int first = 0; first < kPatchPieces; first += kTurns) {
    uint32_t own_maximum = 0;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      uint32_t largest = pieces[first + turn].maximum();
#pragma unroll
      for (int distance = 1; distance < kLanes; distance *= 2) {
        largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
      }
      if (turn == own_turn) own_maximum = largest;
    }
    const auto scale = scaling(own_maximum);
    if (threadIdx.x % kLanes < kTurns) {
      write_scale<Scaling, Walk>(params, patch.matrix, patch.at(first + own_turn), scale.stored);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const float inverse = __shfl_sync(~0u, scale.inverse, turn, kTurns);
      write_piece<typename Scaling::Codes, Reader>(params, patch, first + turn, pieces[first + turn], inverse);
    }
  }
}

template <class Scaling>
void launch_groups(const QuantizeParams& params, Stream stream) {
  with_reader(params.source, [&]<class Reader>(Reader) {
    if constexpr (sizeof(typename Scaling::Stored) == 1) {
      if (params.swizzles) {
        return launch_walk(group_kernel<Reader, Scaling, SwizzleWalk>, params, SwizzleWalk(params.source.extent),
                           stream);
      }
    }
    const QuantizeParams joined = with_rows_joined(params, Scaling::kWidth);
    launch_walk(group_kernel<Reader, Scaling, SpanWalk>, joined, SpanWalk(joined.source.extent), stream);
  });
}

}  // namespace

void launch_quantize_groups(const QuantizeParams& params, Stream stream) {
  if (params.format == Format::kMxfp8) return launch_groups<MxScaling<Fp8>>(params, stream);
  if (params.format == Format::kMxfp4) return launch_groups<MxScaling<Fp4>>(params, stream);
  if (params.format == Format::kNvfp4) return launch_groups<Nvfp4Scaling>(params, stream);
  if (params.format == Format::kFp8Group) return launch_groups<FloatScaling>(params, stream);
  throw std::logic_error("fp8moe: no kernel quantizes to this format");
}

}  // namespace fp8moe::quant
