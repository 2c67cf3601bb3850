// The warps that fill the dense kernel's stages.
#pragma once

#include "ptx/copy.cuh"
#include "sm90/w8a8/dense/shared.cuh"
#include "sm90/w8a8/token_source.cuh"

namespace fp8moe::sm90::w8a8 {

// Rows past the tile's last keep stale bytes, and reach only sums that are never stored.
template <bool kFine, int kTokens>
FP8MOE_DEVICE void load_blocks(const DenseParams& params, const Work& work, DenseShared<kTokens>& shared) {
  constexpr uint32_t kPanelScaleBytes = kFine ? 0 : kBlockScales * sizeof(float);
  const MatrixLayout& matrix = params.weights.layout.matrix;
  const uint8_t* source = params.weights.data + matrix.block_offset(work.column_tile, work.k_begin);
  const float* panel_scales =
      params.weights.block_scale + int64_t{work.column_tile / kPanels} * matrix.k_blocks() * kBlockScales;
  const uint32_t rows = kTokens == kQuantizingRows ? 0 : work.rows;
  const uint32_t token_bytes = rows * kBlockK, token_scale_bytes = round_up(rows, kVectorFloats) * sizeof(float);
  const uint64_t policy = ptx::l2_policy(!work.shares_weights), reread = ptx::l2_policy(false);
  StageCursor stage(params.shape.stages);
#pragma unroll 1
  for (int block = work.k_begin; block < work.k_end; ++block, stage.advance()) {
    const uint32_t bytes = matrix.panel_rows(work.column_tile) * matrix.row_bytes(block);
    ptx::Mbarrier& full = shared.full[stage.index()];
    auto& scales = shared.scales[stage.index()];
    stage.wait_last_lap(shared.empty);
    if (ptx::elect_one()) {
      full.arrive_expecting(bytes + kPanelScaleBytes + token_bytes + token_scale_bytes);
      ptx::copy_bulk(shared.stages[stage.index()].weights, source, bytes, full, policy);
      if (kPanelScaleBytes)
        ptx::copy_bulk(scales.panels, panel_scales + block * kBlockScales, kPanelScaleBytes, full, reread);
      if (kTokens != kQuantizingRows) {
        const HiddenRows& staged = params.staged;
        ptx::copy_bulk(shared.stages[stage.index()].tokens, staged.codes(block, work.first_row), token_bytes, full,
                       reread);
        ptx::copy_bulk(scales.tokens, staged.scales(block, work.first_row), token_scale_bytes, full, reread);
      }
    }
    source += bytes;
  }
}

// With so few tokens, every CTA quantizes its own share of K sooner than another kernel could. Warps take turns at the
// blocks.
template <int kRows>
FP8MOE_DEVICE void quantize_tokens(const DenseParams& params, const Work& work, int warp,
                                   DenseShared<kQuantizingRows>& shared) {
  constexpr int kWarps = DenseShared<kQuantizingRows>::kQuantizingWarps;
  constexpr int kPassRows = 32 / kGroupLanes, kPasses = kRows / kPassRows, kBlocksInFlight = 2;
  const int lane = threadIdx.x % kGroupLanes, own_row = threadIdx.x % 32 / kGroupLanes;
  StageCursor stage(params.shape.stages);
  stage.skip(warp);
#pragma unroll 1
  for (int first = work.k_begin + warp; first < work.k_end; first += kBlocksInFlight * kWarps) {
    uint4 values[kBlocksInFlight][kPasses] = {};
#pragma unroll
    for (int i = 0; i < kBlocksInFlight * kPasses; ++i) {
      const int block = first + i / kPasses * kWarps, row = i % kPasses * kPassRows + own_row;
      if (block < work.k_end && row < work.rows) {
        load_lane(params.tokens, work.first_row + row, block, block * kBlockK + lane * kLaneValues,
                  values[i / kPasses][i % kPasses]);
      }
    }
#pragma unroll
    for (int ahead = 0; ahead < kBlocksInFlight && first + ahead * kWarps < work.k_end; ++ahead, stage.skip(kWarps)) {
      QuantizedLane quantized[kPasses];
      quantize_loaded<kPasses>(params.tokens, values[ahead], quantized);
      stage.wait_last_lap(shared.empty);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * kPassRows + own_row;
        codes_of_lane(shared.stages[stage.index()].tokens, row, lane) = quantized[pass].codes;
        if (lane == 0) shared.scales[stage.index()].tokens[row] = quantized[pass].scale;
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      shared.full[stage.index()].arrive();
    }
  }
}

}  // namespace fp8moe::sm90::w8a8
