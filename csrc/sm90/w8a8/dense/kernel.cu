// A dense layer on FP8 weights and FP8 tokens: the layer kernel's tiles and blocks, on one panel.
#include "common/launch.cuh"
#include "ptx/grid.cuh"
#include "sm90/w8a8/dense/loaders.cuh"
#include "sm90/w8a8/narrow_loop.cuh"

namespace fp8moe::sm90::w8a8 {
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
  if (kTokens == kWideRows && warpgroup == 1) WideTile{warpgroup}.end_turn();  // gives the other one the first turn
#pragma unroll 1
  for (int block = work.k_begin; block < work.k_end; ++block, stage.advance()) {
    stage.wait_this_lap(shared.full);
    const Operands operands(shared.stages, stage.index(), weights.layout.matrix.depth - block * kBlockK);
    const typename Shared::Scales& own = shared.scales[stage.index()];
    scales.add_block(tile, operands, {own.panels + work.column_tile % kPanels, own.tokens}, block,
                     shared.empty[stage.index()], sums);
  }
  if (kTokens == kWideRows && warpgroup == 0) WideTile{warpgroup}.wait_for_turn();  // leaves no barrier half complete
  ptx::let_next_kernel_start();

  MathBarrier::sync();
  auto* const staged = reinterpret_cast<TokenSums<kPanelRows>*>(shared.stages);
#pragma unroll
  for (int v = 0; v < Tile::kValues; ++v)
    staged[tile.token(v)].columns[tile.column(v)] = sums[0][v] * shared.row_scale[tile.column(v)];
  join(staged, work, shared.bias, params.output.rows);
}

template <bool kFine, int kTokens>
__global__ void __launch_bounds__(DenseShared<kTokens>::kThreads, DenseShared<kTokens>::kCtasPerSm)
    dense_kernel(const __grid_constant__ DenseParams params) {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  auto& shared = *reinterpret_cast<DenseShared<kTokens>*>(dynamic_shared);
  const Work work = params.shape.work(blockIdx.x);
  const int warp = warp_uniform(threadIdx.x / 32);
  init_stages(params.shape.stages, warp, [&](int stage) {
    shared.full[stage].init(kTokens == kQuantizingRows ? 1 + 32 : 1);
    shared.empty[stage].init(kMathThreads);
  });
  __syncthreads();
  ptx::wait_for_previous_kernel();

  if (warp < kMathWarps) {
    compute<kFine>(params, work, warp / 4, shared);
  } else if (warp == kMathWarps) {
    load_blocks<kFine>(params, work, shared);
  } else if constexpr (kTokens == kQuantizingRows) {
    with_first_to_hold<std::array{2, 4, kQuantizingRows}>(
        work.rows, [&]<int kRows>() { quantize_tokens<kRows>(params, work, warp - kMathWarps - 1, shared); });
  }
}

template <bool kFine, int kTokens>
auto allowed_kernel(int device) {
  allow_shared_bytes<dense_kernel<kFine, kTokens>, true>(DenseShared<kTokens>::most_bytes(), device);
  return dense_kernel<kFine, kTokens>;
}

template <bool kFine, int kTokens>
void launch_as(DenseParams& params, int device, Stream stream) {
  using Shared = DenseShared<kTokens>;
  DenseShape& shape = params.shape;
  shape.stages = std::min(shape.stages, Shared::stages_that_fit(shape.shares_sms ? Shared::kCtasPerSm : 1));
  if (kTokens != kQuantizingRows) launch_staging(params, stream);
  // Given the room, the GPU puts two CTAs on one SM while others are idle.
  const int bytes =
      Shared::bytes(shape.shares_sms ? shape.stages : std::max(shape.stages, Shared::stages_that_fit(2) + 1));
  launch<Overlap::kEarly>(allowed_kernel<kFine, kTokens>(device), {shape.ctas(), int(shape.splits.value())},
                          Shared::kThreads, bytes, stream, params);
}

ClusterRoom query_room(int device) {
  using Shared = DenseShared<kWideRows>;
  return room_for(allowed_kernel<false, kWideRows>(device), Shared::kThreads, Shared::most_bytes(), device);
}

}  // namespace

ClusterRoom cluster_room(int device) { return once_per_device<query_room>(device); }

void launch_dense(DenseParams params, int device, Stream stream) {
  with_first_to_hold<kDenseTiles>(params.shape.tile_rows, [&]<int kTokens>() {
    if constexpr (kTokens <= kNarrowRows) {
      if (params.fine_scales) return launch_as<true, kTokens>(params, device, stream);
    }
    launch_as<false, kTokens>(params, device, stream);
  });
}

}  // namespace fp8moe::sm90::w8a8
