// The few pairs of a small batch, grouped by expert. Every CTA works this out for itself.
#pragma once

#include "common/routing.cuh"
#include "sm90/common/small_batch/schedule.h"

namespace fp8moe::sm90::small_batch {

struct Member {
  int pair;  // -1 for a token that is not in the expert group
  float weight;
};

// An expert group is the tokens that chose one expert, so a token keeps its own column of every product. A pair that
// repeats an id of its token is a group by itself. Groups are in the order of their first pairs.
struct ExpertGroups {
  alignas(16) Member members[kMaxPairs][kMaxTokens];
  int experts[kMaxPairs];
  int count;

  // For one warp, with a lane for each pair.
  FP8MOE_DEVICE void form(const Pairs& params) {
    const uint32_t pair = threadIdx.x % 32, token = pair / params.top_k, first_of_token = token * params.top_k.value();
    int expert = -1;
    float weight = 1.0f;
    if (pair < params.routing.pairs) {
      expert = expert_of_pair(params.routing, pair);
      if (params.router_weights.data) weight = load_float<From::kL2>(params.router_weights, pair);
    }
#pragma unroll
    for (int expert_group = 0; expert_group < kMaxPairs; expert_group += 32 / kMaxTokens)
      members[expert_group + pair / kMaxTokens][pair % kMaxTokens].pair = -1;
    __syncwarp();

    const uint32_t alike = __match_any_sync(~0u, expert);
    const bool is_repeat = first_of_token + __ffs(alike >> first_of_token) - 1 < pair;
    const uint32_t leader = is_repeat ? pair : __ffs(alike) - 1;
    const uint32_t leaders = __ballot_sync(~0u, expert >= 0 && leader == pair);
    if (pair == 0) count = __popc(leaders);
    if (expert < 0) return;
    const int expert_group = __popc(leaders & ((1u << leader) - 1));
    if (leader == pair) experts[expert_group] = expert;
    members[expert_group][token] = {int(pair), weight};
  }
};

}  // namespace fp8moe::sm90::small_batch
