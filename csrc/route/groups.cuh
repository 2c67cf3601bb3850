// Scores the groups of experts, and excludes the experts of all but the best.
#pragma once

#include "route/arguments.h"
#include "route/tile.cuh"

namespace fp8moe::route {

// A team of 2^bits lanes takes a group, and each lane `share` consecutive experts of it.
struct Teams {
  int bits = 0;
  int share;

  // The largest teams with which the CTA takes every group at once.
  Teams(const Groups& groups, int threads) {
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

  FP8MOE_DEVICE void merge_over_team(int team) {
#pragma unroll 1
    for (int distance = 1; distance < team; distance *= 2) {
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
FP8MOE_DEVICE void keep_best_groups(typename Tile::Shared& shared, const Groups& groups, const Teams& teams,
                                    ScoreOfKey score_of) {
  const int team = 1 << teams.bits, team_count = Tile::kThreads >> teams.bits, own_team = threadIdx.x >> teams.bits;
  const int run_start = (threadIdx.x & (team - 1)) * teams.share, run_count = min(teams.share, groups.size - run_start);
#pragma unroll 1
  for (int first = 0; first < groups.count; first += team_count) {
    const int group = first + own_team;
    TopTwo top;
    top.add_run(shared.keys + (group * groups.size + run_start), group < groups.count ? run_count : 0);
    top.merge_over_team(team);
    const Key key = groups.score == GroupScore::kMax ? top.best : top.sum(score_of);
    if (group < groups.count && run_start == 0) shared.group_keys[group] = key;
  }
  __syncthreads();
#pragma unroll 1
  for (int group = own_team; group < groups.count; group += team_count) {
    const bool is_kept = rank_of(shared.group_keys, groups.count, group) < groups.kept;
    exclude_run(shared.keys + (group * groups.size + run_start), is_kept ? 0 : run_count);
  }
  __syncthreads();
}

}  // namespace fp8moe::route
