// Turns e4m3 rows with group scales into bf16 rows.
#pragma once

#include "quant/group.cuh"
#include "quant/minifloats.h"

namespace fp8moe {

FP8MOE_DEVICE void dequantize_lane(const Fp8Rows& input, const HalfRows& output, int row, int column) {
  const QuantizedLane lane = load_lane(input, row, column);
  const uint2 codes = lane.codes;
  const auto pair = [&](uint32_t two) {
    return pack_pair<Scalar::kBf16>(quant::Fp8::decode(two) * lane.scale, quant::Fp8::decode(two >> 8) * lane.scale);
  };
  uint16_t* target = static_cast<uint16_t*>(output.data) + row * output.stride + column;
  *reinterpret_cast<uint4*>(target) = {pair(codes.x), pair(codes.x >> 16), pair(codes.y), pair(codes.y >> 16)};
}

// A side job of the planning kernel.
template <int kThreads>
struct DequantizeRows {
  DequantizeRowsParams params;

  int64_t blocks() const { return ceil_div(int64_t{params.rows} * (params.output.width / kLaneValues), kThreads); }

  FP8MOE_DEVICE void run(int block) const {
    const int64_t index = int64_t{block} * kThreads + threadIdx.x;
    const int vectors = params.output.width / kLaneValues;
    const int64_t row = index / vectors;
    if (row >= params.rows || (params.counts && row % params.capacity >= params.counts[row / params.capacity])) return;
    dequantize_lane(params.input, params.output, row, (index - row * vectors) * kLaneValues);
  }
};

}  // namespace fp8moe
