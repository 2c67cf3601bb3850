// The W8A8 small-batch kernel, which runs either GEMM. One warpgroup is the consumer, with weights as M and tokens as
// N (swap-AB), and writes the results. Each of the other warps is the producer of one stage.
#include "common/activation.cuh"
#include "common/launch.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/common/pipeline.cuh"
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

struct alignas(8) Member {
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

  static constexpr int kColumnFloats = sizeof(values[0]) / sizeof(float);

  static FP8MOE_DEVICE int first_column(int gemm, int turn) { return gemm == 0 ? turn % 2 * kMembers : 0; }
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

  // All that can be is worked out before the second GEMM waits for the first.
  FP8MOE_DEVICE void find_tokens(int gemm, int turn) {
    const uint32_t pair = pair_of(lane() % kMembers), token = pair / params_.top_k;
    const bool is_present = has(lane() % kMembers);
    const int row = gemm == 1 ? pair : token;
    weight_ = is_present ? weights_of_pairs_[pair] : 0.0f;
    column_ = !is_present ? -1 : gemm == 1 ? int(token) : Sums::first_column(gemm, turn) + lane();
#pragma unroll
    for (int member = 0; member < kMembers; ++member) rows_[member] = __shfl_sync(~0u, row, member, kGroupLanes);
  }

  FP8MOE_DEVICE void load_tokens() {
    const int column = block_.index * kBlockK + lane() * kLaneValues;
#pragma unroll
    for (int member = 0; member < kMembers && member < params_.tokens; ++member) {
      tokens_[member] = {};
      if (has(member)) load_lane(params_.input, rows_[member], block_.index, column, tokens_[member]);
    }
  }

  // This goes first, while the tokens are on their way.
  FP8MOE_DEVICE void write_factors(int gemm, BlockFactors& factors) const {
    reinterpret_cast<float4*>(factors.rows)[lane()] = {row_scales_.x * panel_scale_, row_scales_.y * panel_scale_,
                                                       row_scales_.z * panel_scale_, row_scales_.w * panel_scale_};
    if (params_.weights.is_plain()) return;
    reinterpret_cast<float4*>(factors.bias)[lane()] = bias_;
    if (lane() < kMembers) factors.bias_factors[lane()] = gemm == 1 ? weight_ : 1.0f;
    if (lane() == 0) factors.row_bytes = row_bytes();
  }

  FP8MOE_DEVICE void write_tokens(uint8_t* tokens, int first_row, BlockFactors& factors) const {
    Member* const own = ptx::pinned(factors.members + lane() % kMembers);
    float scale = 0.0f;
#pragma unroll
    for (int member = 0; member < kMembers; ++member) {
      if (!__any_sync(~0u, has(member))) break;
      QuantizedLane quantized;
      quantize_loaded<1>(params_.input, &tokens_[member], &quantized);
      codes_of_lane(tokens, first_row + member, lane()) = quantized.codes;
      if (lane() == member) scale = quantized.scale;
    }
    if (lane() < kMembers) *own = {scale * weight_, column_};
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
  float weight_;  // this and `column_` are of the member that the lane describes
  int column_;
  int rows_[kMembers];  // of the input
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
    producer.find_tokens(shape.gemm, turn);
    if (lap == 0) ptx::wait_for_previous_kernel();  // so the second GEMM's first weights load while the first finishes
    producer.load_tokens();
    if (lap > 0) {
      shared.empty[stage].wait(~lap & 1);
      start_weights();
    }
    producer.write_factors(shape.gemm, shared.factors[stage][in_step]);
    producer.write_tokens(shared.stages[stage].tokens, in_step * kMembers, shared.factors[stage][in_step]);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    shared.full[stage].arrive();
  }
}

using ConsumerBarrier = ptx::NamedBarrier<1, kConsumerThreads>;

// wgmma gives a thread two rows, 8 apart, times two members of one of a step's blocks.
FP8MOE_DEVICE int own_block() { return threadIdx.x / 2 % 2; }
FP8MOE_DEVICE int own_member(int i) { return threadIdx.x % 2 * 2 + i; }
FP8MOE_DEVICE int own_row(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * i; }

// A consumer warp waits out every latency alone, so each instruction of a step takes time. Plain weights, which most
// layers have, therefore get a loop of their own.
template <bool kIsPlain>
class StepAdder {
 public:
  FP8MOE_DEVICE explicit StepAdder(Shared& shared)
      : first_stage_(warp_uniform(ptx::shared_address(shared.stages) / 16)),
        rows_(ptx::pinned(shared.factors[0][own_block()].rows + own_row(0))),
        members_(ptx::pinned(shared.factors[0][own_block()].members + own_member(0))),
        sums_(ptx::pinned(shared.sums.values[0][own_block()] + own_row(0))),
        is_second_block_(__shfl_sync(~0u, own_block(), threadIdx.x)) {}

  // A member's column changes from one group to the next, so the sums cannot stay in registers. Only this warp has its
  // rows.
  FP8MOE_DEVICE void add(int stage, const BlockFactors (&factors)[kStepBlocks], ptx::Mbarrier& empty) const {
    float products[kStepBlocks][4], scales[4], totals[4];
    start_products(first_stage_ + stage * uint32_t{sizeof(Stage) / 16}, factors, products);
    const float* const rows = rows_ + stage * uint32_t{sizeof(factors) / sizeof(float)};
    const float4 both = *reinterpret_cast<const float4*>(members_ + stage * uint32_t{sizeof(factors) / sizeof(Member)});
    const Member members[] = {{both.x, __float_as_int(both.y)}, {both.z, __float_as_int(both.w)}};
    const auto sum_of = [&](int i) -> float& { return sums_[members[i % 2].column * Sums::kColumnFloats + i / 2 * 8]; };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = rows[i / 2 * 8] * members[i % 2].factor;
      totals[i] = members[i % 2].column >= 0 ? sum_of(i) : 0.0f;
      if constexpr (!kIsPlain) {
        const BlockFactors& own = factors[own_block()];
        totals[i] = fmaf(own.bias[own_row(i / 2)], own.bias_factors[own_member(i % 2)], totals[i]);
      }
    }
    ptx::pin(scales), ptx::pin(totals);
    ptx::wgmma_wait();
    empty.arrive();
#pragma unroll
    for (auto& product : products) ptx::pin(product);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float total = fmaf(is_second_block_ ? products[1][i] : products[0][i], scales[i], totals[i]);
      if (members[i % 2].column >= 0) sum_of(i) = total;
    }
    __syncwarp();
  }

 private:
  // `stage` is its address in units of 16 bytes.
  static FP8MOE_DEVICE void start_products(uint32_t stage, const BlockFactors (&factors)[kStepBlocks],
                                           float (&products)[kStepBlocks][4]) {
    constexpr int kMmaVectors = 2;
    uint32_t row_bytes[kStepBlocks];
#pragma unroll
    for (int block = 0; block < kStepBlocks; ++block)
      row_bytes[block] = kIsPlain ? kBlockK : warp_uniform(factors[block].row_bytes);
    ptx::wgmma_begin();
#pragma unroll
    for (int vector = 0; vector < kBlockK / kVectorBytes; vector += kMmaVectors) {
      const uint64_t tokens = ptx::matrix_descriptor(stage + offsetof(Stage, tokens) / 16 + vector, kBlockK);
#pragma unroll
      for (int block = 0; block < kStepBlocks; ++block) {
        // A half block of weights is read twice over: the tokens' other half is zero.
        const uint32_t start = stage + block * sizeof(Stage::weights[0]) / 16 + (vector & (row_bytes[block] / 16 - 1));
        const uint64_t weights = ptx::matrix_descriptor(start, row_bytes[block]);
        vector == 0 ? ptx::wgmma_e4m3<false>(products[block], weights, tokens)
                    : ptx::wgmma_e4m3<true>(products[block], weights, tokens);
      }
    }
    ptx::wgmma_commit();
  }

  uint32_t first_stage_;
  // The thread's places in the first stage's factors, and in the first column of sums.
  const float* rows_;
  const Member* members_;
  float* sums_;
  int is_second_block_;
};

// A warp's part in finishing a tile: every fourth column, so either all of them are this CTA's own or none is. A lane
// has a row of each half. It is made before the steps, which leaves little to do after them.
class TileWriter {
 public:
  FP8MOE_DEVICE TileWriter(const SmallBatchParams& params, const ScheduleShape& shape, const Tile& tile, int turn,
                           Shared& shared)
      : params_(params), shape_(shape), column_(threadIdx.x / 32), columns_(params.columns(shape.gemm)) {
    const int row = shape.gemm == 0 ? shared.expert_groups.pairs[tile.first_group][column_] : column_;
    const int place = first_row(params.weights.layout, tile.index, 0) + threadIdx.x % 32;
    places_left_ = row == ExpertGroups::kNoPair ? 0 : params.output.width - place;
    if (params.weights.layout.gated) places_left_ = min(places_left_, 1);
    target_ = static_cast<uint16_t*>(params.output.data) + row * params.output.stride + place;
    sums_ = ptx::pinned(shared.sums.values[Sums::first_column(shape.gemm, turn) + column_][0] + threadIdx.x % 32);
    ptx::pin(columns_), ptx::pin(places_left_), ptx::pin(target_);
  }

  FP8MOE_DEVICE void finish(small_batch::ClusterSums<kHalfRows>& cluster_sums) {
    ConsumerBarrier::sync();
#pragma unroll 1
    for (; column_ < columns_; column_ += kWarps, sums_ += kWarps * Sums::kColumnFloats) {
      float2 sum = take_sums();
      if (shape_.log2_cluster > 0 && !cluster_sums.join(shape_.log2_cluster, column_, threadIdx.x % 32, sum)) continue;
      write(sum);
      target_ += kWarps * params_.output.stride;
    }
    __syncwarp();
  }

 private:
  static constexpr int kWarps = kConsumerThreads / 32;
  static_assert(kWarps % small_batch::kMaxCluster == 0 && kWarps == kMembers);

  // It leaves zeros.
  FP8MOE_DEVICE float2 take_sums() const {
    float* const second = sums_ + Sums::kColumnFloats / kStepBlocks;
    const float2 sum{sums_[0] + second[0], sums_[kHalfRows] + second[kHalfRows]};
    sums_[0] = sums_[kHalfRows] = second[0] = second[kHalfRows] = 0.0f;
    return sum;
  }

  FP8MOE_DEVICE void write(float2 sum) const {
    float first[] = {sum.x}, second[] = {sum.y};
    if (shape_.gemm == 0) {
      activate(params_.activation, first, second);
    } else {
      first[0] *= params_.output_scale, second[0] *= params_.output_scale;
    }
    const uint32_t pair = params_.output.type == Scalar::kBf16 ? pack_pair<Scalar::kBf16>(first[0], second[0])
                                                               : pack_pair<Scalar::kFp16>(first[0], second[0]);
    if (places_left_ > 0) __stwb(target_, uint16_t(pair));
    if (places_left_ > kHalfRows) __stwb(target_ + kHalfRows, uint16_t(pair >> 16));
  }

  const SmallBatchParams& params_;
  const ScheduleShape& shape_;
  int column_;
  int columns_;
  int places_left_;  // in the output's row, from the lane's first on
  uint16_t* target_;
  float* sums_;
};

FP8MOE_DEVICE void consume(const SmallBatchParams& params, const ScheduleShape& shape, const Schedule& schedule,
                           Shared& shared) {
#pragma unroll
  for (uint32_t i = threadIdx.x; i < sizeof(Sums) / sizeof(float4); i += kConsumerThreads)
    reinterpret_cast<float4*>(&shared.sums)[i] = {};
  ConsumerBarrier::sync();
  int stage = 0, lap = 0, steps_left = schedule.tiles * schedule.steps;
  const auto add_steps = [&](const auto& adder) {
#pragma unroll 1
    for (const int end = steps_left - schedule.steps; steps_left > end; --steps_left) {
      if (steps_left <= 2 * kStages) ptx::let_next_kernel_start();  // about when the producers do
      shared.full[stage].wait(lap & 1);
      adder.add(stage, shared.factors[stage], shared.empty[stage]);
      if (++stage == kStages) stage = 0, ++lap;
    }
  };
#pragma unroll 1
  for (int turn = 0; turn < schedule.tiles; ++turn) {
    TileWriter writer(params, shape, schedule.tile(turn), turn, shared);
    if (shape.gemm == 1) ptx::wait_for_previous_kernel();
    params.weights.is_plain() ? add_steps(StepAdder<true>(shared)) : add_steps(StepAdder<false>(shared));
    writer.finish(shared.cluster_sums);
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
  // The second GEMM starts only when the first is past this wait, so it can read the routing at once.
  shape.gemm == 0 ? ptx::wait_for_previous_kernel() : ptx::let_next_kernel_start();
  const int expert_groups = shared.expert_groups.form(params, shared.grouping, [&](uint32_t pair, int expert) {
    if (const int tile = shape.tile_to_prefetch(blockIdx.x, pair); tile >= 0)
      prefetch_first_blocks(params.weights, expert, tile);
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
