// Writes a call's tokens in FP8 as a GEMM's stages hold them, so that TMA can load them: once for a dense kernel, or
// once for each of a token's pairs.
#include "common/launch.cuh"
#include "ptx/grid.cuh"
#include "sm90/w8a8/token_source.cuh"

namespace fp8moe::sm90::w8a8 {
namespace {

constexpr int kStagingThreads = 256;
constexpr int kPassGroups = kStagingThreads / kGroupLanes;
constexpr int kLoadsInFlight = 2;

template <bool kSorts>
__global__ void __launch_bounds__(kStagingThreads) staging_kernel(const __grid_constant__ StagingParams params) {
  if (!params.next_reads_early) ptx::let_next_kernel_start();  // it sets itself up meanwhile
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const uint32_t first = blockIdx.x * kLoadsInFlight * kPassGroups + threadIdx.x / kGroupLanes;
  const int lane = threadIdx.x % kGroupLanes;
  const auto token_of = [&](int i) { return int((first + i * kPassGroups) / params.groups); };
  const auto group_of = [&](int i) { return int((first + i * kPassGroups) % params.groups); };
  uint4 values[kLoadsInFlight] = {};
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    if (token_of(i) >= params.tokens) continue;
    load_lane<true>(params.source, token_of(i), group_of(i), group_of(i) * kGroup + lane * kLaneValues, values[i]);
  }
  QuantizedLane quantized[kLoadsInFlight];
  quantize_loaded<kLoadsInFlight>(params.source, values, quantized);
#pragma unroll 1
  for (int slot = 0; slot < (kSorts ? params.top_k : 1); ++slot) {
    int rows[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int token = token_of(i);
      rows[i] = token >= params.tokens ? -1 : kSorts ? params.padded_row_of_pair[token * params.top_k + slot] : token;
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (rows[i] < 0) continue;
      const int in_swizzle = uint32_t(rows[i]) % kSwizzleRows;
      codes_of_lane(params.staged.codes(group_of(i), rows[i] - in_swizzle), in_swizzle, lane) = quantized[i].codes;
      if (lane == 0) *params.staged.scales(group_of(i), rows[i]) = quantized[i].scale;
    }
  }
}

}  // namespace

void launch_staging(const StagingParams& params, Stream stream) {
  const Grid grid{ceil_div(int64_t{params.tokens} * params.groups.value(), kLoadsInFlight * kPassGroups)};
  launch<Overlap::kEarly>(params.padded_row_of_pair ? staging_kernel<true> : staging_kernel<false>, grid,
                          kStagingThreads, 0, stream, params);
}

void launch_plan(SortParams sort, const StagingParams& sorting, Stream stream) {
  sort.padded_row_of_pair = sorting.padded_row_of_pair;
  sm90::launch_plan(sort, QuantizeRowsParams{}, stream);
  launch_staging(sorting, stream);
}

}  // namespace fp8moe::sm90::w8a8
