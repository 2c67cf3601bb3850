// The few pairs of a small batch, grouped by expert. Every CTA works this out for itself.
#pragma once

#include "common/routing.cuh"
#include "ptx/barrier.cuh"
#include "sm90/common/small_batch/schedule.h"

namespace fp8moe::sm90::small_batch {

// Shared memory that forming the groups needs. It can lie in a pipeline that has not started.
struct GroupingScratch {
  struct alignas(4) Entry {
    uint16_t tokens;       // a bit for each that chose the expert
    uint16_t first_group;  // counted within the warp of the first of those
  };

  alignas(16) Entry entries[kMaxExperts];
  alignas(8) uint8_t warp_groups[kSeats / 32];
};

// An expert group is up to kMembers pairs of one expert, each with its own column of every product. An expert's groups
// follow each other, so that its weights are still in L2. A pair that repeats an id of its token is a group by itself,
// so a group's tokens all differ.
struct ExpertGroups {
  static constexpr int kNoPair = 255;
  static_assert(kMaxPairs <= kNoPair);

  alignas(4) uint8_t pairs[kSeats][kMembers];  // kNoPair follows the last
  float weights[kSeats];                       // of each pair
  int16_t experts[kSeats];

  // For all threads of the CTA. Returns the number of groups. `on_expert(pair, expert)` is called as soon as a pair's
  // expert is known.
  FP8MOE_DEVICE int form(const Pairs& params, GroupingScratch& scratch, auto on_expert) {
    if (__builtin_expect(params.tokens > kMembers || params.routing.pairs > 32, false))
      return form_in_seats(params, scratch, on_expert);
    return form_in_one_warp(params, on_expert);
  }

 private:
  int count_;

  // The same groups with one barrier instead of four, which the smallest batches would feel. A lane has a pair.
  FP8MOE_DEVICE int form_in_one_warp(const Pairs& params, auto on_expert) {
    const uint32_t pair = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const bool has_pair = warp < 2 && pair < params.routing.pairs;
    const int expert = has_pair ? expert_of_pair(params.routing, pair) : -1;
    if (warp == 0) {
      const bool has_weight = has_pair && params.router_weights.data;
      const float weight = has_weight ? load_float<From::kL2>(params.router_weights, pair) : 1.0f;
      reinterpret_cast<uint32_t&>(pairs[pair]) = ~0u;
      const uint32_t lower_lanes = (1u << pair) - 1, alike = __match_any_sync(~0u, expert);
      const bool is_repeat = (alike & lower_lanes) >> (pair / params.top_k * params.top_k.value());
      const uint32_t repeats = __ballot_sync(~0u, is_repeat), members = is_repeat ? 1u << pair : alike & ~repeats;
      const uint32_t leader = __ffs(members) - 1, leaders = __ballot_sync(~0u, expert >= 0 && leader == pair);
      const uint32_t group = __popc(leaders & ((1u << leader) - 1));
      __syncwarp();
      if (expert >= 0) pairs[group][__popc(members & lower_lanes)] = pair;
      if (expert >= 0 && leader == pair) experts[group] = expert;
      if (pair == 0) count_ = __popc(leaders);
      weights[pair] = weight;
    } else if (expert >= 0) {
      on_expert(pair, expert);
    }
    __syncthreads();
    return __shfl_sync(~0u, count_, 0);
  }

  // The first kSeats threads can each have a pair.
  FP8MOE_DEVICE int form_in_seats(const Pairs& params, GroupingScratch& scratch, auto on_expert) {
    const uint32_t seat = threadIdx.x, lane = seat % 32, token = seat >> params.log2_seats;
    const uint32_t slot = seat - (token << params.log2_seats), pair = token * params.top_k.value() + slot;
    const bool has_pair = token < params.tokens && slot < params.top_k.value();
    int64_t id = -1;
    float weight = 1.0f;
    if (has_pair) {
      id = load_integer<From::kL2>(params.routing.ids, pair);
      if (params.router_weights.data) weight = load_float<From::kL2>(params.router_weights, pair);
    }
    if (seat < kSeats) reinterpret_cast<uint32_t&>(pairs[seat]) = ~0u;
#pragma unroll 1
    for (uint32_t i = seat; 4 * i < params.routing.experts; i += blockDim.x)
      reinterpret_cast<uint4*>(scratch.entries)[i] = {};
    __syncthreads();

    const int expert = local_expert<From::kL2>(params.routing, id);
    GroupingScratch::Entry& entry = scratch.entries[max(expert, 0)];
    if (expert >= 0) {
      on_expert(pair, expert);
      atomicOr(reinterpret_cast<uint32_t*>(&entry), 1u << token);
      weights[pair] = weight;
    }
    const uint32_t lower_lanes = (1u << lane) - 1;
    const bool is_repeat = (__match_any_sync(~0u, expert) & lower_lanes) >> (lane - slot);
    __syncthreads();

    const uint32_t tokens = is_repeat ? 1u << token : entry.tokens, rank = __popc(tokens & ((1u << token) - 1));
    const uint32_t own_groups = expert >= 0 && rank == 0 ? ceil_div(uint32_t(__popc(tokens)), kMembers) : 0;
    uint32_t first_group = 0;
#pragma unroll
    for (int bit = 0; 1 << bit <= kMaxTokens / kMembers; ++bit)
      first_group += __popc(__ballot_sync(~0u, own_groups >> bit & 1) & lower_lanes) << bit;
    if (own_groups && !is_repeat) entry.first_group = first_group;
    if (lane == 31 && seat < kSeats) scratch.warp_groups[seat / 32] = first_group + own_groups;
    __syncthreads();

    const uint64_t warp_groups = reinterpret_cast<const uint64_t&>(scratch.warp_groups);
    if (expert >= 0) {
      const uint32_t first_warp = ((__ffs(tokens) - 1) << params.log2_seats) / 32;
      const uint32_t group = sum_of_bytes(warp_groups & ((uint64_t{1} << 8 * first_warp) - 1)) +
                             (is_repeat ? first_group : entry.first_group) + rank / kMembers;
      pairs[group][rank % kMembers] = pair;
      if (rank % kMembers == 0) experts[group] = expert;
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // TMA may write where the scratch was
    __syncthreads();
    return __shfl_sync(~0u, sum_of_bytes(warp_groups), 0);
  }

  static FP8MOE_DEVICE uint32_t sum_of_bytes(uint64_t bytes) {
    return __dp4a(uint32_t(bytes), 0x01010101u, __dp4a(uint32_t(bytes >> 32), 0x01010101u, 0u));
  }
};

}  // namespace fp8moe::sm90::small_batch
