// The store warps, which bring each tile's column terms into shared memory, and its results out.
#pragma once

#include "common/convert.cuh"
#include "sm90/w8a8/dense/persistent/shared_storage.cuh"

namespace fp8moe::sm90::w8a8::persistent {

template <int kColumns>
FP8MOE_DEVICE void run_store_warps(const Params& params, uint32_t thread, Shared<kColumns>& shared) {
  const HalfRows& output = params.output.rows;
  const int warp = warp_uniform(thread / 32), lane = thread % 32;
  uint32_t parity = 0;
  for_each_tile(params.shape, [&](TilePlace place) {
    const int rows = min(params.tokens - place.first_row, kWideRows);
    const int columns = min(output.width - place.first_column, kColumns);
    if (params.has_column_terms()) {
#pragma unroll 1
      for (int i = thread; i < columns; i += 32 * kStoreWarps) {
        const int column = place.first_column + i;
        shared.terms[i] = {params.weights.row_scale ? params.weights.row_scale[column] : 1.0f,
                           load_bias(params.output.bias, column)};
      }
    }
    shared.results_empty.arrive();
    shared.results_full.wait(parity);
    parity ^= 1;
    uint16_t* const target = static_cast<uint16_t*>(output.data) + place.first_row * output.stride + place.first_column;
    // Streaming stores gain 3% to 5%, and a bulk copy for each row is slower.
    if (lane * kLaneValues < columns) {
#pragma unroll 8
      for (int row = warp; row < rows; row += kStoreWarps) {
        __stcs(reinterpret_cast<uint4*>(target + row * output.stride) + lane,
               reinterpret_cast<const uint4*>(shared.results[row])[lane]);
      }
    }
    __syncwarp();
  });
}

}  // namespace fp8moe::sm90::w8a8::persistent
