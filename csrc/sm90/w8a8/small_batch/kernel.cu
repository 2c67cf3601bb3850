// The W8A8 small-batch kernel, which runs either GEMM. One warpgroup is the consumer, with weights as M and tokens as
// N (swap-AB), and writes the results. Each of the other warps is the producer of one stage.
#include "common/activation.cuh"
#include "common/launch.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/common/small_batch/expert_groups.cuh"
#include "sm90/w8a8/small_batch/arguments.h"
#include "sm90/w8a8/token_source.cuh"

namespace fp8moe::sm90::w8a8 {
namespace {

using small_batch::Block, small_batch::Member, small_batch::Schedule, small_batch::ScheduleShape,
    small_batch::ExpertGroups, small_batch::Tile;
using small_batch::kMaxCluster, small_batch::kMaxTokens, small_batch::kStepBlocks;

constexpr int kConsumerThreads = 128;
constexpr int kStages = 5;  // a sixth gains at most 1% on an H100
constexpr int kThreads = kConsumerThreads + 32 * kStages;
constexpr int kTileRows = kHalves * kHalfRows;

static_assert(kStepBlocks * kMaxTokens == kSwizzleRows);

// One step.
struct alignas(1024) Stage {
  uint8_t weights[kStepBlocks][kTileRows * kBlockK];
  uint8_t tokens[kStepBlocks * kMaxTokens * kBlockK];  // both blocks' rows, as the 8 columns of one wgmma
};

// A block's product is multiplied by its row's factor and its token's.
struct alignas(16) BlockFactors {
  float rows[kTileRows];
  float tokens[kMaxTokens];
  int row_bytes;
};

struct Shared {
  Stage stages[kStages];
  BlockFactors factors[kStages][kStepBlocks];
  float2 exchanged[kMaxCluster - 1][kConsumerThreads];  // sums from other threads or CTAs
  ExpertGroups expert_groups;
  ptx::Mbarrier full[kStages], empty[kStages], exchange_landed;

  FP8MOE_DEVICE void init_barriers() {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(32);
      empty[i].init(kConsumerThreads);
    }
    exchange_landed.init(1);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
};

static_assert(2 * (sizeof(Shared) + 1024) <= 228 * 1024, "an SM must hold a CTA of each GEMM");

static_assert(kStepBlocks * kGroupLanes == 32 && kTileRows == 4 * kGroupLanes);

// A lane's part in loading one block.
class BlockProducer {
 public:
  FP8MOE_DEVICE BlockProducer(const SmallBatchParams& params, const ExpertGroups& expert_groups, const Tile& tile,
                              const Block& block)
      : params_(params),
        block_(block),
        members_(expert_groups.members[block.expert_group]),
        expert_(expert_groups.experts[block.expert_group]) {
    row_ = first_row(layout(), tile.index, half());
  }

  FP8MOE_DEVICE void start_weights(uint8_t* target, ptx::Mbarrier& full) const {
    if (!moves_weights()) return;
    full.expect(bytes());
    ptx::copy_bulk(target + half() * kHalfRows * row_bytes(), source(), bytes(), full, ptx::l2_policy(true));
  }

  FP8MOE_DEVICE void load_scales() {
    const Weights& weights = params_.weights;
    const int64_t tile = int64_t{expert_} * layout().tiles() + table_tile();
    panel_scale_ =
        weights.block_scale[(tile * layout().matrix.k_blocks() + block_.index) * kBlockScales + table_half()];
    row_scales_ = {1.0f, 1.0f, 1.0f, 1.0f};
    if (weights.row_scale) {
      const float* first = weights.row_scale + tile * kTileColumns + table_half() * kPanelRows + row_ % kPanelRows;
      row_scales_ = reinterpret_cast<const float4*>(first)[lane() % kHalfLanes];
    }
  }

  // A token outside the expert group gets zeros.
  FP8MOE_DEVICE void load_tokens(bool reads_pairs) {
    const int column = block_.index * kBlockK + lane() * kLaneValues;
#pragma unroll
    for (int token = 0; token < kMaxTokens && token < params_.tokens; ++token) {
      const int pair = members_[token].pair;
      tokens_[token] = {};
      if (pair >= 0 && !block_.is_padding)
        load_lane(params_.input, reads_pairs ? pair : token, block_.index, column, tokens_[token]);
    }
  }

  FP8MOE_DEVICE void write(uint8_t* tokens, int first_row, BlockFactors& factors) const {
#pragma unroll
    for (int token = 0; token < kMaxTokens && token < params_.tokens; ++token) {
      const Member member = members_[token];
      QuantizedLane quantized{};
      if (__any_sync(~0u, member.pair >= 0)) quantize_loaded<1>(params_.input, &tokens_[token], &quantized);
      codes_of_lane(tokens, first_row + token, lane()) = quantized.codes;
      if (lane() == 0) factors.tokens[token] = member.pair >= 0 ? quantized.scale * member.weight : 0.0f;
    }
    reinterpret_cast<float4*>(factors.rows)[lane()] = {row_scales_.x * panel_scale_, row_scales_.y * panel_scale_,
                                                       row_scales_.z * panel_scale_, row_scales_.w * panel_scale_};
    if (lane() == 0) factors.row_bytes = row_bytes();
  }

  static FP8MOE_DEVICE int lane() { return threadIdx.x % kGroupLanes; }

 private:
  static constexpr int kHalfLanes = kGroupLanes / kHalves;

  static FP8MOE_DEVICE int half() { return lane() / kHalfLanes; }
  FP8MOE_DEVICE const WeightLayout& layout() const { return params_.weights.layout; }

  FP8MOE_DEVICE int row_bytes() const { return layout().matrix.row_bytes(block_.index); }
  FP8MOE_DEVICE int bytes() const { return min(layout().matrix.rows - row_, kHalfRows) * row_bytes(); }
  FP8MOE_DEVICE bool moves_weights() const { return lane() % kHalfLanes == 0 && bytes() > 0; }

  FP8MOE_DEVICE const uint8_t* source() const {
    const int64_t block = layout().block_offset(expert_, table_tile(), table_half(), block_.index);
    return params_.weights.data + block + uint32_t(row_) % kPanelRows * row_bytes();
  }

  // Where the half lies among the tiles that the weights and their tables are packed for.
  FP8MOE_DEVICE int table_tile() const { return uint32_t(row_) / (layout().gated ? kPanelRows : kTileColumns); }
  FP8MOE_DEVICE int table_half() const { return layout().gated ? half() : uint32_t(row_) / kPanelRows % kPanels; }

  const SmallBatchParams& params_;
  Block block_;
  const Member* members_;
  int expert_;
  int row_;
  float panel_scale_;
  float4 row_scales_;  // of the lane's four rows
  uint4 tokens_[kMaxTokens];
};

// Forming the expert groups takes about as long as reading 4 MB. Meanwhile, assume that each pair is one, as those of
// the first token are. The CTAs that share a panel each fetch other blocks of it.
FP8MOE_DEVICE void prefetch_first_blocks(const SmallBatchParams& params, const ScheduleShape& shape) {
  constexpr int kPanelTiles = kPanelRows / kHalfRows, kBytes = kPanelRows * kBlockK;
  const WeightLayout& layout = params.weights.layout;
  const int pair = blockIdx.x / shape.tiles, tile = blockIdx.x % shape.tiles, half = threadIdx.x % 32;
  if (half >= kHalves) return;
  const int expert = expert_of_pair(params.routing, pair), panel = tile / kPanelTiles;
  const int skipped = tile % kPanelTiles * kBytes;
  const int left = layout.matrix.panel_rows(panel) * layout.matrix.depth - skipped;
  if (expert >= 0 && left > 0)
    ptx::prefetch_bulk(params.weights.data + layout.block_offset(expert, panel, half, 0) + skipped, min(kBytes, left));
}

// Each producer warp has a stage of its own, and each half of the warp a block.
FP8MOE_DEVICE void fill_stage(const SmallBatchParams& params, const ScheduleShape& shape, const Schedule& schedule,
                              int stage, Shared& shared) {
  const int in_step = threadIdx.x % 32 / kGroupLanes;
  int steps_left = schedule.tiles * schedule.steps - stage;
#pragma unroll 1
  for (int turn = 0, step = stage, lap = 0; steps_left > 0; steps_left -= kStages, step += kStages, ++lap) {
    if (steps_left <= kStages) ptx::let_next_kernel_start();  // any sooner, and its loads would delay these
#pragma unroll 1
    for (; step >= schedule.steps; step -= schedule.steps) ++turn;
    const Tile tile = schedule.tile(turn);
    BlockProducer producer(params, shared.expert_groups, tile, schedule.block(tile, step, in_step));
    const auto start_weights = [&] {
      producer.start_weights(shared.stages[stage].weights[in_step], shared.full[stage]);
    };
    producer.load_scales();
    if (lap == 0) start_weights();
    if (lap == 0) ptx::wait_for_previous_kernel();  // so the second GEMM's first weights load while the first finishes
    producer.load_tokens(shape.gemm == 1);
    if (lap > 0) {
      shared.empty[stage].wait(~lap & 1);
      start_weights();
    }
    producer.write(shared.stages[stage].tokens, in_step * kMaxTokens, shared.factors[stage][in_step]);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    shared.full[stage].arrive();
  }
}

using ConsumerBarrier = ptx::NamedBarrier<1, kConsumerThreads>;

// wgmma gives a thread two rows, 8 apart, times two tokens of one of a step's blocks. When a tile ends, the lanes that
// have the same tokens add their blocks, and each keeps one row.
using Accumulators = float[2][2];
using Sums = float[2];

FP8MOE_DEVICE int own_block() { return threadIdx.x / 2 % 2; }
FP8MOE_DEVICE int own_token(int i) { return threadIdx.x % 2 * 2 + i; }
FP8MOE_DEVICE int own_row(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * i; }
FP8MOE_DEVICE int kept_row() { return own_row(own_block()); }

FP8MOE_DEVICE uint32_t kept_column(const WeightLayout& layout, const Tile& tile) {
  return first_row(layout, tile.index, kept_row() / kHalfRows) + kept_row() % kHalfRows;
}

FP8MOE_DEVICE void add_bias(const Weights& weights, int gemm, const ExpertGroups& expert_groups, const Tile& tile,
                            Sums& sums) {
  const WeightLayout& layout = weights.layout;
  const uint32_t column = kept_column(layout, tile), panel = column / kPanelRows;
  const float* bias = weights.bias + (layout.gated ? kPanels * panel + kept_row() / kHalfRows : panel) * kPanelRows +
                      column % kPanelRows;
#pragma unroll 4
  for (int expert_group = tile.first_group; expert_group < tile.first_group + tile.expert_groups; ++expert_group) {
    const float value = bias[int64_t{expert_groups.experts[expert_group]} * layout.tiles() * kTileColumns];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Member member = expert_groups.members[expert_group][own_token(i)];
      if (member.pair >= 0) sums[i] = fmaf(value, gemm == 0 ? 1.0f : member.weight, sums[i]);
    }
  }
}

FP8MOE_DEVICE void add_step(const Stage& stage, const BlockFactors (&factors)[kStepBlocks], ptx::Mbarrier& empty,
                            Accumulators& accum) {
  constexpr int kMmaVectors = 2;
  float products[kStepBlocks][4], scales[4];
  int row_bytes[kStepBlocks];
#pragma unroll
  for (int block = 0; block < kStepBlocks; ++block) row_bytes[block] = __shfl_sync(~0u, factors[block].row_bytes, 0);
  ptx::wgmma_begin();
#pragma unroll
  for (int vector = 0; vector < kBlockK / kVectorBytes; vector += kMmaVectors) {
    const uint64_t tokens = ptx::matrix_descriptor(ptx::shared_address(stage.tokens) / 16 + vector, kBlockK);
#pragma unroll
    for (int block = 0; block < kStepBlocks; ++block) {
      // A half block of weights is read twice over: the tokens' other half is zero.
      const uint32_t start = ptx::shared_address(stage.weights[block]) / 16 + (vector & (row_bytes[block] / 16 - 1));
      const uint64_t weights = ptx::matrix_descriptor(start, row_bytes[block]);
      vector == 0 ? ptx::wgmma_e4m3<false>(products[block], weights, tokens)
                  : ptx::wgmma_e4m3<true>(products[block], weights, tokens);
    }
  }
  ptx::wgmma_commit();
  const BlockFactors& own = factors[own_block()];
#pragma unroll
  for (int i = 0; i < 4; ++i) scales[i] = own.rows[own_row(i / 2)] * own.tokens[own_token(i % 2)];
  ptx::wgmma_wait();
  empty.arrive();
#pragma unroll
  for (auto& product : products) ptx::pin(product);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    accum[i / 2][i % 2] = fmaf(own_block() ? products[1][i] : products[0][i], scales[i], accum[i / 2][i % 2]);
}

FP8MOE_DEVICE void add_blocks(const Accumulators& accum, Sums& sums) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float kept = own_block() ? accum[1][i] : accum[0][i], given = own_block() ? accum[0][i] : accum[1][i];
    sums[i] += kept + __shfl_xor_sync(~0u, given, 2);
  }
}

// The cluster's first CTA adds the others' sums, in a fixed order, and gets true.
FP8MOE_DEVICE bool join_cluster(int cluster, Sums& sums, Shared& shared) {
  if (const int rank = ptx::cluster_rank(); rank > 0) {
    ptx::send(0, &shared.exchanged[rank - 1][threadIdx.x], {sums[0], sums[1]}, shared.exchange_landed);
    return false;
  }
  shared.exchange_landed.wait(0);
#pragma unroll
  for (int other = 0; other < kMaxCluster - 1; ++other) {
    const float2 part = other < cluster - 1 ? shared.exchanged[other][threadIdx.x] : float2{};
    sums[0] += part.x, sums[1] += part.y;
  }
  return true;
}

// With a gate, the upper two warps hold the up rows, and the lower two write the results.
FP8MOE_DEVICE void write_intermediate(const SmallBatchParams& params, const Tile& tile, int turn, Sums& sums,
                                      Shared& shared) {
  constexpr int kHalfThreads = kConsumerThreads / kHalves;
  float2* const exchanged = shared.exchanged[turn % 2];
  exchanged[threadIdx.x] = {sums[0], sums[1]};
  ConsumerBarrier::sync();
  const float2 other = exchanged[threadIdx.x ^ kHalfThreads];
  Sums up = {other.x, other.y};
  activate(params.activation, sums, up);
  const int column = kept_column(params.weights.layout, tile);
  const bool writes = column < params.output.width && (threadIdx.x < kHalfThreads || !params.weights.layout.gated);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = shared.expert_groups.members[tile.first_group][own_token(i)].pair;
    if (writes && pair >= 0)
      static_cast<__nv_bfloat16*>(params.output.data)[pair * params.output.stride + column] = sums[i];
  }
}

FP8MOE_DEVICE void write_output(const SmallBatchParams& params, const Tile& tile, const Sums& sums) {
  const int column = tile.index * kTileRows + kept_row();
  const float first = sums[0] * params.output_scale, second = sums[1] * params.output_scale;
  const uint32_t pair = params.output.type == Scalar::kBf16 ? pack_pair<Scalar::kBf16>(first, second)
                                                            : pack_pair<Scalar::kFp16>(first, second);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (own_token(i) < params.tokens && column < params.output.width) {
      static_cast<uint16_t*>(params.output.data)[own_token(i) * params.output.stride + column] = pair >> 16 * i;
    }
  }
}

FP8MOE_DEVICE void consume(const SmallBatchParams& params, const ScheduleShape& shape, const Schedule& schedule,
                           Shared& shared) {
  int stage = 0, lap = 0, steps_left = schedule.tiles * schedule.steps;
#pragma unroll 1
  for (int turn = 0; turn < schedule.tiles; ++turn) {
    const Tile tile = schedule.tile(turn);
    Sums sums = {};
    Accumulators accum = {};
    if (params.weights.bias && ptx::cluster_rank() == 0)
      add_bias(params.weights, shape.gemm, shared.expert_groups, tile, sums);
    if (shape.gemm == 1) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0; step < schedule.steps; ++step) {
      if (steps_left-- <= 2 * kStages) ptx::let_next_kernel_start();  // about when the producers do
      shared.full[stage].wait(lap & 1);
      add_step(shared.stages[stage], shared.factors[stage], shared.empty[stage], accum);
      if (++stage == kStages) stage = 0, ++lap;
    }
    add_blocks(accum, sums);
    if (shape.log2_cluster > 0 && !join_cluster(1 << shape.log2_cluster, sums, shared)) break;
    shape.gemm == 0 ? write_intermediate(params, tile, turn, sums, shared) : write_output(params, tile, sums);
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    small_batch_kernel(const __grid_constant__ SmallBatchParams params, const __grid_constant__ ScheduleShape shape) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  if (threadIdx.x == kThreads - 1) {
    shared.init_barriers();
    shared.exchange_landed.arrive_expecting(((1 << shape.log2_cluster) - 1) * sizeof(shared.exchanged[0]));
    ptx::publish_barriers_to_cluster();
  }
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (shape.log2_cluster > 0) ptx::cluster_arrive();
  // The second GEMM starts only when the first is past this wait, so it can read the routing at once.
  shape.gemm == 0 ? ptx::wait_for_previous_kernel() : ptx::let_next_kernel_start();
  if (warp == 0) shared.expert_groups.form(params);
  if (warp == 1 && blockIdx.x < shape.prefetching_ctas) prefetch_first_blocks(params, shape);
  __syncthreads();
  const Schedule schedule(shape, __shfl_sync(~0u, shared.expert_groups.count, 0), blockIdx.x);
  if (shape.log2_cluster > 0) ptx::cluster_wait();

  if (warp < kConsumerThreads / 32) {
    consume(params, shape, schedule, shared);
  } else {
    fill_stage(params, shape, schedule, warp - kConsumerThreads / 32, shared);
  }
}

}  // namespace

void launch_small_batch(int gemm, const SmallBatchParams& params, int multiprocessors, int device, Stream stream) {
  const ScheduleShape shape =
      choose_small_batch_schedule(gemm, params.weights.layout, params.routing.pairs, multiprocessors);
  allow_shared_bytes<small_batch_kernel>(sizeof(Shared), device);
  launch<Overlap::kEarly>(small_batch_kernel, Grid{shape.ctas(), 1 << shape.log2_cluster}, kThreads, sizeof(Shared),
                          stream, params, shape);
}

}  // namespace fp8moe::sm90::w8a8
