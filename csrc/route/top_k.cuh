// Chooses a token's experts. First the groups are scored, and the experts of all but the best excluded. Then the
// largest keys are taken: best first, and the lower id first among equals.
#pragma once

#include "route/arguments.h"
#include "route/tile.cuh"

namespace fp8moe::route {

// A thread group of 2^bits lanes takes a group of experts, and each lane `share` consecutive ones of them.
struct ThreadGroups {
  int bits = 0;
  int share;

  // The largest thread groups with which the CTA takes every group of experts at once.
  ThreadGroups(const Groups& groups, int threads) {
    while (bits < 5 && groups.count << (bits + 1) <= threads) ++bits;
    share = ceil_div(groups.size, 1 << bits);
  }
};

struct TopTwo {
  Key best = kMasked;
  Key second = kMasked;

  FP8MOE_DEVICE void add(Key key) {
    second = max(second, min(best, key));
    best = max(best, key);
  }

  FP8MOE_DEVICE void add_run(const Key* run, int count) {
#pragma unroll 1
    for (; count > 0; count -= kKeyBatch, run += kKeyBatch) {
#pragma unroll
      for (int i = 0; i < kKeyBatch; ++i) {
        const Key key = run[i];
        add(i < count ? key : kMasked);
      }
    }
  }

  FP8MOE_DEVICE void merge_over_lanes(int lanes) {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const Key other_best = __shfl_xor_sync(~0u, best, distance);
      second = max(second, __shfl_xor_sync(~0u, second, distance));
      add(other_best);
    }
  }

  // A masked expert adds nothing, so that it does not drag down a live one beside it.
  template <class ScoreOfKey>
  FP8MOE_DEVICE Key sum(ScoreOfKey score_of) const {
    const float best_score = score_of(best), second_score = score_of(second);
    const Key total = key_of(__fadd_rn(best_score, second == kMasked ? 0.0f : second_score));
    return best == kMasked ? kMasked : total;
  }
};

FP8MOE_DEVICE void exclude_run(Key* run, int count) {
#pragma unroll 1
  for (; count > 0; count -= kKeyBatch, run += kKeyBatch) {
#pragma unroll
    for (int i = 0; i < kKeyBatch; ++i) {
      if (i < count) run[i] = kExcluded;
    }
  }
}

template <class Tile, class ScoreOfKey>
FP8MOE_DEVICE void keep_best_groups(typename Tile::Shared& shared, const Groups& groups,
                                    const ThreadGroups& thread_groups, ScoreOfKey score_of) {
  const int lanes = 1 << thread_groups.bits, thread_group_count = Tile::kThreads >> thread_groups.bits,
            own_thread_group = threadIdx.x >> thread_groups.bits;
  const int run_start = (threadIdx.x & (lanes - 1)) * thread_groups.share,
            run_count = min(thread_groups.share, groups.size - run_start);
#pragma unroll 1
  for (int first = 0; first < groups.count; first += thread_group_count) {
    const int group = first + own_thread_group;
    TopTwo top;
    top.add_run(shared.keys + (group * groups.size + run_start), group < groups.count ? run_count : 0);
    top.merge_over_lanes(lanes);
    const Key key = groups.score == GroupScore::kMax ? top.best : top.sum(score_of);
    if (group < groups.count && run_start == 0) shared.group_keys[group] = key;
  }
  __syncthreads();
#pragma unroll 1
  for (int group = own_thread_group; group < groups.count; group += thread_group_count) {
    const bool is_kept = rank_of(shared.group_keys, groups.count, group) < groups.kept;
    exclude_run(shared.keys + (group * groups.size + run_start), is_kept ? 0 : run_count);
  }
  __syncthreads();
}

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
