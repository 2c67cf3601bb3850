// From a tile's accumulators to rows in memory.
#pragma once

#include "common/activation.cuh"
#include "quant/group.cuh"
#include "sm90/w8a8/store.cuh"

namespace fp8moe::sm90::w8a8 {

// The intrinsics rule out fused multiply-adds, which could round differently from one tile to another.
template <class Tile>
FP8MOE_DEVICE void scale_and_bias(const Tile& tile, const Gemm& gemm, const Slot& slot, Accumulators<Tile>& accum) {
  const auto for_each = [&](auto apply) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int v = 0; v < Tile::kValues; ++v)
        apply(accum[panel][v], tile.token(v), panel * kPanelRows + tile.column(v));
    }
  };
  if (gemm.weights.row_scale)
    for_each([&](float& sum, int, int column) { sum = __fmul_rn(sum, slot.row_scale[column]); });
  if (gemm.input_weight) [[unlikely]] {
    const float* weights = gemm.input_weight + slot.work.first_row;
    for_each([&](float& sum, int token, int) { sum = __fmul_rn(sum, weights[min(token, slot.work.rows - 1)]); });
  }
  if (gemm.weights.bias) [[unlikely]]
    for_each([&](float& sum, int, int column) { sum = __fadd_rn(sum, slot.bias[column]); });
}

// What a lane has of its warp's staging area: the same columns of every other row. A half warp holds whole rows.
struct LaneRows {
  static constexpr int kStep = 32 / kRowVectors;
  static constexpr int kCount = kDrainRows / kStep;

  uint4 vectors[kCount];
  int first_row;  // within the tile
  int rows_left;
  int column;

  FP8MOE_DEVICE LaneRows(Staging& staging, int lane, const Work& work, int first_token, int panel) {
    const int own_row = lane / kRowVectors, vector = lane % kRowVectors;
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors[i] = staging.at(own_row + i * kStep, vector);
    first_row = first_token + own_row;
    rows_left = work.rows - first_token - own_row;
    column = panel * kPanelRows + vector * kLaneValues;
  }

  template <bool kStreams>
  FP8MOE_DEVICE void store(const HalfRows& output, const Work& work) const {
    if (column >= output.width) return;
    uint16_t* target = static_cast<uint16_t*>(output.data) + (work.first_row + first_row) * output.stride + column;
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
  FP8MOE_DEVICE void quantize(const IntermediateRows& output, const Work& work, int columns) const {
    const int group = uint32_t(column) / kGroup, in_group = uint32_t(column) % kGroup;
    QuantizedLane lanes[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) lanes[i] = quantize_group<Scalar::kBf16>(column < columns ? vectors[i] : uint4{});
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = first_row + i * kStep;
      const int offset = swizzled_offset(row, in_group / kVectorBytes, kGroup) + in_group % kVectorBytes;
      if (i * kStep >= rows_left) continue;
      *reinterpret_cast<uint2*>(output.codes(group, work.first_row) + offset) = lanes[i].codes;
      if (in_group == 0) *output.scales(group, work.first_row + row) = lanes[i].scale;
    }
  }
};

template <Scalar kType, class Tile, class Write>
FP8MOE_DEVICE void write_panel(const Tile& tile, const float (&values)[Tile::kValues], const Work& work, int panel,
                               Shared& shared, Write write) {
  uint32_t pairs[Tile::kValues / 2];
#pragma unroll
  for (int i = 0; i < Tile::kValues / 2; ++i) pairs[i] = pack_pair<kType>(values[2 * i], values[2 * i + 1]);
  tile.stage(pairs, shared, [&](int first_token) {
    if (warp_uniform(first_token < work.rows))
      write(LaneRows(shared.staging[tile.warp()], tile.lane(), work, first_token, panel));
  });
}

// The first GEMM's end. A panel is exactly one scale group of the second GEMM's input.
template <class Tile>
FP8MOE_DEVICE void write_intermediate(const Tile& tile, const LayerParams& params, const Work& work,
                                      Accumulators<Tile>& accum, Shared& shared) {
  const WeightLayout& layout = params.gemms[0].weights.layout;
  const auto quantize = [&](const LaneRows& rows) { rows.quantize(params.intermediate, work, layout.matrix.rows); };
#pragma unroll
  for (int half = 0; half < kPanels; ++half) {
    if (half == 1 && (layout.gated || layout.matrix.panel_rows(layout.panel(work.column_tile, half)) == 0)) break;
    write_panel<Scalar::kBf16>(tile, accum[half], work, layout.panel(work.column_tile, half), shared, quantize);
  }
}

template <Scalar kType, class Tile>
FP8MOE_DEVICE void write_output(const Tile& tile, const HalfRows& output, const Work& work,
                                const Accumulators<Tile>& accum, Shared& shared) {
  const auto store = [&](const LaneRows& rows) { rows.store<Tile::kStreamsOutput>(output, work); };
#pragma unroll
  for (int half = 0; half < kPanels; ++half) {
    write_panel<kType>(tile, accum[half], work, kPanels * work.column_tile + half, shared, store);
  }
}

// Calls `wait_for_staging` before it writes to shared memory.
template <class Tile, class Wait>
FP8MOE_DEVICE void finish_tile(const Tile& tile, const LayerParams& params, int gemm, const Slot& slot,
                               Accumulators<Tile>& accum, Shared& shared, Wait wait_for_staging) {
  const Work& work = slot.work;
  const int stages_epilogue = warp_uniform(work.stages_epilogue);
  scale_and_bias(tile, params.gemms[gemm], slot, accum);
  if (gemm == 0) {
    // This overlaps nothing, and is bound by the special-function units.
    activate(params.activation, accum[0], accum[1]);
    wait_for_staging();
    if constexpr (std::is_same_v<Tile, WideTile> || std::is_same_v<Tile, HalfPanelTile>) {
      if (stages_epilogue) [[likely]]
        return stage_intermediate(tile, params.gemms[0].weights.layout, work, accum[0], shared);
    }
    return write_intermediate(tile, params, work, accum, shared);
  }
  wait_for_staging();
  if constexpr (!std::is_same_v<Tile, HalfPanelTile>) {
    if (stages_epilogue) [[likely]]
      return stage_output(tile, slot, accum, shared);
    params.output.rows.type == Scalar::kBf16
        ? write_output<Scalar::kBf16>(tile, params.output.rows, work, accum, shared)
        : write_output<Scalar::kFp16>(tile, params.output.rows, work, accum, shared);
  }
}

}  // namespace fp8moe::sm90::w8a8
