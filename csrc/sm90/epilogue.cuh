// From a tile's sums to rows in memory.
#pragma once

#include "common/activation.cuh"
#include "quant/group.cuh"
#include "sm90/split.cuh"

namespace fp8moe::sm90 {

// The intrinsics rule out fused multiply-adds, which could round differently from one tile to another.
template <class Tile>
FP8MOE_DEVICE void scale_and_bias(const Gemm& gemm, const Slot& slot, Sums<Tile>& sums) {
  const auto for_each = [&](auto apply) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int v = 0; v < Tile::kValues; ++v)
        apply(sums[panel][v], Tile::token(v), panel * kPanelRows + Tile::column(v));
    }
  };
  if (gemm.weights.row_scale)
    for_each([&](float& sum, int, int column) { sum = __fmul_rn(sum, slot.row_scale[column]); });
  if (gemm.input_weight) {
    const float* weights = gemm.input_weight + slot.work.first_row;
    for_each([&](float& sum, int token, int) { sum = __fmul_rn(sum, weights[min(token, slot.work.rows - 1)]); });
  }
  if (gemm.weights.bias) for_each([&](float& sum, int, int column) { sum = __fadd_rn(sum, slot.bias[column]); });
}

// What a lane has of its warp's staging area: the same columns of every other row. A half warp holds whole rows.
struct LaneRows {
  static constexpr int kStep = 32 / kRowVectors;
  static constexpr int kCount = kStagingRows / kStep;

  uint4 vectors[kCount];
  int first_row;
  int rows_left;
  int column;

  FP8MOE_DEVICE LaneRows(Staging& staging, const Work& work, int first_token, int panel) {
    const int own_row = Fragment::lane() / kRowVectors, vector = Fragment::lane() % kRowVectors;
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors[i] = staging.at(own_row + i * kStep, vector);
    first_row = work.first_row + first_token + own_row;
    rows_left = work.rows - first_token - own_row;
    column = panel * kPanelRows + vector * kLaneValues;
  }

  template <bool kStreams>
  FP8MOE_DEVICE void store(const HalfRows& output) const {
    if (column >= output.width) return;
    uint16_t* target = static_cast<uint16_t*>(output.data) + first_row * output.stride + column;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      uint4* const row = reinterpret_cast<uint4*>(target + i * kStep * output.stride);
      if (i * kStep >= rows_left) continue;
      if constexpr (kStreams) {
        __stcs(row, vectors[i]);
      } else {
        *row = vectors[i];
      }
    }
  }

  // Columns from `columns` on were computed from stale shared memory, and count as zero.
  FP8MOE_DEVICE void quantize(const Fp8Rows& output, int columns) const {
    QuantizedLane lanes[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) lanes[i] = quantize_group<Scalar::kBf16>(column < columns ? vectors[i] : uint4{});
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i * kStep < rows_left) store_lane(output, first_row + i * kStep, column, lanes[i]);
    }
  }
};

template <Scalar kType, class Tile, class Write>
FP8MOE_DEVICE void write_panel(const float (&values)[Tile::kValues], const Work& work, int panel, Shared& shared,
                               Write write) {
  uint32_t pairs[Tile::kValues / 2];
#pragma unroll
  for (int i = 0; i < Tile::kValues / 2; ++i) pairs[i] = pack_pair<kType>(values[2 * i], values[2 * i + 1]);
  Tile::stage(pairs, shared, [&](int first_token) {
    if (warp_uniform(first_token) < work.rows) write(LaneRows(shared.staging[Tile::warp()], work, first_token, panel));
  });
}

// The first GEMM's end. A panel is exactly one scale group of the second GEMM's input.
template <class Tile>
FP8MOE_DEVICE void write_hidden(const LayerParams& params, const Work& work, Sums<Tile>& sums, Shared& shared) {
  const WeightLayout& layout = params.gemms[0].weights.layout;
  const auto quantize = [&](const LaneRows& rows) { rows.quantize(params.gemms[1].input, layout.matrix.rows); };
  activate(params.activation, sums[0], sums[1]);
#pragma unroll
  for (int half = 0; half < kPanels; ++half) {
    if (half == 1 && layout.gated) break;
    write_panel<Scalar::kBf16, Tile>(sums[half], work, layout.panel(work.column_tile, half), shared, quantize);
  }
}

template <Scalar kType, class Tile>
FP8MOE_DEVICE void write_output(const HalfRows& output, const Work& work, const Sums<Tile>& sums, Shared& shared) {
  const auto store = [&](const LaneRows& rows) { rows.store<Tile::kStreamsOutput>(output); };
#pragma unroll
  for (int half = 0; half < kPanels; ++half) {
    write_panel<kType, Tile>(sums[half], work, kPanels * work.column_tile + half, shared, store);
  }
}

template <class Tile>
FP8MOE_DEVICE void finish_tile(const LayerParams& params, const Slot& slot, Sums<Tile>& sums, Shared& shared) {
  Work work = slot.work;
  for (int* field : {&work.gemm, &work.rows, &work.splits}) *field = warp_uniform(*field);
  if constexpr (Tile::kCanSplit) {
    if (work.splits > 1 && !join_splits<Tile>(params, work, sums)) return;
  }
  scale_and_bias<Tile>(params.gemms[work.gemm], slot, sums);
  if (work.gemm == 0) {
    write_hidden<Tile>(params, work, sums, shared);
  } else if (params.output.type == Scalar::kBf16) {
    write_output<Scalar::kBf16, Tile>(params.output, work, sums, shared);
  } else {
    write_output<Scalar::kFp16, Tile>(params.output, work, sums, shared);
  }
}

}  // namespace fp8moe::sm90
