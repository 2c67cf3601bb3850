// Fills the pipeline with cp.async. Every thread copies its share between its MMAs.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm80/arguments.h"

namespace fp8moe::sm80 {

constexpr int kRowVectors = kTokenRowBytes / kVectorBytes;

// Warps with different tiles meet here from different code, which __syncthreads() does not allow.
using CtaBarrier = ptx::NamedBarrier<0, kThreads>;

// The XOR spreads the eight rows that ldmatrix reads together over all banks.
template <class Decoder>
FP8MOE_DEVICE uint32_t token_offset(uint32_t row, uint32_t vector) {
  return kTileSlabs * Decoder::kBlockBytes + row * kTokenRowBytes + (vector ^ row % kRowVectors) * kVectorBytes;
}

template <class Tile>
FP8MOE_DEVICE int log2_parts(const Work& work) {
  return Tile::kWarpSlabs == 1 ? work.log2_parts : 0;
}

// Whatever lies outside the matrices arrives as zeros. Rows past the tile's last keep stale bytes, which reach only
// sums that are never stored.
template <class Decoder, class Tile>
class Loader {
 public:
  // Starts as many chunks as there are stages. The weights go first, as they wait for no other CTA.
  FP8MOE_DEVICE void start(const LayerParams& params, const Work& work, uint32_t first_stage) {
    const Ring& ring = params.ring;
    chunks_ = work.part_chunks;
    uint32_t sources[kPasses];
    find_rows(params, work, sources);
    find_weights(params, work);
#pragma unroll 1
    for (int chunk = 0; chunk < ring.stages; ++chunk) copy_weights(chunk, first_stage + chunk * ring.stage_bytes);

    if (work.prerequisites > 0) {
      const int* ready = params.plan.counters + kReadyCounters + work.token_tile;
      if (threadIdx.x == 0) ptx::spin_until([&] { return ptx::load_acquire(ready) == work.prerequisites; });
      CtaBarrier::sync();
    }
    find_tokens(params, work, sources);
#pragma unroll 1
    for (int chunk = 0; chunk < ring.stages; ++chunk) {
      copy_tokens(chunk, first_stage + chunk * ring.stage_bytes);
      ptx::commit_copies();
    }
  }

  FP8MOE_DEVICE void copy(int chunk, uint32_t stage) const {
    copy_weights(chunk, stage);
    copy_tokens(chunk, stage);
    ptx::commit_copies();
  }

  FP8MOE_DEVICE int chunks() const { return chunks_; }

 private:
  static constexpr int kPassRows = kThreads / kRowVectors;
  static constexpr int kPasses = Tile::kWarpSlabs * kWarpBlocks * kTokenBlock / kPassRows;

  // A stage's token rows are divided evenly between the parts of K.
  struct StageRow {
    int part;
    int token;
  };

  static FP8MOE_DEVICE StageRow stage_row(const LayerParams& params, const Work& work, int pass) {
    const int row = pass * kPassRows + threadIdx.x / kRowVectors;
    if constexpr (Tile::kWarpSlabs > 1) return {0, row};
    const int log2_rows = __ffs(params.ring.token_rows) - 1 - work.log2_parts;
    return {row >> log2_rows, row & ((1 << log2_rows) - 1)};
  }

  FP8MOE_DEVICE void find_rows(const LayerParams& params, const Work& work, uint32_t (&sources)[kPasses]) {
    const int* gather = params.gemms[work.gemm].gather;
    passes_ = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto [part, token] = stage_row(params, work, pass);
      const bool is_used = token < work.rows && part >> log2_parts<Tile>(work) == 0;
      const int row = work.first_row + (is_used ? token : 0);
      sources[pass] = gather ? __ldg(gather + row) : row;
      passes_ += is_used;
    }
  }

  FP8MOE_DEVICE void find_tokens(const LayerParams& params, const Work& work, const uint32_t (&sources)[kPasses]) {
    const HalfRows& input = params.gemms[work.gemm].input;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int column = stage_row(params, work, pass).part * chunks_ * kChunk + threadIdx.x % kRowVectors * 8;
      tokens_[pass] =
          ptx::opaque(static_cast<const uint8_t*>(input.data) + 2 * (sources[pass] * input.stride + column));
      token_chunks_[pass] = (input.width - column + kChunk - 1) / kChunk;
    }
  }

  FP8MOE_DEVICE void find_weights(const LayerParams& params, const Work& work) {
    const auto [slabs, chunks] = params.schedule.gemms[work.gemm];
    const int warp = threadIdx.x / 32, shift = log2_parts<Tile>(work);
    const int slab = work.first_slab + (warp & ((kTileSlabs >> shift) - 1));
    const int first_chunk = (warp << shift) / kWarps * chunks_;
    const int64_t block = (int64_t{work.expert} * slabs + slab) * chunks + first_chunk;
    weights_ = ptx::opaque(params.gemms[work.gemm].weights.blocks + block * Decoder::kBlockBytes +
                           threadIdx.x % 32 * kVectorBytes);
    weight_chunks_ = slab < slabs ? chunks - first_chunk : 0;
    policy_ = ptx::l2_policy(!work.shares_weights);
  }

  FP8MOE_DEVICE void copy_weights(int chunk, uint32_t stage) const {
    const int in_block = threadIdx.x % 32 * kVectorBytes;
    const uint32_t target = stage + threadIdx.x / 32 * Decoder::kBlockBytes + in_block;
    const uint8_t* source = weights_ + uint64_t{uint32_t(chunk)} * Decoder::kBlockBytes;
#pragma unroll
    for (int offset = 0; offset < Decoder::kBlockBytes; offset += kWarpVectorBytes) {
      const bool is_inside = offset + kWarpVectorBytes <= Decoder::kBlockBytes || in_block < Decoder::kScaleBytes;
      ptx::copy_or_zero_if(chunk < chunks_ && is_inside, target + offset, source + offset, chunk >= weight_chunks_,
                           policy_);
    }
  }

  FP8MOE_DEVICE void copy_tokens(int chunk, uint32_t stage) const {
    const uint32_t target = stage + token_offset<Decoder>(threadIdx.x / kRowVectors, threadIdx.x % kRowVectors);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      ptx::copy_or_zero_if(chunk < chunks_ && pass < passes_, target + pass * kPassRows * kTokenRowBytes,
                           tokens_[pass] + uint64_t{uint32_t(chunk)} * kTokenRowBytes,
                           chunk >= token_chunks_[Tile::kWarpSlabs == 1 ? pass : 0]);
    }
  }

  const uint8_t* weights_;
  const uint8_t* tokens_[kPasses];
  uint64_t policy_;
  int chunks_;
  int weight_chunks_;
  int token_chunks_[kPasses];
  int passes_;
};

}  // namespace fp8moe::sm80
