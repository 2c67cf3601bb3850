// The W8A8 dense kernel: the layer kernel's tiles and blocks, on one panel. Its shared memory comes first, then its
// producers and its consumers.
#include "common/launch.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/common/dense/join.cuh"
#include "sm90/w8a8/dense/arguments.h"
#include "sm90/w8a8/mainloop.cuh"
#include "sm90/w8a8/token_source.cuh"

namespace fp8moe::sm90::w8a8 {
namespace {

template <int kTokens>
struct DenseShared {
  static constexpr int kMaxStages = 12;
  static constexpr int kQuantizingWarps = kTokens == kQuantizingRows ? 3 : 0;
  static constexpr int kThreads = kConsumerThreads + 32 * (1 + kQuantizingWarps);
  static constexpr int kCtasPerSm = kTokens <= kSwapAbRows ? 2 : 1;

  struct alignas(1024) Stage {
    uint8_t weights[kPanelRows * kBlockK];
    uint8_t tokens[kTokens * kBlockK];
  };

  struct alignas(16) Scales {
    float panels[kBlockScales];
    float tokens[kTokens];
  };

  ptx::Mbarrier full[kMaxStages], empty[kMaxStages];
  Scales scales[kMaxStages];
  alignas(16) float bias[kPanelRows];
  float row_scale[kPanelRows];
  Stage stages[kMaxStages];  // a launch has only the first few, and partial sums take their place at the end

  static_assert(kTokens * sizeof(TokenSums<kPanelRows>) <= kLeastStages * sizeof(Stage));
  static_assert(kQuantizingWarps <= kLeastStages, "or a warp could wait for a stage two laps ahead");

  static constexpr int bytes(int stages) { return offsetof(DenseShared, stages) + stages * sizeof(Stage); }

  static constexpr int stages_that_fit(int ctas_per_sm) {
    constexpr int kSmBytes = 228 << 10, kReservedBytes = 1 << 10;
    return std::min<int>((kSmBytes / ctas_per_sm - kReservedBytes - bytes(0)) / sizeof(Stage), kMaxStages);
  }

  static constexpr int most_bytes() { return bytes(stages_that_fit(1)); }
};

// Rows past the tile's last keep stale bytes, and reach only accumulators that are never stored.
template <bool kFine, int kTokens>
FP8MOE_DEVICE void load_blocks(const DenseParams& params, const Work& work, DenseShared<kTokens>& shared) {
  constexpr uint32_t kPanelScaleBytes = kFine ? 0 : kBlockScales * sizeof(float);
  const MatrixLayout& matrix = params.weights.layout.matrix;
  const uint8_t* source = params.weights.data + matrix.block_offset(work.column_tile, work.k_begin);
  const float* panel_scales =
      params.weights.block_scale + int64_t{work.column_tile / kPanels} * matrix.k_blocks() * kBlockScales;
  const uint32_t rows = kTokens == kQuantizingRows ? 0 : work.rows;
  const uint32_t token_bytes = rows * kBlockK, token_scale_bytes = round_up(rows, kVectorFloats) * sizeof(float);
  const uint64_t policy = ptx::l2_policy(!work.shares_weights), reread = ptx::l2_policy(false);
  StageCursor stage(params.shape.stages);
#pragma unroll 1
  for (int block = work.k_begin; block < work.k_end; ++block, stage.advance()) {
    const uint32_t bytes = matrix.panel_rows(work.column_tile) * matrix.row_bytes(block);
    ptx::Mbarrier& full = shared.full[stage.index()];
    auto& scales = shared.scales[stage.index()];
    stage.wait_last_lap(shared.empty);
    if (ptx::elect_one()) {
      full.arrive_expecting(bytes + kPanelScaleBytes + token_bytes + token_scale_bytes);
      ptx::copy_bulk(shared.stages[stage.index()].weights, source, bytes, full, policy);
      if (kPanelScaleBytes)
        ptx::copy_bulk(scales.panels, panel_scales + block * kBlockScales, kPanelScaleBytes, full, reread);
      if (kTokens != kQuantizingRows) {
        const IntermediateRows& staged = params.staged;
        ptx::copy_bulk(shared.stages[stage.index()].tokens, staged.codes(block, work.first_row), token_bytes, full,
                       reread);
        ptx::copy_bulk(scales.tokens, staged.scales(block, work.first_row), token_scale_bytes, full, reread);
      }
    }
    source += bytes;
  }
}

// With so few tokens, every CTA quantizes its own share of K sooner than another kernel could. Warps take turns at the
// blocks.
template <int kRows>
FP8MOE_DEVICE void quantize_tokens(const DenseParams& params, const Work& work, int warp,
                                   DenseShared<kQuantizingRows>& shared) {
  constexpr int kWarps = DenseShared<kQuantizingRows>::kQuantizingWarps;
  constexpr int kPassRows = 32 / kGroupLanes, kPasses = kRows / kPassRows, kBlocksInFlight = 2;
  const int lane = threadIdx.x % kGroupLanes, own_row = threadIdx.x % 32 / kGroupLanes;
  StageCursor stage(params.shape.stages);
  stage.skip(warp);
#pragma unroll 1
  for (int first = work.k_begin + warp; first < work.k_end; first += kBlocksInFlight * kWarps) {
    uint4 values[kBlocksInFlight][kPasses] = {};
#pragma unroll
    for (int i = 0; i < kBlocksInFlight * kPasses; ++i) {
      const int block = first + i / kPasses * kWarps, row = i % kPasses * kPassRows + own_row;
      if (block < work.k_end && row < work.rows) {
        load_lane(params.tokens, work.first_row + row, block, block * kBlockK + lane * kLaneValues,
                  values[i / kPasses][i % kPasses]);
      }
    }
#pragma unroll
    for (int ahead = 0; ahead < kBlocksInFlight && first + ahead * kWarps < work.k_end; ++ahead, stage.skip(kWarps)) {
      QuantizedLane quantized[kPasses];
      quantize_loaded<kPasses>(params.tokens, values[ahead], quantized);
      stage.wait_last_lap(shared.empty);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * kPassRows + own_row;
        codes_of_lane(shared.stages[stage.index()].tokens, row, lane) = quantized[pass].codes;
        if (lane == 0) shared.scales[stage.index()].tokens[row] = quantized[pass].scale;
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      shared.full[stage.index()].arrive();
    }
  }
}

template <bool kFine, int kTokens>
FP8MOE_DEVICE void consume(const DenseParams& params, const Work& work, int warpgroup, DenseShared<kTokens>& shared) {
  using Shared = DenseShared<kTokens>;
  using Tile = std::conditional_t<kTokens == kWideRows, WideTile, SwapAbTile<kTokens>>;
  const Weights& weights = params.weights;
  const Tile tile{{warpgroup, threadIdx.x}};
  const int in_tile = threadIdx.x % kPanelRows, column = work.column_tile * kPanelRows + in_tile;
  if (warpgroup == 0) {
    shared.row_scale[in_tile] = weights.row_scale ? weights.row_scale[column] : 1.0f;
  } else {
    shared.bias[in_tile] = load_bias(params.output.bias, column);
  }

  const std::conditional_t<kFine, FineScales<Tile, 1>, CoarseScales<Tile, 1>> scales(tile, weights, work);
  float accum[1][Tile::kValues] = {};
  StageCursor stage(params.shape.stages);
  if (kTokens == kWideRows && warpgroup == 1) WideTile{warpgroup}.end_turn();  // gives the other one the first turn
#pragma unroll 1
  for (int block = work.k_begin; block < work.k_end; ++block, stage.advance()) {
    stage.wait_this_lap(shared.full);
    const Operands operands(shared.stages, stage.index(), weights.layout.matrix.depth - block * kBlockK);
    const typename Shared::Scales& own = shared.scales[stage.index()];
    scales.add_block(tile, operands, {own.panels + work.column_tile % kPanels, own.tokens}, block,
                     shared.empty[stage.index()], accum);
  }
  if (kTokens == kWideRows && warpgroup == 0) WideTile{warpgroup}.wait_for_turn();  // leaves no barrier half complete
  ptx::let_next_kernel_start();

  ConsumerBarrier::sync();
  auto* const staged = reinterpret_cast<TokenSums<kPanelRows>*>(shared.stages);
#pragma unroll
  for (int v = 0; v < Tile::kValues; ++v)
    staged[tile.token(v)].columns[tile.column(v)] = accum[0][v] * shared.row_scale[tile.column(v)];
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
    shared.empty[stage].init(kConsumerThreads);
  });
  __syncthreads();
  ptx::wait_for_previous_kernel();

  if (warp < kConsumerWarps) {
    consume<kFine>(params, work, warp / 4, shared);
  } else if (warp == kConsumerWarps) {
    load_blocks<kFine>(params, work, shared);
  } else if constexpr (kTokens == kQuantizingRows) {
    with_first_to_hold<std::array{2, 4, kQuantizingRows}>(
        work.rows, [&]<int kRows>() { quantize_tokens<kRows>(params, work, warp - kConsumerWarps - 1, shared); });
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
    if constexpr (kTokens <= kSwapAbRows) {
      if (params.fine_scales) return launch_as<true, kTokens>(params, device, stream);
    }
    launch_as<false, kTokens>(params, device, stream);
  });
}

}  // namespace fp8moe::sm90::w8a8
