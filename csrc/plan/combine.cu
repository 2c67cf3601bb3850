// A call's last kernel: each token's weighted sum of its experts' rows, in fp32 and in slot order.
#include "common/convert.cuh"
#include "common/launch.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"

namespace fp8moe {
namespace {

constexpr int kWarps = 4;
constexpr int kLoadsInFlight = 8;
constexpr int kManyTokens = 256;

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

FP8MOE_DEVICE void wait_for_strips(const CombineParams& params, int first_strip, int strips) {
  const int strip = first_strip + threadIdx.x;
  if (threadIdx.x < strips && strip * StripRows::kStripValues < params.output.width) {
    const int tiles = __ldcg(params.tile_count);
    while (ptx::load_acquire(params.strips_done + strip) != tiles) __nanosleep(100);
  }
  __syncthreads();
}

// Nothing will read these rows again, so those still in L2 need never be written to DRAM. A lane drops one line.
template <int kStrips>
FP8MOE_DEVICE void discard_strips(const CombineParams& params, int own_row, int slots, int first_strip) {
  constexpr int kLineValues = 64, kLines = kStrips * StripRows::kStripValues / kLineValues;
  const int lane = threadIdx.x % 32, column = first_strip * StripRows::kStripValues + lane % kLines * kLineValues;
  __syncwarp();
#pragma unroll 1
  for (int first_slot = 0; first_slot < slots; first_slot += 32 / kLines) {
    const int row = __shfl_sync(~0u, own_row, first_slot + lane / kLines);
    if (row >= 0 && column < params.output.width) ptx::discard_line(params.rows.at(row, column));
  }
}

// A warp sums one span of one token. With few slots the span has more strips, to keep as many loads in flight. Without
// a stated number of blocks for each SM, ptxas saves registers by waiting for each load before it starts the next.
template <Overlap kOverlap, int kSlots>
__global__ void __launch_bounds__(32 * kWarps, kSlots == 2 ? 6 : 8)
    combine_kernel(const __grid_constant__ CombineParams params, const Divisor fast_count) {
  constexpr int kStrips = kLoadsInFlight / kSlots;
  static_assert(kWarpValues == StripRows::kStripValues);
  // Blocks follow the order in which the rows lie.
  const uint32_t slow = blockIdx.x / fast_count, fast = blockIdx.x % fast_count;
  const int first_strip = (params.rows.is_tiled ? slow : fast) * kStrips;
  const int64_t token = int64_t{params.rows.is_tiled ? fast : slow} * kWarps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32, first_column = first_strip * kWarpValues + lane * kLaneValues;

  // The GEMM kernel lets this one start only after the plan is complete, so these loads need not wait for it, as long
  // as they pass L1 by.
  int own_row = -1;
  float own_weight = 0.0f;
  if (token < params.tokens && lane < params.top_k) {
    const int64_t pair = token * params.top_k + lane;
    own_row = __ldcg(params.row_of_pair + pair);
    const float weight = params.weights.data ? load_float<From::kL2>(params.weights, pair) : 1.0f;
    own_weight = weight;
  }
  // Behind an expert map most slots are empty, so those in use move to the first lanes.
  const uint32_t in_use = __ballot_sync(~0u, own_row >= 0);
  const int slots = __popc(in_use);
  if (slots < params.top_k) {
    const int source = __fns(in_use, 0, lane + 1);
    own_row = __shfl_sync(~0u, own_row, source), own_weight = __shfl_sync(~0u, own_weight, source);
    if (lane >= slots) own_row = -1, own_weight = 0.0f;
  }
  if constexpr (kOverlap != Overlap::kNone) {
    ptx::let_next_kernel_start();
    if (params.strips_done) wait_for_strips(params, first_strip, kStrips);
    // What follows in the stream waits only for this kernel, which therefore must not end before the GEMM's.
    if (!params.strips_done || blockIdx.x == gridDim.x - 1) ptx::wait_for_previous_kernel();
  }
  if (token >= params.tokens) return;

  float sums[kStrips][kLaneValues] = {};
#pragma unroll 1
  for (int first_slot = 0; first_slot < slots; first_slot += kSlots) {
    uint4 values[kSlots][kStrips];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int row = __shfl_sync(~0u, own_row, first_slot + slot);
      const uint16_t* const source = params.rows.at(row, first_column);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        const bool is_present = row >= 0 && first_column + i * kWarpValues < params.output.width;
        values[slot][i] =
            is_present ? __ldcs(reinterpret_cast<const uint4*>(source + i * params.rows.strip_stride)) : uint4{};
      }
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float weight = __shfl_sync(~0u, own_weight, first_slot + slot);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) add_weighted(sums[i], values[slot][i], weight);
    }
  }

  uint16_t* target = static_cast<uint16_t*>(params.output.data) + token * params.output.stride;
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    const int column = first_column + i * kWarpValues;
    if (column >= params.output.width) break;
    *reinterpret_cast<uint4*>(target + column) = params.output.type == Scalar::kBf16
                                                     ? pack_scaled<Scalar::kBf16>(sums[i], params.output_scale)
                                                     : pack_scaled<Scalar::kFp16>(sums[i], params.output_scale);
  }
  if (kOverlap == Overlap::kEarly && params.discards_rows) discard_strips<kStrips>(params, own_row, slots, first_strip);
}

template <Overlap kOverlap, int kSlots>
void launch_for_slots(const CombineParams& params, Stream stream) {
  const int spans = ceil_div(params.output.width, kLoadsInFlight / kSlots * kWarpValues);
  const int token_groups = ceil_div(params.tokens, kWarps);
  launch<kOverlap>(combine_kernel<kOverlap, kSlots>, {int64_t{token_groups} * spans}, 32 * kWarps, 0, stream, params,
                   Divisor(params.rows.is_tiled ? token_groups : spans));
}

}  // namespace

template <Overlap kOverlap>
void launch_combine(const CombineParams& params, Stream stream) {
  // With many tokens the loads must all be real ones. With few, each further round would add its latency.
  const int slots = params.tokens < kManyTokens ? params.top_k : params.usual_slots;
  const bool wastes_less = params.tokens >= kManyTokens && round_up(slots, 4) < round_up(slots, 8);
  if (slots <= 2) return launch_for_slots<kOverlap, 2>(params, stream);
  if (slots <= 4 || wastes_less) return launch_for_slots<kOverlap, 4>(params, stream);
  launch_for_slots<kOverlap, 8>(params, stream);
}

template void launch_combine<Overlap::kNone>(const CombineParams&, Stream);
template void launch_combine<Overlap::kEarly>(const CombineParams&, Stream);
template void launch_combine<Overlap::kEarlyIfAble>(const CombineParams&, Stream);

}  // namespace fp8moe
