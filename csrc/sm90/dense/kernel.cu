// A dense layer on FP8 weights and FP8 tokens: the layer kernel's tiles and blocks, on one panel.
#include "common/launch.cuh"
#include "quant/rows.cuh"
#include "sm90/dense/loaders.cuh"
#include "sm90/narrow_loop.cuh"

namespace fp8moe::sm90 {
namespace {

template <bool kFine, int kTokens>
FP8MOE_DEVICE void compute(const DenseParams& params, const Work& work, int warpgroup, DenseShared<kTokens>& shared) {
  using Shared = DenseShared<kTokens>;
  using Tile = std::conditional_t<kTokens == kWideRows, WideTile, NarrowTile<kTokens>>;
  const Weights& weights = params.weights;
  const Tile tile{{warpgroup, threadIdx.x}};
  const int in_tile = threadIdx.x % kPanelRows, column = work.column_tile * kPanelRows + in_tile;
  if (warpgroup == 0) {
    shared.row_scale[in_tile] = weights.row_scale ? weights.row_scale[column] : 1.0f;
  } else {
    shared.bias[in_tile] = load_bias(params.output.bias, column);
  }

  const std::conditional_t<kFine, FineScales<Tile, 1>, CoarseScales<Tile, 1>> scales(tile, weights, work);
  float sums[1][Tile::kValues] = {};
  StageCursor stage(params.shape.stages);
#pragma unroll 1
  for (int block = work.k_begin; block < work.k_end; ++block, stage.advance()) {
    stage.wait_this_lap(shared.full);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // cp.async wrote the tokens, and wgmma reads them
    const Operands operands(shared.stages, stage.index(), weights.layout.matrix.depth - block * kBlockK);
    const typename Shared::Scales& own = shared.scales[stage.index()];
    scales.add_block(tile, operands, {own.panels + work.column_tile % kPanels, own.tokens}, block,
                     shared.empty[stage.index()], sums);
  }
  ptx::let_next_kernel_start();

  MathBarrier::sync();
  auto& staged = *reinterpret_cast<typename Shared::Sums*>(shared.stages);
#pragma unroll
  for (int v = 0; v < Tile::kValues; ++v)
    staged.rows[tile.token(v)][tile.column(v)] = sums[0][v] * shared.row_scale[tile.column(v)];
  staged.join(work, shared.bias, params.output.rows);
}

template <bool kFine, int kTokens>
__global__ void __launch_bounds__(DenseShared<kTokens>::kThreads, DenseShared<kTokens>::kCtasPerSm)
    dense_kernel(const __grid_constant__ DenseParams params) {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  auto& shared = *reinterpret_cast<DenseShared<kTokens>*>(dynamic_shared);
  const Work work = params.shape.work(blockIdx.x);
  const int warp = warp_uniform(threadIdx.x / 32);
  // quantize_kernel has waited for all that came before it, so after it the weights can be loaded at once.
  const bool follows_quantizer = kTokens != kQuantizingRows && params.quantize.rows > 0;
  if (threadIdx.x == kMathThreads && !follows_quantizer) prefetch_panel(params.weights, work);
  if (threadIdx.x < params.shape.stages) {
    shared.full[threadIdx.x].init(1 + 32);
    shared.empty[threadIdx.x].init(kMathThreads);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
  __syncthreads();
  if (warp != kMathWarps || !follows_quantizer) ptx::wait_for_previous_kernel();

  if (warp < kMathWarps) {
    compute<kFine>(params, work, warp / 4, shared);
  } else if (warp == kMathWarps) {
    load_panel<kFine>(params, work, shared);
  } else {
    fill_tokens(params, work, warp - kMathWarps - 1, shared);
  }
}

constexpr int kQuantizeWarps = 8;

// Each block also starts on the weights of the dense kernel's CTA with its index.
__global__ void __launch_bounds__(32 * kQuantizeWarps)
    quantize_kernel(const __grid_constant__ DenseParams params,
                    const __grid_constant__ QuantizeRows<kQuantizeWarps> job, const int dense_ctas) {
  if (threadIdx.x == 0 && blockIdx.x < dense_ctas) prefetch_panel(params.weights, params.shape.work(blockIdx.x));
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  job.run(blockIdx.x);
}

template <bool kFine, int kTokens>
void launch_as(DenseParams& params, int multiprocessors, int device, Stream stream) {
  using Shared = DenseShared<kTokens>;
  constexpr auto kKernel = dense_kernel<kFine, kTokens>;
  constexpr int kMostStages = Shared::stages_that_fit(1);
  DenseShape& shape = params.shape;
  const int stages = shape.ctas() <= multiprocessors ? kMostStages : Shared::stages_that_fit(Shared::kCtasPerSm);
  shape.stages = forced_or(shape.stages, stages, Shared::kLeastStages, kMostStages);
  if (kTokens != kQuantizingRows && params.quantize.rows > 0) {
    const QuantizeRows<kQuantizeWarps> job(params.quantize);
    const int first_wave = std::min<int64_t>(shape.ctas(), Shared::kCtasPerSm * multiprocessors);
    launch<Overlap::kEarly>(quantize_kernel, {std::max<int64_t>(job.blocks(), first_wave)}, 32 * kQuantizeWarps, 0,
                            stream, params, job, first_wave);
  }
  allow_shared_bytes<kKernel, true>(Shared::bytes(kMostStages), device);
  launch<Overlap::kEarly>(kKernel, {shape.ctas(), int(shape.splits.value())}, Shared::kThreads,
                          Shared::bytes(shape.stages), stream, params);
}

ClusterRoom query_room(int device) {
  using Shared = DenseShared<kWideRows>;
  constexpr auto kKernel = dense_kernel<false, kWideRows>;
  constexpr int kBytes = Shared::bytes(Shared::stages_that_fit(1));
  allow_shared_bytes<kKernel, true>(kBytes, device);
  ClusterRoom room{0, count_multiprocessors(device)};
  for (unsigned size = 2; size <= kMaxSplits; ++size) {
    cudaLaunchAttribute cluster = cluster_attribute(size);
    const cudaLaunchConfig_t config{dim3(size), dim3(Shared::kThreads), kBytes, nullptr, &cluster, 1};
    check_cuda(cudaOccupancyMaxActiveClusters(&room[size], kKernel, &config));
  }
  return room;
}

}  // namespace

ClusterRoom cluster_room(int device) { return once_per_device<query_room>(device); }

void launch_dense(DenseParams params, int multiprocessors, int device, Stream stream) {
  with_tile_rows<kFp8DenseTiles>(params.shape.tile_rows, [&]<int kTokens>() {
    if constexpr (kTokens <= kNarrowRows) {
      if (params.fine_scales) return launch_as<true, kTokens>(params, multiprocessors, device, stream);
    }
    launch_as<false, kTokens>(params, multiprocessors, device, stream);
  });
}

}  // namespace fp8moe::sm90
