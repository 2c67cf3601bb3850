// A dense layer: the layer kernel's producer and loops, on one item.
#pragma once

#include "common/dense/results.cuh"
#include "common/launch.cuh"
#include "sm80/dense/arguments.h"
#include "sm80/mainloop.cuh"

namespace fp8moe::sm80 {

// A warp's share of its CTA's item. It is worked out afresh where it is needed, and so holds no registers meanwhile.
template <class Tile>
struct DenseShare : WarpShare<Tile> {
  DenseWork work;
  int column;  // the first of the thread's four

  FP8MOE_DEVICE explicit DenseShare(const DenseParams& params)
      : work(params.grid.work(params.shape, ptx::block_index())) {
    const uint32_t thread = ptx::thread_index();
    static_cast<WarpShare<Tile>&>(*this) = WarpShare<Tile>::multiplied(work, __shfl_sync(~0u, thread / 32, 0), 0);
    if (this->slab >= params.layer.schedule.gemms[1].slabs) this->tokens = 0;
    column = this->slab * kSlabRows + thread % 32 / 4 * kGroupRows;
  }
};

template <class Decoder>
struct DenseEpilogue {
  RowScales<Decoder> scales[1];
  float4 bias;

  template <class Tile>
  FP8MOE_DEVICE void load(const DenseParams& params, const DenseShare<Tile>& share) {
    scales[0] = load_row_scales<Decoder>(params.layer.gemms[1].weights, share.tokens > 0 ? share.slab : 0);
    bias = load_biases(params.output.bias, share.column);
  }

  template <class Tile>
  FP8MOE_DEVICE void store(const DenseParams& params, const DenseShare<Tile>& share, Accumulators<Tile>& accum) const {
    const HalfRows& output = params.output.rows;
    if (share.part > 0 || share.column >= output.width) return;
    const int first_row = share.work.first_row;
    const auto for_own_tokens = [&](auto write) {
      for_each_token<Decoder, Tile>(scales, params.layer.gemms[1].input.type, accum, [&](int token, float4 scaled) {
        if (token < share.tokens) write(first_row + token, scaled);
      });
    };
    if (params.shape.splits == 1)
      return for_own_tokens([&](int row, float4 scaled) { store_results(output, row, share.column, scaled + bias); });
    float* const partials = params.partials + share.work.split * params.shape.tokens * output.width + share.column;
    for_own_tokens([&](int row, float4 scaled) { *reinterpret_cast<float4*>(partials + row * output.width) = scaled; });
  }
};

template <class Decoder, class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kCtasPerSm) dense_kernel(const __grid_constant__ DenseParams params) {
  constexpr bool kHasSpareRegisters = std::is_same_v<Tile, Narrow>;
  extern __shared__ __align__(kHeaderBytes) float4 memory[];
  float4* const stages = memory + kHeaderBytes / sizeof(float4);  // ptx::opaque needs addresses above 0
  const DenseShare<Tile> share(params);
  Producer<Decoder, Tile> producer(ptx::shared_address(stages));
  producer.start(params.layer, share.work, share.work.first_chunk);
  DenseEpilogue<Decoder> epilogue;
  if constexpr (kHasSpareRegisters) epilogue.load(params, share);

  Accumulators<Tile> accum = {};
  producer.wait_for_first_chunk();
  multiply_round(params.layer, share.work, share, producer, accum, typename Tile::BlockCounts{});
  if constexpr (kHasSpareRegisters) {
    if (share.work.log2_parts > 0) join_parts(share.work, share, stages, accum);
    epilogue.store(params, share, accum);
  } else {
    __syncthreads();  // lets ptxas prove that the warps are converged
    const DenseShare<Tile> again(params);
    epilogue.load(params, again);
    epilogue.store(params, again, accum);
  }
}

template <class Decoder>
void launch_dense_kernel(const DenseParams& params, int device, Stream stream) {
  const auto launch_as = [&]<class Tile>(Tile) {
    constexpr int kSharedBytes = Pipeline<Decoder, Tile>::kSharedBytes;
    allow_shared_bytes<dense_kernel<Decoder, Tile>>(kSharedBytes, device);
    launch<Overlap::kNone>(dense_kernel<Decoder, Tile>, {params.shape.ctas()}, kThreads, kSharedBytes, stream, params);
  };
  params.shape.tile_rows <= Narrow::kRows ? launch_as(Narrow{}) : launch_as(Medium{});
}

}  // namespace fp8moe::sm80
