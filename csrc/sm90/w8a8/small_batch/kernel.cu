// The W8A8 small-batch kernel, which runs either GEMM. One warpgroup is the consumer, with weights as M and tokens as
// N (swap-AB), and writes the results. Each of the other warps is the producer of one stage.
#include "common/activation.cuh"
#include "common/launch.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/common/small_batch/cluster_sums.cuh"
#include "sm90/common/small_batch/expert_groups.cuh"
#include "sm90/w8a8/small_batch/arguments.h"
#include "sm90/w8a8/token_source.cuh"

namespace fp8moe::sm90::w8a8 {
namespace {

using small_batch::Block, small_batch::Schedule, small_batch::ScheduleShape, small_batch::ExpertGroups,
    small_batch::Tile;
using small_batch::kMaxTokens, small_batch::kMembers, small_batch::kStepBlocks;

constexpr int kConsumerThreads = 128;
constexpr int kStages = 5;  // a sixth gains at most 1% on an H100
constexpr int kThreads = kConsumerThreads + 32 * kStages;
constexpr int kTileRows = kHalves * kHalfRows;

static_assert(kStepBlocks * kMembers == kSwizzleRows && kThreads >= small_batch::kSeats);

// One step. The rows of absent members keep stale bytes, which reach only products that are dropped.
struct alignas(1024) Stage {
  uint8_t weights[kStepBlocks][kTileRows * kBlockK];
  uint8_t tokens[kStepBlocks * kMembers * kBlockK];  // both blocks' rows, as the 8 columns of one wgmma
};

struct Member {
  float factor;
  int column;  // of the sums, or -1 for an absent member
};

// A block's product is multiplied by its row's factor and its member's.
struct alignas(16) BlockFactors {
  float rows[kTileRows];
  float bias[kTileRows];  // zeros, except with a group's first block
  Member members[kMembers];
  float bias_factors[kMembers];
  int row_bytes;
};

// A tile's sums, apart for each block of a step. The first GEMM's tiles take turns at two sets of columns, so one
// barrier a tile is enough.
struct alignas(16) Sums {
  float values[kMaxTokens][kStepBlocks][kTileRows + 8];  // the padding spreads a warp's lanes over the banks

  static FP8MOE_DEVICE int first_column(int gemm, int turn) { return gemm == 0 ? turn % 2 * kMembers : 0; }

  // A row of each half. It leaves zeros.
  FP8MOE_DEVICE float2 take(int column, int row) {
    float2 sum = {};
#pragma unroll
    for (auto& block : values[column]) {
      sum.x += block[row], sum.y += block[row + kHalfRows];
      block[row] = block[row + kHalfRows] = 0.0f;
    }
    return sum;
  }
};

struct Shared {
  union {
    Stage stages[kStages];
    small_batch::GroupingScratch grouping;
  };
  BlockFactors factors[kStages][kStepBlocks];
  Sums sums;
  small_batch::ClusterSums<kHalfRows> cluster_sums;
  ExpertGroups expert_groups;
  ptx::Mbarrier full[kStages], empty[kStages];

  FP8MOE_DEVICE void init_barriers() {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(32);
      empty[i].init(kConsumerThreads);
    }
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
        weights_of_pairs_(expert_groups.weights),
        pairs_(block.is_padding ? ~0u : reinterpret_cast<const uint32_t&>(expert_groups.pairs[block.expert_group])),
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
    const int64_t first_row = tile * kTileColumns + table_half() * kPanelRows + row_ % kPanelRows;
    const auto own_rows = [&](const float* table) {
      return reinterpret_cast<const float4*>(table + first_row)[lane() % kHalfLanes];
    };
    row_scales_ = weights.row_scale ? own_rows(weights.row_scale) : float4{1.0f, 1.0f, 1.0f, 1.0f};
    bias_ = weights.bias && block_.index == 0 ? own_rows(weights.bias) : float4{};
  }

  FP8MOE_DEVICE void load_tokens(int gemm) {
    const int column = block_.index * kBlockK + lane() * kLaneValues;
#pragma unroll
    for (int member = 0; member < kMembers && member < params_.tokens; ++member) {
      const uint32_t pair = pair_of(member);
      tokens_[member] = {};
      if (has(member))
        load_lane(params_.input, gemm == 1 ? pair : pair / params_.top_k, block_.index, column, tokens_[member]);
    }
  }

  // Each of the first lanes describes one member.
  FP8MOE_DEVICE void write(int gemm, int turn, uint8_t* tokens, int first_row, BlockFactors& factors) const {
    const bool describes = lane() < kMembers && has(lane());
    const uint32_t pair = pair_of(lane() % kMembers);
    const float weight = describes ? weights_of_pairs_[pair] : 0.0f;
    float scale = 0.0f;
#pragma unroll
    for (int member = 0; member < kMembers; ++member) {
      if (!__any_sync(~0u, has(member))) break;
      QuantizedLane quantized;
      quantize_loaded<1>(params_.input, &tokens_[member], &quantized);
      codes_of_lane(tokens, first_row + member, lane()) = quantized.codes;
      if (lane() == member) scale = quantized.scale;
    }
    if (lane() < kMembers) {
      const int column = gemm == 1 ? pair / params_.top_k : Sums::first_column(gemm, turn) + lane();
      factors.members[lane()] = {scale * weight, describes ? column : -1};
      factors.bias_factors[lane()] = gemm == 1 ? weight : 1.0f;
    }
    reinterpret_cast<float4*>(factors.rows)[lane()] = {row_scales_.x * panel_scale_, row_scales_.y * panel_scale_,
                                                       row_scales_.z * panel_scale_, row_scales_.w * panel_scale_};
    if (params_.weights.bias) reinterpret_cast<float4*>(factors.bias)[lane()] = bias_;
    if (lane() == 0) factors.row_bytes = row_bytes();
  }

  static FP8MOE_DEVICE int lane() { return threadIdx.x % kGroupLanes; }

 private:
  static constexpr int kHalfLanes = kGroupLanes / kHalves;

  static FP8MOE_DEVICE int half() { return lane() / kHalfLanes; }
  FP8MOE_DEVICE uint32_t pair_of(int member) const { return pairs_ >> 8 * member & 0xff; }
  FP8MOE_DEVICE bool has(int member) const { return pair_of(member) != ExpertGroups::kNoPair; }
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
  const float* weights_of_pairs_;
  uint32_t pairs_;  // a byte for each member
  int expert_;
  int row_;
  float panel_scale_;
  float4 row_scales_;  // of the lane's four rows
  float4 bias_;
  uint4 tokens_[kMembers];
};

// Forming the expert groups takes about as long as reading 4 MB. Meanwhile, assume that each pair is one, as those of
// the first token are. The CTAs that share a panel each fetch other blocks of it.
FP8MOE_DEVICE void prefetch_first_blocks(const Weights& weights, int expert, int tile) {
  constexpr int kPanelTiles = kPanelRows / kHalfRows, kBytes = kPanelRows * kBlockK;
  const WeightLayout& layout = weights.layout;
  const int panel = tile / kPanelTiles, skipped = tile % kPanelTiles * kBytes;
  const int left = layout.matrix.panel_rows(panel) * layout.matrix.depth - skipped;
  if (left <= 0) return;
#pragma unroll
  for (int half = 0; half < kHalves; ++half)
    ptx::prefetch_bulk(weights.data + layout.block_offset(expert, panel, half, 0) + skipped, min(kBytes, left));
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
    producer.load_tokens(shape.gemm);
    if (lap > 0) {
      shared.empty[stage].wait(~lap & 1);
      start_weights();
    }
    producer.write(shape.gemm, turn, shared.stages[stage].tokens, in_step * kMembers, shared.factors[stage][in_step]);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    shared.full[stage].arrive();
  }
}

using ConsumerBarrier = ptx::NamedBarrier<1, kConsumerThreads>;

// wgmma gives a thread two rows, 8 apart, times two members of one of a step's blocks.
FP8MOE_DEVICE int own_block() { return threadIdx.x / 2 % 2; }
FP8MOE_DEVICE int own_member(int i) { return threadIdx.x % 2 * 2 + i; }
FP8MOE_DEVICE int own_row(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * i; }

// A member's column changes from one group to the next, so the sums cannot stay in registers. Only this warp has its
// rows.
FP8MOE_DEVICE void add_step(const Stage& stage, const BlockFactors (&factors)[kStepBlocks], bool has_bias,
                            ptx::Mbarrier& empty, Sums& sums) {
  constexpr int kMmaVectors = 2;
  float products[kStepBlocks][4], scales[4], totals[4];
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
  const Member members[] = {own.members[own_member(0)], own.members[own_member(1)]};
  const auto sum_of = [&](int i) -> float& { return sums.values[members[i % 2].column][own_block()][own_row(i / 2)]; };
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    scales[i] = own.rows[own_row(i / 2)] * members[i % 2].factor;
    totals[i] = members[i % 2].column >= 0 ? sum_of(i) : 0.0f;
    if (has_bias) totals[i] = fmaf(own.bias[own_row(i / 2)], own.bias_factors[own_member(i % 2)], totals[i]);
  }
  ptx::pin(scales), ptx::pin(totals);
  ptx::wgmma_wait();
  empty.arrive();
#pragma unroll
  for (auto& product : products) ptx::pin(product);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float total = fmaf(own_block() ? products[1][i] : products[0][i], scales[i], totals[i]);
    if (members[i % 2].column >= 0) sum_of(i) = total;
  }
  __syncwarp();
}

// `sum` has the lane's row of each half.
FP8MOE_DEVICE void write_sums(const SmallBatchParams& params, int gemm, const ExpertGroups& expert_groups,
                              const Tile& tile, int column, float2 sum) {
  const WeightLayout& layout = params.weights.layout;
  float first[] = {sum.x}, second[] = {sum.y};
  int row = column;
  if (gemm == 0) {
    row = expert_groups.pairs[tile.first_group][column];
    if (row == ExpertGroups::kNoPair) return;
    activate(params.activation, first, second);
  } else {
    first[0] *= params.output_scale, second[0] *= params.output_scale;
  }
  const HalfRows& output = params.output;
  const uint32_t pair = output.type == Scalar::kBf16 ? pack_pair<Scalar::kBf16>(first[0], second[0])
                                                     : pack_pair<Scalar::kFp16>(first[0], second[0]);
  const int place = first_row(layout, tile.index, 0) + threadIdx.x % 32;
  uint16_t* const target = static_cast<uint16_t*>(output.data) + row * output.stride + place;
  if (place < output.width) target[0] = pair;
  if (!layout.gated && place + kHalfRows < output.width) target[kHalfRows] = pair >> 16;
}

// A warp takes every fourth column, so either all of its columns are this CTA's own or none is.
FP8MOE_DEVICE void finish_tile(const SmallBatchParams& params, const ScheduleShape& shape, const Tile& tile, int turn,
                               Shared& shared) {
  constexpr int kWarps = kConsumerThreads / 32;
  static_assert(kWarps % small_batch::kMaxCluster == 0);
  const int lane = threadIdx.x % 32;
  ConsumerBarrier::sync();
#pragma unroll 1
  for (int column = threadIdx.x / 32; column < params.columns(shape.gemm); column += kWarps) {
    float2 sum = shared.sums.take(Sums::first_column(shape.gemm, turn) + column, lane);
    if (!shared.cluster_sums.is_own(shape.log2_cluster, column)) {
      shared.cluster_sums.send(shape.log2_cluster, column, lane, sum);
      continue;
    }
    if (shape.log2_cluster > 0) shared.cluster_sums.add_others(shape.log2_cluster, column, lane, sum);
    write_sums(params, shape.gemm, shared.expert_groups, tile, column, sum);
  }
  __syncwarp();
}

FP8MOE_DEVICE void consume(const SmallBatchParams& params, const ScheduleShape& shape, const Schedule& schedule,
                           Shared& shared) {
  int stage = 0, lap = 0, steps_left = schedule.tiles * schedule.steps;
#pragma unroll 1
  for (int turn = 0; turn < schedule.tiles; ++turn) {
    if (shape.gemm == 1) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0; step < schedule.steps; ++step) {
      if (steps_left-- <= 2 * kStages) ptx::let_next_kernel_start();  // about when the producers do
      shared.full[stage].wait(lap & 1);
      add_step(shared.stages[stage], shared.factors[stage], params.weights.bias, shared.empty[stage], shared.sums);
      if (++stage == kStages) stage = 0, ++lap;
    }
    finish_tile(params, shape, schedule.tile(turn), turn, shared);
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    small_batch_kernel(const __grid_constant__ SmallBatchParams params, const __grid_constant__ ScheduleShape shape) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  if (threadIdx.x == kThreads - 1) {
    shared.init_barriers();
    shared.cluster_sums.init(shape.log2_cluster, params.columns(shape.gemm));
  }
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (shape.log2_cluster > 0) ptx::cluster_arrive();
#pragma unroll
  for (uint32_t i = threadIdx.x; i < sizeof(Sums) / sizeof(float4); i += kThreads)
    reinterpret_cast<float4*>(&shared.sums)[i] = {};
  const uint32_t prefetched_pair = blockIdx.x < shape.prefetching_ctas ? blockIdx.x / shape.tiles : ~0u;
  // The second GEMM starts only when the first is past this wait, so it can read the routing at once.
  shape.gemm == 0 ? ptx::wait_for_previous_kernel() : ptx::let_next_kernel_start();
  const int expert_groups = shared.expert_groups.form(params, shared.grouping, [&](uint32_t pair, int expert) {
    if (pair == prefetched_pair) prefetch_first_blocks(params.weights, expert, blockIdx.x % shape.tiles);
  });
  const Schedule schedule(shape, expert_groups, blockIdx.x);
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
