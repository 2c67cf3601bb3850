// The two consumer warpgroups, each with 64 of a tile's tokens. Their loop runs on from one tile to the next: a tile's
// results are staged while the next tile's first products run.
#pragma once

#include <numeric>

#include "common/convert.cuh"
#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"
#include "sm90/w8a8/dense/persistent/shared_storage.cuh"
#include "sm90/w8a8/tiles.cuh"

namespace fp8moe::sm90::w8a8::persistent {

template <int kColumns>
class Consumer {
 public:
  FP8MOE_DEVICE Consumer(const Params& params, int warpgroup, Shared<kColumns>& shared)
      : params_(params), shared_(shared), place_{warpgroup, threadIdx.x} {}

  FP8MOE_DEVICE void run() {
    const Shape& shape = params_.shape;
    stage_.wait_this_lap(shared_.full);
#pragma unroll 1
    for (uint32_t item = blockIdx.x / 2; item < shape.items; item += shape.pairs) {
      Progress tile{.first_column = uint32_t(shape.place(item, blockIdx.x % 2).first_column) % kTileColumns,
                    .depth_left = params_.weights.layout.matrix.depth,
                    .is_first = item < shape.pairs,
                    .is_last = item + shape.pairs >= shape.items};
      add_block<true>(tile);
#pragma unroll 1
      while ((tile.depth_left -= kBlockK) > 0) add_block<false>(tile);
    }
    ptx::let_next_kernel_start();
    stage_results<0, kColumns>();
  }

 private:
  // Registers hold the sums and one product, so a wider tile takes two products in turn.
  static constexpr int kProductColumns = kColumns <= 160 ? kColumns : kColumns / 2;
  static constexpr int kScaleColumns = std::gcd(kProductColumns, kPanelRows);  // lie within one panel, in every tile

  struct Progress {
    uint32_t first_column;  // within its entry of the scales' table
    int depth_left;
    bool is_first, is_last;  // of this CTA's tiles
  };

  template <bool kStartsTile>
  FP8MOE_DEVICE void add_block(const Progress& tile) {
    const uint32_t index = stage_.index();
    add_product<kStartsTile, 0>(tile, index);
    if constexpr (kProductColumns < kColumns) add_product<kStartsTile, kProductColumns>(tile, index);
  }

  // The warpgroups take no turns here, unlike in the layer kernel, since that is 1% slower.
  template <bool kStartsTile, int kBegin>
  FP8MOE_DEVICE void add_product(const Progress& tile, uint32_t index) {
    constexpr int kEnd = kBegin + kProductColumns, kValues = kProductColumns / 2;
    const Operands operands(shared_.stages, index, tile.depth_left);
    float product[kValues], factors[kProductColumns / kScaleColumns][2];
    const auto multiply = [&]<bool kAccumulate>(int step) {
      ptx::wgmma_e4m3<kAccumulate>(product, operands.tokens(kMmaRows * place_.warpgroup, step),
                                   operands.weights(0, kBegin, step));
    };
    ptx::wgmma_begin();
    multiply.template operator()<false>(0);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) multiply.template operator()<true>(step);
    ptx::wgmma_commit();
    __syncwarp();  // or ptxas waits for the scales between two of the products' steps

    if (kStartsTile && !tile.is_first) stage_results<kBegin, kEnd>();
    const StageScales& scales = shared_.scales[index];
#pragma unroll
    for (int i = 0; i < kProductColumns / kScaleColumns; ++i) {
      const uint32_t first = kColumns == kTileColumns ? 0 : tile.first_column;
      const uint32_t panel = (first + kBegin + i * kScaleColumns) / kPanelRows;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        factors[i][half] = scales.tokens[place_.m_index(2 * half)] * scales.panels[panel / kPanels][panel % kPanels];
      ptx::pin(factors[i]);
    }
    if (kEnd == kColumns) {
      stage_.advance();
      if (tile.depth_left > kBlockK || !tile.is_last) stage_.wait_this_lap(shared_.full);
    }
    ptx::wgmma_wait();
    ptx::pin(product);
    if (kEnd == kColumns) {
      shared_.empty[index].arrive();
      ptx::arrive_in_if(ptx::elect_one(), 1 - blockIdx.x % 2, shared_.empty[index]);
    }
    auto& sums = reinterpret_cast<float (&)[kValues]>(sums_[kBegin / 2]);
#pragma unroll
    for (int v = 0; v < kValues; ++v)
      sums[v] = fmaf(product[v], factors[2 * v / kScaleColumns][v / 2 % 2], kStartsTile ? 0.0f : sums[v]);
    ptx::pin(sums);
  }

  template <int kBegin, int kEnd>
  FP8MOE_DEVICE void stage_results() {
    if (kBegin == 0) shared_.results_empty.wait(results_parity_), results_parity_ ^= 1;
    const Fragment place{place_.warpgroup, ptx::thread_index()};
    if (params_.has_column_terms()) {
#pragma unroll
      for (int v = kBegin / 2; v < kEnd / 2; ++v) {
        const ColumnTerms terms = shared_.terms[place.n_index(v)];
        sums_[v] = __fadd_rn(__fmul_rn(sums_[v], terms.scale), terms.bias);
      }
    }
    const uint32_t row =
        ptx::shared_address(shared_.results[16 * place.warp() + place.lane() % 16]) + place.lane() / 16 * kVectorBytes;
    const auto store = [&]<Scalar kType>() {
#pragma unroll
      for (int v = kBegin / 2; v < kEnd / 2; v += 8) {
        const auto pair = [&](int i) { return pack_pair<kType>(sums_[v + 2 * i], sums_[v + 2 * i + 1]); };
        ptx::store_matrices(row + 4 * v, pair(0), pair(1), pair(2), pair(3));
      }
    };
    params_.output.rows.type == Scalar::kBf16 ? store.template operator()<Scalar::kBf16>()
                                              : store.template operator()<Scalar::kFp16>();
    if (kEnd == kColumns) shared_.results_full.arrive();
  }

  const Params& params_;
  Shared<kColumns>& shared_;
  const Fragment place_;
  StageCursor stage_{Shared<kColumns>::kStages};
  uint32_t results_parity_ = 0;
  float sums_[kColumns / 2] = {};
};

}  // namespace fp8moe::sm90::w8a8::persistent
