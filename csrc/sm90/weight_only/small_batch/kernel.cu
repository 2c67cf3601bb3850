// The weight-only small-batch kernel, which runs either GEMM. All warps are alike: each fills a pipeline of its own,
// multiplies its stretch of the blocks, and meets the others only at the end.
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

using small_batch::ExpertGroups, small_batch::kMembers;

constexpr int kSmallBatchThreads = 32 * kSmallBatchWarps;
constexpr int kRowPairs = kSlabRows / 2;

static_assert(kSmallBatchThreads == small_batch::kSeats);

using Sums = float2[kSumColumns][kRowPairs];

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
  alignas(16) Sums sums;
  small_batch::ClusterSums<kRowPairs> cluster_sums;
  ExpertGroups expert_groups;
};

// A lane's part in copying a chunk of the tokens.
struct alignas(kVectorBytes) TokenCopy {
  const uint16_t* source;
  int columns_left;
  int is_wanted;  // an absent member keeps stale bytes, which reach only unused accumulators

  FP8MOE_DEVICE void start(uint32_t target) const {
    ptx::copy_or_zero_if<false>(is_wanted, target, source, columns_left <= 0);
    ptx::commit_copies();
  }
};

// A warp's copies, which run ahead of its MMAs from run to run. Within a run nothing branches, so they mingle
// with the decoding.
template <class Decoder>
class WarpProducer {
 public:
  FP8MOE_DEVICE WarpProducer(const SmallBatchParams& params, int gemm, const Share& share, const Stretch& stretch,
                             const ExpertGroups& expert_groups)
      : params_(params),
        share_(share),
        expert_groups_(expert_groups),
        reads_pairs_(gemm == 1),
        lane_target_(ptx::opaque(uint32_t{offsetof(Stage, block)} + lane() * kVectorBytes)),
        next_run_(stretch.first_run),
        stretch_left_(stretch.blocks) {}

  // Starts the next block's weights, and returns what goes with them. After the last block it copies nothing.
  FP8MOE_DEVICE TokenCopy start_weights(uint32_t stage) {
    if (run_left_ == 0) [[unlikely]]
      start_run(stage);
    const uint32_t target = ptx::opaque(stage + lane_target_);
#pragma unroll
    for (int offset = 0; offset < Decoder::kStoredBytes; offset += dequant::kWarpVectorBytes) {
      const int bytes_left = Decoder::kStoredBytes - offset;
      const bool is_inside =
          bytes_left >= dequant::kWarpVectorBytes || lane_target_ < offsetof(Stage, block) + bytes_left;
      ptx::copy_or_zero_if<true>(run_left_ > 0 && is_inside, target + offset, source_ + offset, false);
    }
    if constexpr (dequant::kHasRecords<Decoder>) {
      const uint8_t* const record = records_ + uint64_t{span_ / params_.weights.records.period} * record_stride_;
      ptx::copy_or_zero_if<false>(run_left_ > 0 && lane_target_ < offsetof(Stage, block) + Decoder::kScaleBytes,
                                  target + Decoder::kStoredBytes, record, false);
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
    if (stretch_left_ == 0) {
      tokens_.is_wanted = false;
      return;
    }
    const Run run = next_run_;
    run_left_ = run.blocks(), stretch_left_ -= run_left_;
    next_run_ = share_.run_after(run, stretch_left_);

    const HalfRows& input = params_.input;
    const int expert = expert_groups_.experts[run.expert_group],
              pair = expert_groups_.pairs[run.expert_group][own_member()];
    const int row = reads_pairs_ ? pair : pair / params_.pairs.top_k,
              column = run.first_chunk * kChunk + lane() % kRowVectors * kLaneValues;
    tokens_ = {static_cast<const uint16_t*>(input.data) + row * input.stride + column, input.width - column,
               pair != ExpertGroups::kNoPair};

    const dequant::Weights& weights = params_.weights;
    const dequant::BlockOrder order{params_.order.slabs, params_.order.chunks, kPanelSlabs};
    source_ =
        weights.blocks + order.index(expert, run.slab, run.first_chunk) * Decoder::kStoredBytes + lane() * kVectorBytes;
    const int panel_slabs = order.slabs_from(run.slab - run.slab % kPanelSlabs);
    chunk_stride_ = panel_slabs * Decoder::kStoredBytes;
    if constexpr (dequant::kHasRecords<Decoder>) {
      const dequant::BlockOrder record_order{order.slabs, weights.records.per_slab, kPanelSlabs};
      records_ =
          weights.records.data + record_order.index(expert, run.slab, 0) * Decoder::kRecordBytes + RecordLane::offset();
      record_stride_ = panel_slabs * Decoder::kRecordBytes;
      span_ = run.first_chunk * dequant::kChunkSpans + RecordLane::span();
    }
    const auto copy_table = [&](uint32_t offset, const void* table, uint32_t slab_bytes) {
      const uint8_t* first =
          static_cast<const uint8_t*>(table) + (int64_t{expert} * order.slabs + run.slab) * slab_bytes;
      ptx::copy_or_zero_if<false>(lane() * kVectorBytes < slab_bytes, stage + offset + lane() * kVectorBytes,
                                  first + lane() * kVectorBytes, false);
    };
    copy_table(offsetof(Stage, row_scales), weights.row_scale,
               weights.row_scale_groups * sizeof(dequant::RowScales<Decoder>));
    if (weights.bias) copy_table(offsetof(Stage, bias), weights.bias, sizeof(Stage::bias));
  }

  const SmallBatchParams& params_;
  const Share& share_;
  const ExpertGroups& expert_groups_;
  bool reads_pairs_;
  uint32_t lane_target_;  // within a stage
  Run next_run_;
  int stretch_left_;  // after this run
  int run_left_ = 0;  // below 0 when all is loaded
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
      : producer_(producer), first_(ptx::opaque(ptx::shared_address(stages))), stage_(first_) {
    const uint32_t tokens = ptx::opaque(first_ + Producer::token_offset());
#pragma unroll 1
    for (uint32_t offset = 0; offset < sizeof(stages); offset += sizeof(Stage)) {
      const TokenCopy copy = producer_.start_weights(first_ + offset);
      if (gemm == 0) {
        copy.start(tokens + offset);
      } else {
        note_at(tokens + offset) = copy;
      }
    }
  }

  FP8MOE_DEVICE void wait_for_first_gemm() const {
    const uint32_t tokens = first_ + Producer::token_offset();
    TokenCopy copies[kStages];
#pragma unroll
    for (int i = 0; i < kStages; ++i) copies[i] = note_at(tokens + i * sizeof(Stage));
    ptx::wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < kStages; ++i) copies[i].start(tokens + i * sizeof(Stage));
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
  static FP8MOE_DEVICE TokenCopy& note_at(uint32_t address) {
    return *static_cast<TokenCopy*>(__cvta_shared_to_generic(address));
  }

  Producer producer_;
  uint32_t first_;
  uint32_t stage_;
};

// A thread has two members of its group's rows. Of an MMA's eight tokens, the last four repeat the first.
template <class Decoder, Scalar kType>
FP8MOE_DEVICE void add_run(const SmallBatchParams& params, int gemm, const ExpertGroups& expert_groups, const Run& run,
                           int first_column, WarpPipeline<Decoder>& pipeline, Sums& sums) {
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
    const int column = first_column + (gemm == 1 ? pair / params.pairs.top_k : member);
    const float weight = expert_groups.weights[pair], bias_weight = gemm == 0 ? 1.0f : weight;
    const auto own = [&](int row) {
      const float* const both = accum[0][0][row / 2] + row % 2 * 2;
      return fmaf((member % 2 ? both[1] : both[0]) * scales[0][row], weight, biases[row] * bias_weight);
    };
    float4& sum = reinterpret_cast<float4*>(sums[column])[group];
    sum = {sum.x + own(0), sum.y + own(1), sum.z + own(2), sum.w + own(3)};
  }
  __syncwarp();
}

// `sum` is of two rows: a gate and its up, or two neighbouring columns.
FP8MOE_DEVICE void write_sums(const SmallBatchParams& params, int gemm, int row, int matrix_row, float2 sum) {
  float first[] = {sum.x}, second[] = {sum.y};
  if (gemm == 0) {
    activate(params.activation, first, second);
  } else {
    first[0] *= params.output_scale, second[0] *= params.output_scale;
  }
  const bool is_gated = gemm == 0 && params.activation.is_gated();
  const int column = matrix_row >> is_gated;
  const HalfRows& output = params.output;
  if (column >= output.width) return;
  uint16_t* const target = static_cast<uint16_t*>(output.data) + row * output.stride + column;
  const uint32_t pair = output.type == Scalar::kBf16 ? pack_pair<Scalar::kBf16>(first[0], second[0])
                                                     : pack_pair<Scalar::kFp16>(first[0], second[0]);
  target[0] = pair;
  if (!is_gated) target[1] = pair >> 16;
}

// A column of a segment's sums, which a half warp finishes. First members come first, as most groups have no other.
class Result {
 public:
  FP8MOE_DEVICE Result(const SmallBatchParams& params, const small_batch::ScheduleShape& shape, const Share& share,
                       const ExpertGroups& expert_groups, uint32_t rank)
      : column_(rank / max(share.results(), 1)) {
    const Segment segment = share.segment(rank - column_ * max(share.results(), 1));
    const bool exists = rank < share.results() * params.pairs.columns(shape.gemm);
    row_ = !exists           ? ExpertGroups::kNoPair
           : shape.gemm == 0 ? expert_groups.pairs[segment.expert_group][column_]
                             : column_;
    // A cluster's CTAs expect all columns of each other.
    const bool is_wanted = exists && (row_ != ExpertGroups::kNoPair || shape.log2_cluster > 0);
    const bool adds = is_wanted && part() < kSmallBatchWarps && share.owns_columns(part(), segment.index);
    warps_ = __ballot_sync(~0u, adds) >> (threadIdx.x & kRowPairs) & 0xff;
    is_wanted_ = is_wanted, segment_ = segment.index, matrix_row_ = segment.slab * kSlabRows + 2 * part();
    ptx::pin(column_), ptx::pin(row_), ptx::pin(is_wanted_), ptx::pin(segment_), ptx::pin(matrix_row_);
  }

  // Adds the warps' sums, and then the cluster's CTAs', in a fixed order.
  template <class Decoder>
  FP8MOE_DEVICE void finish(const SmallBatchParams& params, const small_batch::ScheduleShape& shape, const Share& share,
                            SmallBatchShared<Decoder>& shared) const {
    if (!is_wanted_) return;
    float2 sum = {};
#pragma unroll
    for (int warp = 0; warp < kSmallBatchWarps; ++warp) {
      const float2 own = shared.sums[share.first_column(warp, segment_) + column_][part()];
      if (warps_ >> warp & 1) sum.x += own.x, sum.y += own.y;
    }
    if (shape.log2_cluster > 0 && !shared.cluster_sums.join(shape.log2_cluster, column_, part(), sum)) return;
    if (row_ != ExpertGroups::kNoPair) write_sums(params, shape.gemm, row_, matrix_row_, sum);
  }

 private:
  static FP8MOE_DEVICE int part() { return threadIdx.x % kRowPairs; }

  int column_;
  int segment_;
  int row_;  // of the output
  int matrix_row_;
  int is_wanted_;
  uint32_t warps_;  // a bit for each that has a part of the sum
};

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
  for (int i = 0; i < sizeof(Sums) / sizeof(float4); i += kSmallBatchThreads)
    reinterpret_cast<float4*>(shared.sums)[i + threadIdx.x] = {};
  // The second GEMM starts only when the first is past this wait, so it can read the routing at once.
  shape.gemm == 0 ? ptx::wait_for_previous_kernel() : ptx::let_next_kernel_start();
  const int expert_groups = shared.expert_groups.form(params.pairs, shared.grouping, [&](uint32_t pair, int expert) {
    if (const int tile = shape.tile_to_prefetch(blockIdx.x, pair); tile >= 0)
      prefetch_first_tile<Decoder>(params, expert, tile);
  });
  const Share share(shape, expert_groups, blockIdx.x);
  const Stretch stretch = share.stretch(warp);
  WarpPipeline<Decoder> pipeline({params, shape.gemm, share, stretch, shared.expert_groups}, shape.gemm,
                                 shared.stages[warp]);
  ptx::let_next_kernel_start();  // any later, and SMs that finish early would get two of its CTAs, and others none
  Result result(params, shape, share, shared.expert_groups, threadIdx.x / kRowPairs);  // while the first blocks load
  if (cluster > 1) ptx::cluster_wait();
  if (shape.gemm == 1) pipeline.wait_for_first_gemm();

  Run run = stretch.first_run;
#pragma unroll 1
  for (int left = stretch.blocks; left > 0; run = share.run_after(run, left)) {
    add_run<Decoder, kType>(params, shape.gemm, shared.expert_groups, run, share.first_column(warp, run.index),
                            pipeline, shared.sums);
    left -= run.blocks();
  }
  __syncthreads();
#pragma unroll 1
  for (int done = 0;;) {
    result.finish(params, shape, share, shared);
    if ((done += kSmallBatchThreads / kRowPairs) >= share.results() * params.pairs.columns(shape.gemm)) break;
    __syncwarp();
    result = Result(params, shape, share, shared.expert_groups, done + threadIdx.x / kRowPairs);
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
