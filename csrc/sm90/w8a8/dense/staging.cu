// Writes a call's tokens in FP8 as the dense kernel's stages hold them, so that TMA can load them. In kernel.cu it
// would be charged 1 KB of static shared memory.
#include "common/launch.cuh"
#include "ptx/grid.cuh"
#include "sm90/w8a8/dense/arguments.h"
#include "sm90/w8a8/token_source.cuh"

namespace fp8moe::sm90::w8a8 {
namespace {

constexpr int kStagingThreads = 256;
constexpr int kPassGroups = kStagingThreads / kGroupLanes;
constexpr int kLoadsInFlight = 2;

__global__ void __launch_bounds__(kStagingThreads)
    staging_kernel(const __grid_constant__ TokenSource source, const __grid_constant__ IntermediateRows staged,
                   const int rows, const Divisor groups) {
  ptx::let_next_kernel_start();  // it sets itself up meanwhile
  ptx::wait_for_previous_kernel();
  const uint32_t first = blockIdx.x * kLoadsInFlight * kPassGroups + threadIdx.x / kGroupLanes;
  const int lane = threadIdx.x % kGroupLanes;
  uint4 values[kLoadsInFlight] = {};
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const int row = (first + i * kPassGroups) / groups, group = (first + i * kPassGroups) % groups;
    if (row < rows) load_lane(source, row, group, group * kGroup + lane * kLaneValues, values[i]);
  }
  QuantizedLane quantized[kLoadsInFlight];
  quantize_loaded<kLoadsInFlight>(source, values, quantized);
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const int row = (first + i * kPassGroups) / groups, group = (first + i * kPassGroups) % groups;
    if (row >= rows) continue;
    codes_of_lane(staged.codes(group, row - row % kSwizzleRows), row % kSwizzleRows, lane) = quantized[i].codes;
    if (lane == 0) *staged.scales(group, row) = quantized[i].scale;
  }
}

}  // namespace

void launch_staging(const DenseParams& params, Stream stream) {
  const DenseShape& shape = params.shape;
  const Grid grid{ceil_div(int64_t{shape.tokens} * shape.k_blocks, kLoadsInFlight * kPassGroups)};
  launch<Overlap::kEarly>(staging_kernel, grid, kStagingThreads, 0, stream, params.tokens, params.staged, shape.tokens,
                          Divisor(shape.k_blocks));
}

}  // namespace fp8moe::sm90::w8a8
