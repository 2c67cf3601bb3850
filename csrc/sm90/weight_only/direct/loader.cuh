// A warp's copies into its own ring, which run ahead of its sums through runs and tiles.
#pragma once

#include "common/routing.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/weight_only/direct/shared.cuh"

namespace fp8moe::sm90::weight_only {

// A lane's part in copying a chunk of the tokens.
struct TokenCopy {
  const uint16_t* source;
  int columns_left;
  bool is_wanted;  // a token outside the team keeps stale bytes, which reach only sums that are not used

  FP8MOE_DEVICE void start(uint32_t target) const {
    ptx::copy_or_zero_if<false>(is_wanted, target, source, columns_left <= 0);
    ptx::commit_copies();
  }
};

// Within a run nothing branches, so the copies mingle with the decoding.
template <class Decoder>
class DirectLoader {
 public:
  FP8MOE_DEVICE DirectLoader(const DirectParams& params, int gemm, const direct::Schedule& schedule,
                             const Stretch& stretch, const direct::Teams& teams)
      : params_(params), schedule_(schedule), stretch_(stretch), teams_(teams), reads_pairs_(gemm == 1) {}

  // Starts the next block's weights, and returns what goes with them. After the last block it copies nothing.
  FP8MOE_DEVICE TokenCopy start_weights(uint32_t stage) {
    if (run_left_ == 0) [[unlikely]]
      start_run(stage);
    const uint32_t target = ptx::opaque(stage + uint32_t{offsetof(Stage, block)} + lane() * kVectorBytes);
#pragma unroll
    for (int offset = 0; offset < Decoder::kBlockBytes; offset += dequant::kWarpVectorBytes) {
      const bool is_inside = offset + lane() * kVectorBytes < Decoder::kBlockBytes;
      ptx::copy_or_zero_if<true>(run_left_ > 0 && is_inside, target + offset, source_ + offset, false);
    }
    const TokenCopy copy = tokens_;
    source_ += chunk_stride_, tokens_.source += kChunk, tokens_.columns_left -= kChunk;
    --run_left_;
    return copy;
  }

  static FP8MOE_DEVICE uint32_t token_offset() {
    return swizzled_offset(own_token(), lane() % kRowVectors, kChunkBytes);
  }

 private:
  using Stage = DirectStage<Decoder>;
  static constexpr int kRowVectors = kChunkBytes / kVectorBytes;
  static_assert(kMaxTokens * kRowVectors == 32);

  static FP8MOE_DEVICE uint32_t lane() { return threadIdx.x % 32; }
  static FP8MOE_DEVICE int own_token() { return lane() / kRowVectors; }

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
      const direct::Tile tile = schedule_.tile(turn_++);
      slab_ = tile.index, run = stretch_.first_run(tile), stretch_left_ = stretch_.blocks;
    } else {
      run = stretch_.run_after(team_, stretch_left_);
    }
    team_ = run.team, run_left_ = run.end_chunk - run.first_chunk, stretch_left_ -= run_left_;

    const HalfRows& input = params_.input;
    const int expert = teams_.experts[team_], pair = teams_.members[team_][own_token()].pair;
    const int row = reads_pairs_ ? pair : own_token(),
              column = run.first_chunk * kChunk + lane() % kRowVectors * kLaneValues;
    tokens_ = {static_cast<const uint16_t*>(input.data) + row * input.stride + column, input.width - column, pair >= 0};

    const dequant::Weights& weights = params_.weights;
    const dequant::BlockOrder order{params_.order.slabs, params_.order.chunks, kPanelSlabs};
    source_ =
        weights.blocks + order.index(expert, slab_, run.first_chunk) * Decoder::kBlockBytes + lane() * kVectorBytes;
    chunk_stride_ = order.slabs_from(slab_ - slab_ % kPanelSlabs) * Decoder::kBlockBytes;
    const auto copy_table = [&](uint32_t offset, const void* table, uint32_t slab_bytes) {
      const uint8_t* first = static_cast<const uint8_t*>(table) + (int64_t{expert} * order.slabs + slab_) * slab_bytes;
      ptx::copy_or_zero_if<false>(lane() * kVectorBytes < slab_bytes, stage + offset + lane() * kVectorBytes,
                                  first + lane() * kVectorBytes, false);
    };
    copy_table(offsetof(Stage, row_scales), weights.row_scale,
               weights.row_scale_groups * sizeof(dequant::RowScales<Decoder>));
    if (weights.bias) copy_table(offsetof(Stage, bias), weights.bias, sizeof(Stage::bias));
  }

  const DirectParams& params_;
  const direct::Schedule& schedule_;
  const Stretch& stretch_;
  const direct::Teams& teams_;
  bool reads_pairs_;
  int turn_ = 0;
  int stretch_left_ = 0;  // after this run
  int run_left_ = 0;      // below 0 when all is loaded
  int team_ = 0;
  uint32_t slab_ = 0;
  TokenCopy tokens_{};
  const uint8_t* source_ = nullptr;
  uint32_t chunk_stride_ = 0;
};

// While the teams are being formed, assume that each pair is a team, as those of the first token are. The CTAs that
// share a panel each fetch another part of it.
template <class Decoder>
FP8MOE_DEVICE void prefetch_first_tile(const DirectParams& params, const direct::ScheduleShape& shape) {
  constexpr int64_t kBytes = 16 << 10;
  const int expert = expert_of_pair(params.pairs.routing, blockIdx.x / shape.tiles);
  const int64_t slab = int64_t{expert} * params.order.slabs + blockIdx.x % shape.tiles;
  const int64_t slab_bytes = int64_t{params.order.chunks} * Decoder::kBlockBytes;
  if (expert >= 0) ptx::prefetch_bulk(params.weights.blocks + slab * slab_bytes, min(slab_bytes, kBytes));
}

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
        copy.start(first_ + i * sizeof(Stage) + Loader::token_offset());
      } else {
        *note(i) = copy;
      }
    }
    if (gemm == 1) {
      ptx::wait_for_previous_kernel();
#pragma unroll
      for (int i = 0; i < kStages; ++i) TokenCopy(*note(i)).start(first_ + i * sizeof(Stage) + Loader::token_offset());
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
    loader_.start_weights(stage_).start(stage_ + Loader::token_offset());
    stage_ += sizeof(Stage);
    if (stage_ == first_ + kStages * uint32_t{sizeof(Stage)}) stage_ = first_;
  }

 private:
  Loader loader_;
  uint32_t first_;
  uint32_t stage_;
};

}  // namespace fp8moe::sm90::weight_only
