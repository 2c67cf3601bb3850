// Both GEMMs of a layer on MXFP4 weights and FP8 tokens (W4A8), as one persistent kernel.
#include "common/launch.cuh"
#include "sm90/common/warp_roles.cuh"
#include "sm90/w4a8/consumer.cuh"
#include "sm90/w4a8/producer.cuh"

namespace fp8moe::sm90::w4a8 {
namespace {

constexpr int kRegisters = 232;  // of a consumer, all of which the largest tile needs

FP8MOE_DEVICE void run_store_warp(const LayerParams& params, Shared& shared) {
  announce_items(params, shared, [&](const Work& work) {
    const StripRows& output = params.output;
    if (work.gemm == 0 || !output.is_tiled) return false;
    uint16_t* const strip = static_cast<uint16_t*>(output.rows.data) + work.column_tile * output.strip_stride;
    ptx::store_bulk(strip + int64_t{work.first_row} * kTileColumns, staging_area(params, shared),
                    work.rows * kStagedRowBytes);
    return true;
  });
  ptx::wait_for_stores();
}

__global__ void __launch_bounds__(kThreads, 1) layer_kernel(const __grid_constant__ LayerParams params) {
  extern __shared__ Shared dynamic_shared[];
  take_roles<consume, produce_tokens, produce_weights, run_store_warp, kRegisters>(params, dynamic_shared[0]);
}

}  // namespace

void launch_layer(LayerParams params, int device, Stream stream) {
  params.stages = count_stages(params.schedule.tile_rows);
  allow_shared_bytes<layer_kernel>(sizeof(Shared), device);
  launch<Overlap::kEarly>(layer_kernel, {params.schedule.ctas}, kThreads, sizeof(Shared), stream, params);
}

}  // namespace fp8moe::sm90::w4a8
