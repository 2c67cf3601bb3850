// Arguments and launchers of the weight-only dense kernel.
#pragma once

#include "sm90/common/dense/schedule.h"
#include "sm90/weight_only/arguments.h"

namespace fp8moe::sm90::weight_only {

constexpr std::array kDenseTiles{kSmallestRows, 16, 32, 64, 96, 128};

inline DenseProblem dense_problem(int64_t tokens, const GemmShape& gemm, int block_bytes) {
  constexpr DenseKernel kKernel{.most_rounds = 2,
                                .paired_rows = 0,
                                .holding_rows = 16,
                                .block_time = 0.22f,
                                .row_time = 0.0035f,
                                .join_time = 0.047f,
                                .split_time = 0.073f,
                                .reread_share = 0.13f};
  return {tokens, gemm.column_tiles, gemm.k_blocks, block_bytes, kDenseTiles, kKernel};
}

struct DenseParams {
  DenseShape shape;
  LayerParams layer;  // only its input and second GEMM are read
  DenseOutput output;
};

ClusterRoom cluster_room(dequant::DecoderId decoder, int device);
void launch_dense(const DenseParams& params, int device, Stream stream);

// Each decoder's are compiled in its own file of kernels/.
template <class Decoder>
ClusterRoom query_room(int device);
template <class Decoder>
void launch_dense_kernel(DenseParams params, int device, Stream stream);

}  // namespace fp8moe::sm90::weight_only
