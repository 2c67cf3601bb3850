// How a warp of the weight-only small-batch kernel loads its own weights and tokens.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/weight_only/small_batch/shared_storage.cuh"

namespace fp8moe::sm90::weight_only {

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
      ptx::copy_or_zero_if<true>(run_left_ > 0 && lane_target_ < offsetof(Stage, block) + Decoder::kScaleBytes,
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

// While the expert groups are being formed, the CTAs that share a panel each fetch another part of it.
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

}  // namespace fp8moe::sm90::weight_only
