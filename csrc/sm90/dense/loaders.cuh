// One warp loads an item's weights. The others take turns at its blocks of tokens.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "quant/group.cuh"
#include "sm90/dense/shared.cuh"

namespace fp8moe::sm90 {

// Unlike a load, this is safe while the kernel before may still be writing the weights.
FP8MOE_DEVICE void prefetch_panel(const Weights& weights, const Work& work) {
  constexpr int kBlocks = 2;
  const MatrixLayout& matrix = weights.layout.matrix;
  const int depth = min(min(work.k_begin + kBlocks, work.k_end) * kBlockK, matrix.depth) - work.k_begin * kBlockK;
  ptx::prefetch_bulk(weights.data + matrix.block_offset(work.column_tile, work.k_begin),
                     matrix.panel_rows(work.column_tile) * depth);
}

template <bool kFine, int kTokens>
FP8MOE_DEVICE void load_panel(const DenseParams& params, const Work& work, DenseShared<kTokens>& shared) {
  const MatrixLayout& matrix = params.weights.layout.matrix;
  const uint8_t* source = params.weights.data + matrix.block_offset(work.column_tile, work.k_begin);
  const float* scales =
      params.weights.block_scale + int64_t{work.column_tile / kPanels} * matrix.k_blocks() * kBlockScales;
  const uint64_t policy = ptx::l2_policy(!work.shares_weights);
  constexpr uint32_t kScaleBytes = kFine ? 0 : kBlockScales * sizeof(float);
  StageCursor stage(params.shape.stages);
#pragma unroll 1
  for (int block = work.k_begin; block < work.k_end; ++block, stage.advance()) {
    const uint32_t bytes = matrix.panel_rows(work.column_tile) * matrix.row_bytes(block);
    ptx::Mbarrier& full = shared.full[stage.index()];
    stage.wait_last_lap(shared.empty);
    if (ptx::elect_one()) {
      full.arrive_expecting(bytes + kScaleBytes);
      ptx::copy_bulk(shared.stages[stage.index()].weights, source, bytes, full, policy);
      if (kScaleBytes) {
        ptx::copy_bulk(shared.scales[stage.index()].panels, scales + block * kBlockScales, kScaleBytes, full,
                       ptx::l2_policy(false));
      }
    }
    source += bytes;
  }
}

// Rows past the tile's last keep stale bytes, and reach only sums that are never stored.
template <int kTokens>
FP8MOE_DEVICE void copy_tokens(const DenseParams& params, const Work& work, int warp, DenseShared<kTokens>& shared) {
  constexpr int kWarps = DenseShared<kTokens>::kTokenWarps;
  constexpr int kRowLanes = kBlockK / kVectorBytes, kPassRows = 32 / kRowLanes;
  const Fp8Rows& input = params.input;
  const int lane = threadIdx.x % 32, own_row = lane / kRowLanes;
  const uint8_t* const first =
      input.data + int64_t{work.first_row + own_row} * input.stride + lane % kRowLanes * kVectorBytes;
  StageCursor stage(params.shape.stages);
  stage.skip(warp);
#pragma unroll 1
  for (int block = work.k_begin + warp; block < work.k_end; block += kWarps, stage.skip(kWarps)) {
    const uint8_t* source = first + block * kBlockK;
    uint8_t* const target = shared.stages[stage.index()].tokens;
    stage.wait_last_lap(shared.empty);
#pragma unroll
    for (int row = own_row; row < own_row + kTokens; row += kPassRows, source += int64_t{kPassRows} * input.stride) {
      if (row < work.rows) ptx::copy_vector(target + swizzled_offset(row, lane % kRowLanes, kBlockK), source);
    }
#pragma unroll
    for (int row = lane; row < lane + kTokens; row += 32) {
      const uint32_t index = (work.first_row + row) * input.scale_row_stride + block * input.scale_group_stride;
      if (row < work.rows) ptx::copy_float(&shared.scales[stage.index()].tokens[row], input.scale + index);
    }
    shared.full[stage.index()].arrive_after_copies();
  }
}

// With so few tokens, every CTA can quantize its own share of K sooner than another kernel could start.
template <Scalar kType>
FP8MOE_DEVICE void quantize_tokens(const DenseParams& params, const Work& work, int warp,
                                   DenseShared<kQuantizingRows>& shared) {
  constexpr int kWarps = DenseShared<kQuantizingRows>::kTokenWarps;
  constexpr int kPassRows = 32 / kGroupLanes, kPasses = kQuantizingRows / kPassRows, kBlocksInFlight = 2;
  const HalfRows& input = params.quantize.input;
  const int lane = threadIdx.x % kGroupLanes, own_row = threadIdx.x % 32 / kGroupLanes;
  StageCursor stage(params.shape.stages);
  stage.skip(warp);
#pragma unroll 1
  for (int first = work.k_begin + warp; first < work.k_end; first += kBlocksInFlight * kWarps) {
    uint4 values[kBlocksInFlight][kPasses];
#pragma unroll
    for (int i = 0; i < kBlocksInFlight * kPasses; ++i) {
      const int block = first + i / kPasses * kWarps, row = i % kPasses * kPassRows + own_row;
      const int column = block * kBlockK + lane * kLaneValues;
      const uint16_t* source = static_cast<const uint16_t*>(input.data) + (work.first_row + row) * input.stride;
      const bool is_inside = block < work.k_end && row < work.rows && column < input.width;
      values[i / kPasses][i % kPasses] = is_inside ? *reinterpret_cast<const uint4*>(source + column) : uint4{};
    }
#pragma unroll
    for (int ahead = 0; ahead < kBlocksInFlight && first + ahead * kWarps < work.k_end; ++ahead, stage.skip(kWarps)) {
      stage.wait_last_lap(shared.empty);
#pragma unroll
      for (int pass = 0; pass < kPasses && pass * kPassRows < work.rows; ++pass) {
        const int row = pass * kPassRows + own_row;
        const QuantizedLane quantized = quantize_group<kType>(values[ahead][pass]);
        uint8_t* const vector = shared.stages[stage.index()].tokens + swizzled_offset(row, lane / 2, kBlockK);
        reinterpret_cast<uint2*>(vector)[lane % 2] = quantized.codes;
        if (lane == 0) shared.scales[stage.index()].tokens[row] = quantized.scale;
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      shared.full[stage.index()].arrive();
    }
  }
}

template <int kTokens>
FP8MOE_DEVICE void fill_tokens(const DenseParams& params, const Work& work, int warp, DenseShared<kTokens>& shared) {
  if constexpr (kTokens != kQuantizingRows) {
    copy_tokens(params, work, warp, shared);
  } else if (params.quantize.input.type == Scalar::kBf16) {
    quantize_tokens<Scalar::kBf16>(params, work, warp, shared);
  } else {
    quantize_tokens<Scalar::kFp16>(params, work, warp, shared);
  }
}

}  // namespace fp8moe::sm90
