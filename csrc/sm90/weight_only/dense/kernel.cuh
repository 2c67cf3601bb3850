// The weight-only dense kernel: the layer kernel's producers and loops, on one item.
#pragma once

#include "common/launch.cuh"
#include "sm90/common/dense/join.cuh"
#include "sm90/common/warp_roles.cuh"
#include "sm90/weight_only/dense/arguments.h"
#include "sm90/weight_only/mainloop.cuh"
#include "sm90/weight_only/producer.cuh"

namespace fp8moe::sm90::weight_only {

template <class Decoder, int kTokens>
FP8MOE_DEVICE void multiply_item(const LayerParams& layer, const Work& work, Shared& shared,
                                 TokenSums<kTileColumns>* staged) {
  const Gemm& gemm = layer.gemms[1];
  const uint32_t thread = threadIdx.x;
  const dequant::RowScales<Decoder> stored[] = {dequant::load_row_scales<Decoder>(
      gemm.weights, min(work.column_tile * kTileSlabs + thread / 32, gemm.order.slabs - 1))};

  Accumulators<kTokens> accum = {};
  StageCursor stage(layer.stages);
  if (layer.input.type == Scalar::kBf16) {
    mainloop<Decoder, OneCta, Scalar::kBf16, kTokens, 1>(layer, work, thread, stage, shared, accum);
  } else {
    mainloop<Decoder, OneCta, Scalar::kFp16, kTokens, 1>(layer, work, thread, stage, shared, accum);
  }
  ptx::let_next_kernel_start();

  static_assert(kTokens * sizeof(*staged) <= sizeof(shared.bytes));
  ConsumerBarrier::sync();
  dequant::for_each_token<Decoder, WarpTile<kTokens>>(stored, layer.input.type, accum, [&](int token, float4 scaled) {
    *reinterpret_cast<float4*>(staged[token].columns + thread / 4 * kGroupRows) = scaled;
  });
}

template <class Decoder>
FP8MOE_DEVICE void consume_dense(const DenseParams& params, const Work& work, Shared& shared) {
  float* const biases = shared.slots[0].bias;
  biases[threadIdx.x] = load_bias(params.output.bias, work.column_tile * kTileColumns + threadIdx.x);
  auto* const staged = reinterpret_cast<TokenSums<kTileColumns>*>(shared.bytes);
  with_first_to_hold<kDenseTiles>(params.shape.tile_rows, [&]<int kTokens>() {
    multiply_item<Decoder, kTokens>(params.layer, work, shared, staged);
  });
  join(staged, work, biases, params.output.rows);
}

template <class Decoder>
FP8MOE_DEVICE void load_dense_weights(const DenseParams& params, const Work& work, Shared& shared) {
  const LayerParams& layer = params.layer;
  auto stream = stream_weights<Decoder>(layer, work, 1);
  ptx::wait_for_previous_kernel();
  StageCursor stage(layer.stages);
#pragma unroll 1
  for (int chunk = work.k_begin; chunk < work.k_end; ++chunk, stage.advance()) {
    stage.wait_last_lap(shared.stage_empty);
    stream.load_block(chunk, false, stage.index(), shared);
  }
}

template <class Decoder>
__global__ void __launch_bounds__(kThreads, 1) dense_kernel(const __grid_constant__ DenseParams params) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  const Work work = params.shape.work(blockIdx.x);
  const int warp = warp_uniform(threadIdx.x / 32);
  init_stages(params.layer.stages, warp, [&](int stage) { shared.init_stage(stage); });
  __syncthreads();

  if (warp < kConsumerWarps) {
    ptx::grow_registers<kConsumerRegisters>();
    ptx::wait_for_previous_kernel();
    consume_dense<Decoder>(params, work, shared);
  } else {
    ptx::shrink_registers<producer_registers(kConsumerRegisters)>();
    if (warp < kConsumerWarps + kTokenThreads / 32) {
      ptx::wait_for_previous_kernel();
      StageCursor stage(params.layer.stages);
      gather_tokens<1>(params.layer, work, threadIdx.x - kConsumerThreads, stage, shared);
    } else if (warp == kConsumerWarps + kTokenThreads / 32) {
      load_dense_weights<Decoder>(params, work, shared);
    }
  }
}

template <class Decoder>
ClusterRoom query_room(int device) {
  allow_shared_bytes<dense_kernel<Decoder>, true>(sizeof(Shared), device);
  return room_for(dense_kernel<Decoder>, kThreads, sizeof(Shared), device);
}

template <class Decoder>
void launch_dense_kernel(DenseParams params, int device, Stream stream) {
  const DenseShape& shape = params.shape;
  params.layer.schedule.tile_rows = shape.tile_rows;
  lay_out_stages<Decoder, OneCta>(params.layer, 1);
  params.layer.stages = std::min(shape.stages, params.layer.stages);
  allow_shared_bytes<dense_kernel<Decoder>, true>(sizeof(Shared), device);
  launch<Overlap::kEarly>(dense_kernel<Decoder>, {shape.ctas(), int(shape.splits.value())}, kThreads, sizeof(Shared),
                          stream, params);
}

}  // namespace fp8moe::sm90::weight_only
