// A warp's copies into its own ring, which run ahead of its sums through runs and tiles.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/weight_only/direct/shared.cuh"

namespace fp8moe::sm90::weight_only {

// A lane's part in copying a chunk of the tokens.
struct TokenCopy {
  int row = -1;  // for a token outside the team, whose stale bytes reach only sums that are not used
  int column;
};

template <class Decoder>
class DirectLoader {
 public:
  FP8MOE_DEVICE DirectLoader(const DirectParams& params, int gemm, const direct::Schedule& schedule,
                             const Stretch& stretch, const direct::Teams& teams)
      : params_(params), schedule_(schedule), stretch_(stretch), teams_(teams), reads_pairs_(gemm == 1) {
    blocks_left_ = schedule.tiles * stretch.blocks;
  }

  FP8MOE_DEVICE bool is_done() const { return blocks_left_ == 0; }

  // Starts the next block's weights, and leaves its tokens to `start_tokens`.
  FP8MOE_DEVICE TokenCopy start_weights(uint32_t stage) {
    if (is_done()) return {};
    if (run_.first_chunk == run_.end_chunk) start_run(stage);
    const uint32_t target = ptx::opaque(stage + uint32_t{offsetof(Stage, block)} + lane() * kVectorBytes);
#pragma unroll
    for (int offset = 0; offset < Decoder::kBlockBytes; offset += sm80::kWarpVectorBytes) {
      const bool is_inside = offset + lane() * kVectorBytes < Decoder::kBlockBytes;
      ptx::copy_or_zero_if<true>(is_inside, target + offset, source_ + offset, false);
    }
    source_ += chunk_stride_;
    --blocks_left_;
    return {token_row_, run_.first_chunk++ * kChunk + int(lane() % kRowVectors) * kLaneValues};
  }

  static FP8MOE_DEVICE uint32_t token_offset() {
    return swizzled_offset(own_token(), lane() % kRowVectors, kChunkBytes);
  }

  FP8MOE_DEVICE void start_tokens(uint32_t stage, const TokenCopy& copy) const {
    const HalfRows& input = params_.input;
    const uint16_t* source =
        static_cast<const uint16_t*>(input.data) + int64_t{copy.row} * int(input.stride) + copy.column;
    ptx::copy_or_zero_if<false>(copy.row >= 0, stage + token_offset(), source, copy.column >= input.width);
    ptx::commit_copies();
  }

 private:
  using Stage = DirectStage<Decoder>;
  static constexpr int kRowVectors = kChunkBytes / kVectorBytes;
  static_assert(kMaxTokens * kRowVectors == 32);

  static FP8MOE_DEVICE uint32_t lane() { return threadIdx.x % 32; }
  static FP8MOE_DEVICE int own_token() { return lane() / kRowVectors; }

  FP8MOE_DEVICE void start_run(uint32_t stage) {
    if (stretch_left_ == 0) {
      const direct::Tile tile = schedule_.tile(turn_++);
      slab_ = tile.index, run_ = stretch_.first_run(tile), stretch_left_ = stretch_.blocks;
    } else {
      run_ = stretch_.run_after(run_, stretch_left_);
    }
    stretch_left_ -= run_.end_chunk - run_.first_chunk;
    const int expert = teams_.experts[run_.team], pair = teams_.members[run_.team][own_token()].pair;
    token_row_ = reads_pairs_ || pair < 0 ? pair : own_token();

    const sm80::Weights& weights = params_.weights;
    const sm80::BlockOrder order{params_.order.slabs, params_.order.chunks, kPanelSlabs};
    source_ =
        weights.blocks + order.index(expert, slab_, run_.first_chunk) * Decoder::kBlockBytes + lane() * kVectorBytes;
    chunk_stride_ = order.slabs_from(slab_ - slab_ % kPanelSlabs) * Decoder::kBlockBytes;
    const auto copy_table = [&](uint32_t offset, const void* table, uint32_t slab_bytes) {
      const uint8_t* first = static_cast<const uint8_t*>(table) + (int64_t{expert} * order.slabs + slab_) * slab_bytes;
      ptx::copy_or_zero_if<false>(lane() * kVectorBytes < slab_bytes, stage + offset + lane() * kVectorBytes,
                                  first + lane() * kVectorBytes, false);
    };
    copy_table(offsetof(Stage, row_scales), weights.row_scale,
               weights.row_scale_groups * sizeof(sm80::RowScales<Decoder>));
    if (weights.bias) copy_table(offsetof(Stage, bias), weights.bias, sizeof(Stage::bias));
  }

  const DirectParams& params_;
  const direct::Schedule& schedule_;
  const Stretch& stretch_;
  const direct::Teams& teams_;
  bool reads_pairs_;
  int blocks_left_;
  int turn_ = 0;
  int stretch_left_ = 0;
  Run run_ = {};  // what is left of it
  uint32_t slab_;
  int token_row_;
  const uint8_t* source_;
  uint32_t chunk_stride_;
};

// A warp's ring, kept full.
template <class Decoder>
class DirectRing {
 public:
  using Stage = DirectStage<Decoder>;
  using Loader = DirectLoader<Decoder>;
  static constexpr int kStages = DirectShared<Decoder>::kStages;

  // The second GEMM's first weights load while the first GEMM finishes. Meanwhile each lane notes its copy of the
  // tokens where that will land.
  FP8MOE_DEVICE DirectRing(const Loader& loader, int gemm, Stage (&stages)[kStages])
      : loader_(loader), first_(ptx::shared_address(stages)), stage_(first_) {
    const auto note = [&](int i) { return reinterpret_cast<TokenCopy*>(stages[i].tokens + Loader::token_offset()); };
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) {
      const TokenCopy copy = loader_.start_weights(first_ + i * sizeof(Stage));
      if (gemm == 0) {
        loader_.start_tokens(first_ + i * sizeof(Stage), copy);
      } else {
        *note(i) = copy;
      }
    }
    if (gemm == 1) {
      ptx::wait_for_previous_kernel();
#pragma unroll
      for (int i = 0; i < kStages; ++i) loader_.start_tokens(first_ + i * sizeof(Stage), *note(i));
    }
    if (loader_.is_done()) ptx::let_next_kernel_start();
  }

  // The address of the next stage, once it has landed.
  FP8MOE_DEVICE uint32_t wait() const {
    ptx::wait_for_copies<kStages - 1>();
    __syncwarp();
    return stage_;
  }

  FP8MOE_DEVICE void refill() {
    __syncwarp();
    loader_.start_tokens(stage_, loader_.start_weights(stage_));
    if (loader_.is_done()) ptx::let_next_kernel_start();  // any sooner, and its loads would delay these
    stage_ += sizeof(Stage);
    if (stage_ == first_ + kStages * sizeof(Stage)) stage_ = first_;
  }

 private:
  Loader loader_;
  uint32_t first_;
  uint32_t stage_;
};

}  // namespace fp8moe::sm90::weight_only
