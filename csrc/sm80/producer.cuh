// Fills the pipeline with cp.async. Every warp is both producer and consumer: a thread copies its share between its
// MMAs.
#pragma once

#include "dequant/slab.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm80/arguments.h"

namespace fp8moe::sm80 {

constexpr int kRowVectors = kTokenRowBytes / kVectorBytes;

// The XOR spreads the eight rows that ldmatrix reads together over all banks.
template <class Decoder>
FP8MOE_DEVICE uint32_t token_offset(uint32_t row, uint32_t vector) {
  return kWarps * Decoder::kBlockBytes + row * kTokenRowBytes + (vector ^ row % kRowVectors) * kVectorBytes;
}

// Whatever lies outside the matrices arrives as zeros. Rows past the tile's last keep stale bytes, which reach only
// accumulators that are never stored.
template <class Decoder, class Tile>
class Producer {
 public:
  FP8MOE_DEVICE explicit Producer(uint32_t first_stage) : first_stage_(first_stage) {}

  // Asks for a chunk in every stage but one. Weights wait for no other CTA, so some go first. With more, the first
  // tokens would queue behind them. An item of one round may leave the first chunks of K to other CTAs.
  FP8MOE_DEVICE void start(const LayerParams& params, const Work& work, int skipped_chunks = 0) {
    round_chunks_ = work.part_chunks;
    item_chunks_ = work.part_chunks * work.rounds;
    uint32_t sources[kPasses];
    find_rows(params, work, sources);
    find_weights(params, work, skipped_chunks);
#pragma unroll
    for (int chunk = 0; chunk < kLeadStages; ++chunk) copy_weights(chunk, first_stage_ + chunk * kStageBytes);

    if (work.prerequisites > 0) {
      const int* ready = params.plan.counters + kReadyCounters + work.token_tile;
      if (threadIdx.x == 0) ptx::spin_until([&] { return ptx::load_acquire(ready) == work.prerequisites; });
      __syncthreads();
    }
    find_tokens(params, work, skipped_chunks, sources);
#pragma unroll
    for (int chunk = 0; chunk < kStages - 1; ++chunk) {
      if (chunk >= kLeadStages) copy_weights(chunk, first_stage_ + chunk * kStageBytes);
      copy_tokens(chunk, first_stage_ + chunk * kStageBytes);
      ptx::commit_copies();
    }
    stage_ = first_stage_;
    next_chunk_ = kStages - 1;
  }

  static FP8MOE_DEVICE void wait_for_first_chunk() {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
  }

  // Waits until the next chunk has landed and every warp has read this one. Warps with different numbers of tokens
  // arrive from different loops. Only this barrier is barrier.sync: the __syncthreads() around the loops let ptxas
  // prove that warps are converged and keep the counters in uniform registers, which is worth 5%.
  FP8MOE_DEVICE void advance() {
    ptx::wait_for_copies<kStages - 2>();
    ptx::sync_from_anywhere();
    stage_ = stage_ == first_stage_ + kLastOffset ? first_stage_ : stage_ + kStageBytes;
  }

  // Asks for the next chunk, in the stage before the current one.
  FP8MOE_DEVICE void refill() {
    const uint32_t freed = stage_ == first_stage_ ? first_stage_ + kLastOffset : stage_ - kStageBytes;
    copy_weights(next_chunk_, freed);
    copy_tokens(next_chunk_++, freed);
    ptx::commit_copies();
  }

  FP8MOE_DEVICE uint32_t stage() const { return stage_; }
  FP8MOE_DEVICE int round_chunks() const { return round_chunks_; }

 private:
  static constexpr int kStages = Pipeline<Decoder, Tile>::kStages;
  static constexpr int kLeadStages = 2;
  static constexpr int kStageBytes = Pipeline<Decoder, Tile>::kStageBytes;
  static constexpr int kLastOffset = (kStages - 1) * kStageBytes;
  static constexpr int kPassRows = kThreads / kRowVectors;
  static constexpr int kPasses = Tile::kRows / kPassRows;
  static_assert(kStages > kLeadStages && (kPasses == 1 || !Tile::kSplitsK));

  // A stage's token rows are divided evenly between the parts of K, so a warp copies rows of its own part.
  FP8MOE_DEVICE void find_rows(const LayerParams& params, const Work& work, uint32_t (&sources)[kPasses]) {
    const int* gather = params.gemms[work.gemm].gather;
    const int first_token = threadIdx.x / kRowVectors & ((kPassRows >> WarpShare<Tile>::log2_parts(work)) - 1);
    rows_ = work.rows - first_token;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = work.first_row + min(first_token + pass * kPassRows, work.rows - 1);
      sources[pass] = gather ? __ldg(gather + row) : row;
    }
  }

  FP8MOE_DEVICE void find_tokens(const LayerParams& params, const Work& work, int skipped_chunks,
                                 const uint32_t (&sources)[kPasses]) {
    const HalfRows& input = params.gemms[work.gemm].input;
    const int part = WarpShare<Tile>::loaded(work, threadIdx.x / 32, 0).part;
    const int column = (skipped_chunks + part * round_chunks_) * kChunk + threadIdx.x % kRowVectors * kLaneValues;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      tokens_[pass] =
          ptx::opaque(static_cast<const uint8_t*>(input.data) + 2 * (sources[pass] * input.stride + column));
    }
    token_chunks_ = (input.width - column + kChunk - 1) / kChunk;
    token_chunk_ = 0;
  }

  FP8MOE_DEVICE void find_weights(const LayerParams& params, const Work& work, int skipped_chunks) {
    const auto [slabs, chunks] = params.schedule.gemms[work.gemm];
    const WarpShare<Tile> share = WarpShare<Tile>::loaded(work, threadIdx.x / 32, 0);
    const int first_chunk = skipped_chunks + share.part * round_chunks_;
    const int64_t block = (int64_t{work.expert} * slabs + share.slab) * chunks + first_chunk;
    weights_ = ptx::opaque(params.gemms[work.gemm].weights.blocks + block * Decoder::kStoredBytes +
                           threadIdx.x % 32 * kVectorBytes);
    if constexpr (kHasRecords<Decoder>) {
      records_ = params.gemms[work.gemm].weights.records;
      first_span_ = block * kChunkSpans + RecordLane<Decoder>::span();
    }
    weight_chunks_ = min(slabs - share.slab, work.rounds) * chunks - first_chunk;
  }

  FP8MOE_DEVICE void copy_weights(int chunk, uint32_t stage) const {
    const int in_block = threadIdx.x % 32 * kVectorBytes;
    const uint32_t target = ptx::opaque(stage + threadIdx.x / 32 * Decoder::kBlockBytes + in_block);
    const uint8_t* source = weights_ + uint64_t{uint32_t(chunk)} * Decoder::kStoredBytes;
#pragma unroll
    for (int offset = 0; offset < Decoder::kStoredBytes; offset += kWarpVectorBytes) {
      const bool is_inside = offset + kWarpVectorBytes <= Decoder::kStoredBytes || in_block < Decoder::kScaleBytes;
      // With larger tiles, several often share the weights.
      ptx::copy_or_zero_if<std::is_same_v<Tile, Narrow>>(chunk < item_chunks_ && is_inside, target + offset,
                                                         source + offset, chunk >= weight_chunks_);
    }
    if constexpr (kHasRecords<Decoder>) {
      const uint64_t record = (first_span_ + chunk * kChunkSpans) / records_.period;
      ptx::copy_or_zero_if<false>(chunk < item_chunks_ && RecordLane<Decoder>::copies(), target + Decoder::kStoredBytes,
                                  records_.data + record * Decoder::kRecordBytes + RecordLane<Decoder>::offset(),
                                  chunk >= weight_chunks_);
    }
  }

  // Every round reads the same tokens.
  FP8MOE_DEVICE void copy_tokens(int chunk, uint32_t stage) {
    const uint32_t target = stage + token_offset<Decoder>(threadIdx.x / kRowVectors, threadIdx.x % kRowVectors);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      ptx::copy_or_zero_if<false>(
          chunk < item_chunks_ && pass * kPassRows < rows_, target + pass * kPassRows * kTokenRowBytes,
          tokens_[pass] + uint64_t{uint32_t(token_chunk_)} * kTokenRowBytes, token_chunk_ >= token_chunks_);
    }
    if (++token_chunk_ == round_chunks_) token_chunk_ = 0;
  }

  const uint32_t first_stage_;
  uint32_t stage_;
  int round_chunks_;
  int item_chunks_;
  int next_chunk_;
  const uint8_t* weights_;
  int weight_chunks_;
  Records records_;
  uint32_t first_span_;  // among all slabs'
  const uint8_t* tokens_[kPasses];
  int token_chunks_;
  int token_chunk_;
  int rows_;  // from this thread's first on
};

}  // namespace fp8moe::sm80
