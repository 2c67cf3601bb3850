// The weight-only small-batch kernel, which runs either GEMM. All warps are alike: each fills a pipeline of its own,
// multiplies its stretch of a tile, and meets the others only at the tile's end.
#include "common/activation.cuh"
#include "common/launch.cuh"
#include "common/routing.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/common/small_batch/cluster_sums.cuh"
#include "sm90/common/small_batch/expert_groups.cuh"
#include "sm90/weight_only/small_batch/arguments.h"
#include "sm90/weight_only/tiles.cuh"

namespace fp8moe::sm90::weight_only {
namespace {

using small_batch::ExpertGroups, small_batch::kMaxTokens, small_batch::kMembers;

constexpr int kSmallBatchThreads = 32 * kSmallBatchWarps;
constexpr int kRowPairs = kSlabRows / 2;

static_assert(kSmallBatchThreads == small_batch::kSeats && kSmallBatchThreads == kMaxTokens * kRowPairs);

// One warp's part of a tile's sums. The first GEMM's tiles take turns at two sets of columns, so one barrier a tile is
// enough.
struct alignas(16) WarpSums {
  float2 values[kMaxTokens][kRowPairs];

  static FP8MOE_DEVICE int first_column(int gemm, int turn) { return gemm == 0 ? turn % 2 * kMembers : 0; }
};

// The tables are there only in the first stage of a run.
template <class Decoder>
struct alignas(kChunkBytes) SmallBatchStage {
  uint8_t tokens[kMembers * kChunkBytes];
  uint8_t block[Decoder::kBlockBytes];
  float4 bias[dequant::kRowGroups];
  dequant::RowScales<Decoder> row_scales[dequant::kRowGroups];
};

template <class Decoder>
struct SmallBatchShared {
  static constexpr int kStages = 92 * 1024 / kSmallBatchWarps / sizeof(SmallBatchStage<Decoder>);

  union {
    SmallBatchStage<Decoder> stages[kSmallBatchWarps][kStages];
    small_batch::GroupingScratch grouping;
  };
  WarpSums warp_sums[kSmallBatchWarps];
  small_batch::ClusterSums<kRowPairs> cluster_sums;
  ExpertGroups expert_groups;
};

// A lane's part in copying a chunk of the tokens.
struct TokenCopy {
  const uint16_t* source;
  int columns_left;
  bool is_wanted;  // an absent member keeps stale bytes, which reach only unused accumulators

  FP8MOE_DEVICE void start(uint32_t target) const {
    ptx::copy_or_zero_if<false>(is_wanted, target, source, columns_left <= 0);
    ptx::commit_copies();
  }
};

// A warp's copies, which run ahead of its MMAs through runs and tiles. Within a run nothing branches, so they mingle
// with the decoding.
template <class Decoder>
class WarpProducer {
 public:
  FP8MOE_DEVICE WarpProducer(const SmallBatchParams& params, int gemm, const small_batch::Schedule& schedule,
                             const Stretch& stretch, const ExpertGroups& expert_groups)
      : params_(params),
        schedule_(schedule),
        stretch_(stretch),
        expert_groups_(expert_groups),
        reads_pairs_(gemm == 1) {}

  // Starts the next block's weights, and returns what goes with them. After the last block it copies nothing.
  FP8MOE_DEVICE TokenCopy start_weights(uint32_t stage) {
    if (run_left_ == 0) [[unlikely]]
      start_run(stage);
    const uint32_t target = ptx::opaque(stage + uint32_t{offsetof(Stage, block)} + lane() * kVectorBytes);
#pragma unroll
    for (int offset = 0; offset < Decoder::kStoredBytes; offset += dequant::kWarpVectorBytes) {
      const bool is_inside = offset + lane() * kVectorBytes < Decoder::kStoredBytes;
      ptx::copy_or_zero_if<true>(run_left_ > 0 && is_inside, target + offset, source_ + offset, false);
    }
    if constexpr (dequant::kHasRecords<Decoder>) {
      const uint8_t* const record = records_ + uint64_t{span_ / params_.weights.records.period} * record_stride_;
      ptx::copy_or_zero_if<false>(run_left_ > 0 && RecordLane::copies(), target + Decoder::kStoredBytes, record, false);
      span_ += dequant::kChunkSpans;
    }
    const TokenCopy copy = tokens_;
    source_ += chunk_stride_, tokens_.source += kChunk, tokens_.columns_left -= kChunk;
    --run_left_;
    return copy;
  }

  static FP8MOE_DEVICE uint32_t token_offset() {
    return swizzled_offset(own_member(), lane() % kRowVectors, kChunkBytes);
  }

 private:
  using Stage = SmallBatchStage<Decoder>;
  using RecordLane = dequant::RecordLane<Decoder>;
  static constexpr int kRowVectors = kChunkBytes / kVectorBytes;
  static_assert(kMembers * kRowVectors == 32);

  static FP8MOE_DEVICE uint32_t lane() { return threadIdx.x % 32; }
  static FP8MOE_DEVICE int own_member() { return lane() / kRowVectors; }

  FP8MOE_DEVICE void start_run(uint32_t stage) {
    // The second GEMM's loads would delay a short first one. After a long one, SMs that finish early would get two of
    // its CTAs, and others none.
    constexpr int kLongTiles = 5;
    const bool is_done = stretch_left_ == 0 && (turn_ == schedule_.tiles || stretch_.blocks == 0);
    if (is_done || turn_ == kLongTiles) ptx::let_next_kernel_start();
    if (is_done) {
      tokens_.is_wanted = false;
      return;
    }
    Run run;
    if (stretch_left_ == 0) {
      const small_batch::Tile tile = schedule_.tile(turn_++);
      slab_ = tile.index, run = stretch_.first_run(tile), stretch_left_ = stretch_.blocks;
    } else {
      run = stretch_.run_after(expert_group_, stretch_left_);
    }
    expert_group_ = run.expert_group, run_left_ = run.end_chunk - run.first_chunk, stretch_left_ -= run_left_;

    const HalfRows& input = params_.input;
    const int expert = expert_groups_.experts[expert_group_], pair = expert_groups_.pairs[expert_group_][own_member()];
    const int row = reads_pairs_ ? pair : pair / params_.pairs.top_k,
              column = run.first_chunk * kChunk + lane() % kRowVectors * kLaneValues;
    tokens_ = {static_cast<const uint16_t*>(input.data) + row * input.stride + column, input.width - column,
               pair != ExpertGroups::kNoPair};

    const dequant::Weights& weights = params_.weights;
    const dequant::BlockOrder order{params_.order.slabs, params_.order.chunks, kPanelSlabs};
    source_ =
        weights.blocks + order.index(expert, slab_, run.first_chunk) * Decoder::kStoredBytes + lane() * kVectorBytes;
    const int panel_slabs = order.slabs_from(slab_ - slab_ % kPanelSlabs);
    chunk_stride_ = panel_slabs * Decoder::kStoredBytes;
    if constexpr (dequant::kHasRecords<Decoder>) {
      const dequant::BlockOrder record_order{order.slabs, weights.records.per_slab, kPanelSlabs};
      records_ =
          weights.records.data + record_order.index(expert, slab_, 0) * Decoder::kRecordBytes + RecordLane::offset();
      record_stride_ = panel_slabs * Decoder::kRecordBytes;
      span_ = run.first_chunk * dequant::kChunkSpans + RecordLane::span();
    }
    const auto copy_table = [&](uint32_t offset, const void* table, uint32_t slab_bytes) {
      const uint8_t* first = static_cast<const uint8_t*>(table) + (int64_t{expert} * order.slabs + slab_) * slab_bytes;
      ptx::copy_or_zero_if<false>(lane() * kVectorBytes < slab_bytes, stage + offset + lane() * kVectorBytes,
                                  first + lane() * kVectorBytes, false);
    };
    copy_table(offsetof(Stage, row_scales), weights.row_scale,
               weights.row_scale_groups * sizeof(dequant::RowScales<Decoder>));
    if (weights.bias) copy_table(offsetof(Stage, bias), weights.bias, sizeof(Stage::bias));
  }

  const SmallBatchParams& params_;
  const small_batch::Schedule& schedule_;
  const Stretch& stretch_;
  const ExpertGroups& expert_groups_;
  bool reads_pairs_;
  int turn_ = 0;
  int stretch_left_ = 0;  // after this run
  int run_left_ = 0;      // below 0 when all is loaded
  int expert_group_ = 0;
  uint32_t slab_ = 0;
  TokenCopy tokens_{};
  const uint8_t* source_ = nullptr;
  uint32_t chunk_stride_ = 0;
  const uint8_t* records_ = nullptr;  // the slab's first
  uint32_t record_stride_ = 0;
  uint32_t span_ = 0;
};

// While the expert groups are being formed, assume that each pair is one, as those of the first token are. The CTAs
// that share a panel each fetch another part of it.
template <class Decoder>
FP8MOE_DEVICE void prefetch_first_tile(const SmallBatchParams& params, int expert, int tile) {
  constexpr int64_t kBytes = 16 << 10;
  const int64_t slab = int64_t{expert} * params.order.slabs + tile;
  const int64_t slab_bytes = int64_t{params.order.chunks} * Decoder::kStoredBytes;
  ptx::prefetch_bulk(params.weights.blocks + slab * slab_bytes, min(slab_bytes, kBytes));
}

// A warp's pipeline, kept full.
template <class Decoder>
class WarpPipeline {
 public:
  using Stage = SmallBatchStage<Decoder>;
  using Producer = WarpProducer<Decoder>;
  static constexpr int kStages = SmallBatchShared<Decoder>::kStages;

  // The second GEMM's first weights load while the first GEMM finishes. Meanwhile each lane notes its copy of the
  // tokens where that will land.
  FP8MOE_DEVICE WarpPipeline(const Producer& producer, int gemm, Stage (&stages)[kStages])
      : producer_(producer), first_(ptx::shared_address(stages)), stage_(first_) {
    const auto note = [&](int i) { return reinterpret_cast<TokenCopy*>(stages[i].tokens + Producer::token_offset()); };
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) {
      const TokenCopy copy = producer_.start_weights(first_ + i * sizeof(Stage));
      if (gemm == 0) {
        copy.start(first_ + i * sizeof(Stage) + Producer::token_offset());
      } else {
        *note(i) = copy;
      }
    }
    if (gemm == 1) {
      ptx::wait_for_previous_kernel();
#pragma unroll
      for (int i = 0; i < kStages; ++i)
        TokenCopy(*note(i)).start(first_ + i * sizeof(Stage) + Producer::token_offset());
    }
  }

  // The address of the next stage, once it has landed.
  FP8MOE_DEVICE uint32_t wait() const {
    ptx::wait_for_copies<kStages - 1>();
    __syncwarp();
    return stage_;
  }

  FP8MOE_DEVICE void refill() {
    __syncwarp();
    producer_.start_weights(stage_).start(stage_ + Producer::token_offset());
    stage_ += sizeof(Stage);
    if (stage_ == first_ + kStages * uint32_t{sizeof(Stage)}) stage_ = first_;
  }

 private:
  Producer producer_;
  uint32_t first_;
  uint32_t stage_;
};

// A thread has two members of its group's rows. Of an MMA's eight tokens, the last four repeat the first.
template <class Decoder, Scalar kType>
FP8MOE_DEVICE void add_run(const SmallBatchParams& params, int gemm, const ExpertGroups& expert_groups, const Run& run,
                           int turn, WarpPipeline<Decoder>& pipeline, WarpSums& sums) {
  using Stage = SmallBatchStage<Decoder>;
  const uint32_t lane = threadIdx.x % 32, group = lane / 4;
  const auto offsets = dequant::SlabOffsets::of<Decoder>(offsetof(Stage, block), lane);
  const Stage& first = *static_cast<const Stage*>(__cvta_shared_to_generic(pipeline.wait()));
  const dequant::RowScales<Decoder> stored[] = {first.row_scales[group & (params.weights.row_scale_groups - 1)]};
  const float4 bias = params.weights.bias && run.first_chunk == 0 ? first.bias[group] : float4{};

  Accumulators<kTokenBlock> accum = {};
  AccumulatorUnits<Decoder, kTokenBlock> units;
  int chunk = run.first_chunk;
#pragma unroll 1
  do {
    using Operands = Chunk<Decoder, kTokenBlock>;
    const uint32_t stage = pipeline.wait();
    const Operands operands(stage, offsets, stage + Operands::token_offset(lane, kMembers));
    pipeline.refill();
    operands.template multiply<kType>(chunk, run.first_chunk, params.weights.scale_period, units, accum);
  } while (++chunk < run.end_chunk);
  if constexpr (kHasUnits<Decoder>) units.remove(accum);

  float scales[1][kGroupRows];
  dequant::decode_scales<Decoder, WarpTile<kTokenBlock>>(stored, kType, scales, accum);
  const float biases[] = {bias.x, bias.y, bias.z, bias.w};
  // Each of the four lanes that have the same rows adds one member.
  const int member = lane % 2 * 2 + lane / 2 % 2, pair = expert_groups.pairs[run.expert_group][member];
  if (pair != ExpertGroups::kNoPair) {
    const int column = gemm == 1 ? pair / params.pairs.top_k : WarpSums::first_column(gemm, turn) + member;
    const float weight = expert_groups.weights[pair], bias_weight = gemm == 0 ? 1.0f : weight;
    const auto own = [&](int row) {
      const float* const both = accum[0][0][row / 2] + row % 2 * 2;
      return fmaf((member % 2 ? both[1] : both[0]) * scales[0][row], weight, biases[row] * bias_weight);
    };
    float4& sum = reinterpret_cast<float4*>(sums.values[column])[group];
    sum = {sum.x + own(0), sum.y + own(1), sum.z + own(2), sum.w + own(3)};
  }
  __syncwarp();
}

// Adds the warps' sums, and then the cluster's CTAs', in a fixed order. True in the threads that get a result.
template <class Decoder>
FP8MOE_DEVICE bool join_sums(const small_batch::Pairs& pairs, const small_batch::ScheduleShape& shape, int turn,
                             SmallBatchShared<Decoder>& shared, float2& sum) {
  const int column = threadIdx.x / kRowPairs, part = threadIdx.x % kRowPairs;
  __syncthreads();
  if (column >= pairs.columns(shape.gemm)) return false;
#pragma unroll
  for (WarpSums& warp : shared.warp_sums) {
    float2& own = warp.values[WarpSums::first_column(shape.gemm, turn) + column][part];
    sum.x += own.x, sum.y += own.y;
    own = {};
  }
  if (shape.log2_cluster == 0) return true;
  const bool is_own = shared.cluster_sums.is_own(shape.log2_cluster, column);
  if (!is_own) shared.cluster_sums.send(shape.log2_cluster, column, part, sum);
  if (is_own) shared.cluster_sums.add_others(shape.log2_cluster, column, part, sum);
  return is_own;
}

// The thread's two rows are a gate and its up, or two neighbouring columns.
FP8MOE_DEVICE void write_sums(const SmallBatchParams& params, int gemm, const ExpertGroups& expert_groups,
                              const small_batch::Tile& tile, float2 sum) {
  const int token = threadIdx.x / kRowPairs, matrix_row = tile.index * kSlabRows + 2 * threadIdx.x % kSlabRows;
  float first[] = {sum.x}, second[] = {sum.y};
  if (gemm == 0) {
    activate(params.activation, first, second);
  } else {
    first[0] *= params.output_scale, second[0] *= params.output_scale;
  }
  const bool is_gated = gemm == 0 && params.activation.is_gated();
  const int row = gemm == 0 ? expert_groups.pairs[tile.first_group][token] : token;
  const int column = matrix_row >> is_gated;
  const HalfRows& output = params.output;
  if (row == ExpertGroups::kNoPair || column >= output.width) return;
  uint16_t* const target = static_cast<uint16_t*>(output.data) + row * output.stride + column;
  const uint32_t pair = output.type == Scalar::kBf16 ? pack_pair<Scalar::kBf16>(first[0], second[0])
                                                     : pack_pair<Scalar::kFp16>(first[0], second[0]);
  target[0] = pair;
  if (!is_gated) target[1] = pair >> 16;
}

template <class Decoder, Scalar kType>
__global__ void __launch_bounds__(kSmallBatchThreads, 2)
    small_batch_kernel(const __grid_constant__ SmallBatchParams params,
                       const __grid_constant__ small_batch::ScheduleShape shape) {
  extern __shared__ __align__(kChunkBytes) uint8_t dynamic_shared[];
  auto& shared = *reinterpret_cast<SmallBatchShared<Decoder>*>(dynamic_shared);
  static_assert(2 * (sizeof(shared) + 1024) <= 228 * 1024, "an SM must hold a CTA of each GEMM");
  const int cluster = 1 << shape.log2_cluster, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (cluster > 1) {
    if (threadIdx.x == kSmallBatchThreads - 1)
      shared.cluster_sums.init(shape.log2_cluster, params.pairs.columns(shape.gemm));
    ptx::cluster_arrive();
  }
#pragma unroll
  for (int i = 0; i < sizeof(shared.warp_sums) / sizeof(float4); i += kSmallBatchThreads)
    reinterpret_cast<float4*>(shared.warp_sums)[i + threadIdx.x] = {};
  const uint32_t prefetched_pair = shape.gemm == 0 && cluster == 1 ? blockIdx.x / shape.tiles : ~0u;
  // The second GEMM starts only when the first is past this wait, so it can read the routing at once.
  shape.gemm == 0 ? ptx::wait_for_previous_kernel() : ptx::let_next_kernel_start();
  const int expert_groups = shared.expert_groups.form(params.pairs, shared.grouping, [&](uint32_t pair, int expert) {
    if (pair == prefetched_pair) prefetch_first_tile<Decoder>(params, expert, blockIdx.x % shape.tiles);
  });
  const small_batch::Schedule schedule(shape, expert_groups, blockIdx.x);
  const Stretch stretch(shape, expert_groups, blockIdx.x, warp);
  WarpPipeline<Decoder> pipeline({params, shape.gemm, schedule, stretch, shared.expert_groups}, shape.gemm,
                                 shared.stages[warp]);
  if (cluster > 1) ptx::cluster_wait();

#pragma unroll 1
  for (int turn = 0; turn < schedule.tiles; ++turn) {
    const small_batch::Tile tile = schedule.tile(turn);
    Run run = stretch.first_run(tile);
#pragma unroll 1
    for (int left = stretch.blocks; left > 0; run = stretch.run_after(run.expert_group, left)) {
      add_run<Decoder, kType>(params, shape.gemm, shared.expert_groups, run, turn, pipeline, shared.warp_sums[warp]);
      left -= run.end_chunk - run.first_chunk;
    }
    if (float2 sum = {}; join_sums(params.pairs, shape, turn, shared, sum))
      write_sums(params, shape.gemm, shared.expert_groups, tile, sum);
  }
}

template <class Decoder, Scalar kType>
void launch_as(const SmallBatchParams& params, const small_batch::ScheduleShape& shape, int device, Stream stream) {
  constexpr auto kKernel = small_batch_kernel<Decoder, kType>;
  allow_shared_bytes<kKernel>(sizeof(SmallBatchShared<Decoder>), device);
  launch<Overlap::kEarly>(kKernel, Grid{shape.ctas(), 1 << shape.log2_cluster}, kSmallBatchThreads,
                          sizeof(SmallBatchShared<Decoder>), stream, params, shape);
}

}  // namespace

void launch_small_batch(int gemm, const SmallBatchParams& params, int multiprocessors, int device, Stream stream) {
  const small_batch::ScheduleShape shape = choose_small_batch_schedule(gemm, params.order.slabs, params.order.chunks,
                                                                       params.pairs.routing.pairs, multiprocessors);
  dequant::with_decoder(params.weights.decoder, [&]<class Decoder>(Decoder) {
    params.input.type == Scalar::kBf16 ? launch_as<Decoder, Scalar::kBf16>(params, shape, device, stream)
                                       : launch_as<Decoder, Scalar::kFp16>(params, shape, device, stream);
  });
}

}  // namespace fp8moe::sm90::weight_only
