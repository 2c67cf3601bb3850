// The ways in which the consumers lay a tile over wgmma. In each, a thread holds kValues accumulators for each
// panel.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/w8a8/shared_storage.cuh"

namespace fp8moe::sm90::w8a8 {

constexpr int kMmaRows = 64;
constexpr int kMmaK = 32;
constexpr int kSteps = kBlockK / kMmaK;

// A stage's matrices as wgmma descriptors. A half block of weights is read twice over: the tokens' other half is zero.
struct Operands {
  uint32_t stage_start;   // in units of 16 bytes
  uint32_t token_offset;  // likewise
  int weight_row_bytes;

  // `depth_left` counts from this block to the end of K.
  template <class AnyStage>
  FP8MOE_DEVICE Operands(const AnyStage* stages, uint32_t stage, int depth_left)
      : stage_start(ptx::shared_address(stages) / 16 + stage * uint32_t{sizeof(AnyStage) / 16}),
        token_offset(offsetof(AnyStage, tokens) / 16),
        weight_row_bytes(depth_left >= kBlockK ? kBlockK : kBlockK / 2) {}

  FP8MOE_DEVICE uint64_t weights(int panel, int row, int step) const {
    const uint32_t row_vectors = uint32_t(weight_row_bytes) / 16;
    const uint32_t start = stage_start + (panel * kPanelRows + row) * row_vectors;
    return ptx::matrix_descriptor(start + (step * kMmaK / 16 & (row_vectors - 1)), weight_row_bytes);
  }

  FP8MOE_DEVICE uint64_t tokens(int row, int step) const {
    return ptx::matrix_descriptor(stage_start + token_offset + row * (kBlockK / 16) + step * kMmaK / 16, kBlockK);
  }
};

// Where a consumer thread sits in wgmma's result. Each warpgroup has its own 64 rows of the M side.
struct Fragment {
  int warpgroup;
  uint32_t thread;

  FP8MOE_DEVICE int lane() const { return thread % 32; }
  FP8MOE_DEVICE int warp() const { return thread / 32 % kConsumerWarps; }
  FP8MOE_DEVICE int m_index(int value) const { return 16 * warp() + lane() / 4 + value / 2 % 2 * 8; }
  FP8MOE_DEVICE int n_index(int value) const { return value / 4 * 8 + lane() % 4 * 2 + value % 2; }

  // In a large tile the warpgroups take turns at the tensor cores, so that one scales its product while the
  // other multiplies. Left alone they fall into step, and both do each at the same time.
  FP8MOE_DEVICE void wait_for_turn() const { ptx::barrier_sync<kConsumerThreads>(kFirstTurnBarrier + warpgroup); }
  FP8MOE_DEVICE void end_turn() const { ptx::barrier_arrive<kConsumerThreads>(kFirstTurnBarrier + 1 - warpgroup); }
};

// Up to 128 tokens as M. A thread then needs only two token scales, which leaves registers for 128 accumulators.
// Of each panel, it multiplies the first kColumns weight rows.
template <int kColumns>
struct TokenRowsTile : Fragment {
  static constexpr int kValues = kColumns / 2;
  static constexpr bool kTakesTurns = true;
  static constexpr bool kStreamsOutput = true;  // so many rows will not stay in L2 until they are read

  FP8MOE_DEVICE int token(int value) const { return m_index(value); }
  FP8MOE_DEVICE int column(int value) const { return n_index(value); }

  template <bool kAccumulate, int kCount>
  FP8MOE_DEVICE void multiply(float (&product)[kCount], const Operands& operands, int panel, int step) const {
    ptx::wgmma_e4m3<kAccumulate>(product, operands.tokens(kMmaRows * warpgroup, step),
                                 operands.weights(panel, 0, step));
  }

  // Passes a panel through the staging area, and calls drain(first token) when the warp's own part is ready.
  template <class Drain>
  FP8MOE_DEVICE void stage(const uint32_t (&pairs)[kValues / 2], Shared& shared, Drain drain) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      __syncwarp();
#pragma unroll
      for (int vector = 0; vector < kColumns / kLaneValues; vector += 4) {
        const uint32_t* first = pairs + 2 * vector + half;
        ptx::store_matrices(ptx::shared_address(&shared.staging[warp()].at(lane() % 8, vector + lane() / 8)), first[0],
                            first[2], first[4], first[6]);
      }
      __syncwarp();
      drain(16 * warp() + half * kDrainRows);
    }
  }
};

using WideTile = TokenRowsTile<kPanelRows>;
using HalfPanelTile = TokenRowsTile<kPanelRows / 2>;  // whose gate and up share one panel of the stage

// Up to 64 tokens as M, the same in both warpgroups. Each takes every other 8 weight rows, so that one wgmma spans both
// panels and a thread has a gate with its up. Swap-AB would wait for shared memory, from which it reads a third more.
struct HalfWideTile : Fragment {
  static constexpr int kValues = kPanelRows / 4;
  static constexpr bool kTakesTurns = true;
  static constexpr bool kStreamsOutput = false;

  FP8MOE_DEVICE int first_token() const { return 16 * (warp() % 4); }  // of the warp
  FP8MOE_DEVICE int token(int value) const { return m_index(value) % kMmaRows; }
  FP8MOE_DEVICE int column(int value) const { return n_index(value) + 8 * (value / 4 + warpgroup); }

  template <bool kAccumulate>
  FP8MOE_DEVICE void multiply(float (&products)[kPanels * kValues], const Operands& operands, int /*panel*/,
                              int step) const {
    ptx::wgmma_e4m3<kAccumulate>(products, operands.tokens(0, step),
                                 ptx::every_other_group(operands.weights(0, 8 * warpgroup, step)));
  }

  // Here, and with swap-AB, the warps write each other's staging areas.
  template <class Drain>
  FP8MOE_DEVICE void stage(const uint32_t (&pairs)[kValues / 2], Shared& shared, Drain drain) const {
    Staging& staging = shared.staging[first_token() / kDrainRows + lane() / 8 % 2];
    ConsumerBarrier::sync();
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 4) {
      ptx::store_matrices(ptx::shared_address(&staging.at(lane() % 8, i + lane() / 16 * 2 + warpgroup)), pairs[i],
                          pairs[i + 1], pairs[i + 2], pairs[i + 3]);
    }
    ConsumerBarrier::sync();
    drain(warp() * kDrainRows);
  }
};

// Weights as M and up to kTokens tokens as N, so that an expert with few rows pays only for those.
template <int kTokens>
struct SwapAbTile : Fragment {
  static_assert(kTokens <= kSwapAbRows && kSwapAbRows <= kConsumerWarps * kDrainRows);
  static constexpr int kValues = kTokens / 2;
  static constexpr bool kTakesTurns = false;
  static constexpr bool kStreamsOutput = false;

  FP8MOE_DEVICE int token(int value) const { return n_index(value); }
  FP8MOE_DEVICE int column(int value) const { return m_index(value); }

  template <bool kAccumulate>
  FP8MOE_DEVICE void multiply(float (&product)[kValues], const Operands& operands, int panel, int step) const {
    ptx::wgmma_e4m3<kAccumulate>(product, operands.weights(panel, kMmaRows * warpgroup, step),
                                 operands.tokens(0, step));
  }

  template <class Drain>
  FP8MOE_DEVICE void stage(const uint32_t (&pairs)[kValues / 2], Shared& shared, Drain drain) const {
    ConsumerBarrier::sync();
#pragma unroll
    for (int owner = 0; owner < kTokens / kDrainRows; ++owner) {
      ptx::store_matrices_transposed(&shared.staging[owner].at(lane() % 8, 2 * warp() + lane() / 8 % 2),
                                     pairs[2 * owner], pairs[2 * owner + 1]);
    }
    ConsumerBarrier::sync();
    drain(warp() * kDrainRows);
  }
};

template <class Tile, int kCount = kPanels>
using Accumulators = float[kCount][Tile::kValues];

}  // namespace fp8moe::sm90::w8a8
