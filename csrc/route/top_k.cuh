// Chooses the experts with the largest keys: best first, and the lower id first among equals.
#pragma once

#include "route/tile.cuh"

namespace fp8moe::route {

// A lane's run of consecutive experts, sorted once so that each round of the selection looks only at its front.
template <int kValues>
class Queue {
 public:
  FP8MOE_DEVICE explicit Queue(const Key* run) {
    uint32_t places[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      keys_[i] = run[i];
      places[i] = i;
    }
    // Exchanging only neighbours keeps equal keys in order.
#pragma unroll
    for (int pass = 0; pass < kValues; ++pass) {
#pragma unroll
      for (int i = pass % 2; i + 1 < kValues; i += 2) {
        const Key left = keys_[i], right = keys_[i + 1];
        const uint32_t left_place = places[i], right_place = places[i + 1];
        keys_[i] = max(left, right);
        keys_[i + 1] = min(left, right);
        places[i] = right > left ? right_place : left_place;
        places[i + 1] = right > left ? left_place : right_place;
      }
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) places_ += places[i] << kPlaceBits * i;
  }

  FP8MOE_DEVICE Key front() const { return keys_[0]; }
  FP8MOE_DEVICE int place_of_front() const { return places_ % (1 << kPlaceBits); }

  FP8MOE_DEVICE void pop_if(bool condition) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) keys_[i] = !condition ? keys_[i] : i + 1 < kValues ? keys_[i + 1] : kExcluded;
    places_ >>= condition ? kPlaceBits : 0;
  }

 private:
  static constexpr int kPlaceBits = 4;
  static_assert(kValues * kPlaceBits <= 32);

  Key keys_[kValues];
  uint32_t places_ = 0;  // where in the run each key was
};

// Leaves the ids in shared.chosen. Each warp finds its own best `top_k`, and several warps then rank those finalists.
template <class Tile>
FP8MOE_DEVICE void choose_top_k(typename Tile::Shared& shared, int top_k) {
  constexpr bool kHasFinal = Tile::kWarps > 1;
  const int first_expert = threadIdx.x * Tile::kValues, first_slot = kHasFinal ? threadIdx.x / 32 * top_k : 0;
  const uint32_t lower_lanes = (1u << threadIdx.x % 32) - 1;
  Queue<Tile::kValues> queue(shared.keys + first_expert);
#pragma unroll 1
  for (int slot = first_slot; slot < first_slot + top_k; ++slot) {
    const Key best = __reduce_max_sync(~0u, queue.front());
    const bool has_best = queue.front() == best;
    const bool wins = has_best & ((__ballot_sync(~0u, has_best) & lower_lanes) == 0);
    if (wins) (kHasFinal ? shared.finalists : shared.chosen)[slot] = first_expert + queue.place_of_front();
    if (wins && kHasFinal) shared.finalist_keys[slot] = best;
    queue.pop_if(wins);
  }
  __syncthreads();
  if constexpr (kHasFinal) {
    if (const int finalists = Tile::kWarps * top_k; threadIdx.x < finalists) {
      const int rank = rank_of(shared.finalist_keys, finalists, threadIdx.x);
      if (rank < top_k) shared.chosen[rank] = shared.finalists[threadIdx.x];
    }
    __syncthreads();
  }
}

}  // namespace fp8moe::route
