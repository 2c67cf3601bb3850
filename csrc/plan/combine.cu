// A call's last kernel: each token's weighted sum of its experts' rows, in fp32 and in slot order.
#include "common/convert.cuh"
#include "common/launch.cuh"
#include "ptx/grid.cuh"

namespace fp8moe {
namespace {

constexpr int kWarps = 4;
constexpr int kLoadsInFlight = 8;

FP8MOE_DEVICE void add_weighted(float (&sum)[kLaneValues], uint4 values, float weight) {
  const uint32_t pairs[] = {values.x, values.y, values.z, values.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_pair<Scalar::kBf16>(pairs[i]);
    sum[2 * i] = fmaf(pair.x, weight, sum[2 * i]);
    sum[2 * i + 1] = fmaf(pair.y, weight, sum[2 * i + 1]);
  }
}

template <Scalar kType>
FP8MOE_DEVICE uint4 pack_scaled(const float (&sum)[kLaneValues], float scale) {
  const auto pair = [&](int i) { return pack_pair<kType>(sum[i] * scale, sum[i + 1] * scale); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// A warp sums one span of one token. With few slots the span is longer, to keep as many loads in flight.
template <Overlap kOverlap, int kSlots>
__global__ void __launch_bounds__(32 * kWarps)
    combine_kernel(const __grid_constant__ CombineParams params, const int spans) {
  constexpr int kVectors = kLoadsInFlight / kSlots;
  const int lane = threadIdx.x % 32;
  const int64_t span = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32, token = span / spans;
  const int first_column = (span - token * spans) * kVectors * kWarpValues + lane * kLaneValues;

  // The GEMM kernel lets this one start only after the plan is complete, so these loads need not wait for it.
  int own_row = -1;
  float own_weight = 0.0f;
  if (token < params.tokens && lane < params.top_k) {
    const int64_t pair = token * params.top_k + lane;
    own_row = __ldcg(params.row_of_pair + pair);  // not through L1, which may hold an earlier call's plan
    const float weight = params.weights.data ? load_float(params.weights, pair) : 1.0f;
    own_weight = own_row >= 0 ? weight : 0.0f;
  }
  if constexpr (kOverlap == Overlap::kEarly) {
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
  }
  if (token >= params.tokens) return;

  float sums[kVectors][kLaneValues] = {};
  for (int first_slot = 0; first_slot < params.top_k; first_slot += kSlots) {
    uint4 values[kSlots][kVectors];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int row = __shfl_sync(~0u, own_row, first_slot + slot);
      const uint16_t* source = static_cast<const uint16_t*>(params.rows.data) + row * params.rows.stride;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const int column = first_column + i * kWarpValues;
        const bool is_present = row >= 0 && column < params.output.width;
        values[slot][i] = is_present ? __ldcs(reinterpret_cast<const uint4*>(source + column)) : uint4{};
      }
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float weight = __shfl_sync(~0u, own_weight, first_slot + slot);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) add_weighted(sums[i], values[slot][i], weight);
    }
  }

  uint16_t* target = static_cast<uint16_t*>(params.output.data) + token * params.output.stride;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const int column = first_column + i * kWarpValues;
    if (column >= params.output.width) break;
    *reinterpret_cast<uint4*>(target + column) = params.output.type == Scalar::kBf16
                                                     ? pack_scaled<Scalar::kBf16>(sums[i], params.output_scale)
                                                     : pack_scaled<Scalar::kFp16>(sums[i], params.output_scale);
  }
}

template <Overlap kOverlap, int kSlots>
void launch_for_slots(const CombineParams& params, Stream stream) {
  const int spans = ceil_div(params.output.width, kLoadsInFlight / kSlots * kWarpValues);
  const int64_t blocks = ceil_div(int64_t{params.tokens} * spans, kWarps);
  launch<kOverlap>(combine_kernel<kOverlap, kSlots>, blocks, 32 * kWarps, 0, stream, params, spans);
}

}  // namespace

template <Overlap kOverlap>
void launch_combine(const CombineParams& params, Stream stream) {
  if (params.top_k <= 2) return launch_for_slots<kOverlap, 2>(params, stream);
  if (params.top_k <= 4) return launch_for_slots<kOverlap, 4>(params, stream);
  launch_for_slots<kOverlap, 8>(params, stream);
}

template void launch_combine<Overlap::kNone>(const CombineParams&, Stream);
template void launch_combine<Overlap::kEarly>(const CombineParams&, Stream);

}  // namespace fp8moe
