// A layer kernel's warps, and the two pipelines through which they pass data: slots for items, and stages for blocks of
// K.
#pragma once

#include "ptx/barrier.cuh"
#include "sm90/common/arguments.h"

namespace fp8moe::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
constexpr int kConsumerWarps = kConsumerThreads / 32;
constexpr int kTokenThreads = 64;
constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;

constexpr int kSlots = 4;

using ConsumerBarrier = ptx::NamedBarrier<1, kConsumerThreads>;

// One item of work, with what its epilogue needs. The tables arrive with the item's first stage.
struct Slot {
  Work work;
  int has_results;     // a spare item has none, and of a split tile's items only the last to finish
  int first_scale;     // a bulk copy of the tokens' scales starts at a whole vector
  int borrowed_stage;  // if it borrows one
  alignas(16) float row_scale[kTileColumns];
  float bias[kTileColumns];
};

template <int kStages>
struct Pipelines {
  Slot slots[kSlots];
  ptx::Mbarrier stage_full[kStages], stage_empty[kStages];
  ptx::Mbarrier slot_full[kSlots], slot_done[kSlots], slot_empty[kSlots];
  ptx::Mbarrier mail_landed[2];  // from the pair's other CTA
  int mail[2];

  // Every consumer thread arrives, not one for each warp: it costs next to nothing, and racecheck can follow it.
  FP8MOE_DEVICE void init_stage(int stage) {
    stage_full[stage].init(1 + kTokenThreads);
    stage_empty[stage].init(kConsumerThreads);
  }

  FP8MOE_DEVICE void init_barriers() {
    for (int i = 0; i < kStages; ++i) init_stage(i);
    for (int i = 0; i < kSlots; ++i) {
      slot_full[i].init(1);
      slot_done[i].init(kConsumerThreads);
      slot_empty[i].init(1);
    }
    for (ptx::Mbarrier& landed : mail_landed) landed.init(1);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
};

// A warp's place in a pipeline, like CUTLASS's PipelineState. A lap is one phase of the barriers.
template <int kLength>
struct Cursor {
  static_assert((kLength & (kLength - 1)) == 0, "the count must wrap cleanly");

  uint32_t count = 0;

  FP8MOE_DEVICE uint32_t index() const { return count % kLength; }
  FP8MOE_DEVICE uint32_t length() const { return kLength; }
  FP8MOE_DEVICE void advance() { ++count; }
  FP8MOE_DEVICE void wait_this_lap(ptx::Mbarrier (&barriers)[kLength]) const {
    barriers[index()].wait(count / kLength & 1);
  }
  FP8MOE_DEVICE void wait_last_lap(ptx::Mbarrier (&barriers)[kLength]) const {
    barriers[index()].wait(~(count / kLength) & 1);
  }
};

// A Cursor for a pipeline whose length the host chooses.
struct StageCursor {
  uint32_t stages;
  uint32_t at = 0;
  uint32_t parity = 0;

  FP8MOE_DEVICE explicit StageCursor(uint32_t length) : stages(length) {}

  FP8MOE_DEVICE uint32_t index() const { return at; }
  FP8MOE_DEVICE uint32_t length() const { return stages; }

  FP8MOE_DEVICE void advance() {
    if (++at == stages) at = 0, parity ^= 1;
  }

  // By at most a lap.
  FP8MOE_DEVICE void skip(uint32_t count) {
    if ((at += count) >= stages) at -= stages, parity ^= 1;
  }

  FP8MOE_DEVICE void wait_this_lap(ptx::Mbarrier* barriers) const { barriers[at].wait(parity); }
  FP8MOE_DEVICE void wait_last_lap(ptx::Mbarrier* barriers) const { barriers[at].wait(parity ^ 1); }
};

// A warp initializes barriers one at a time, even in different lanes, so here the consumer warps share out the stages.
FP8MOE_DEVICE void init_stages(int stages, int warp, auto init_stage) {
  if (warp >= kConsumerWarps || !ptx::elect_one()) return;
#pragma unroll 1
  for (int stage = warp; stage < stages; stage += kConsumerWarps) init_stage(stage);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

// Tells the compiler that all lanes agree, so that it can use uniform registers and branches. ptxas keeps wgmma's
// descriptors in those only while it can prove that the warp is converged. BRA.DIV in the SASS, or many R2UR before a
// wgmma, shows that it cannot.
FP8MOE_DEVICE int warp_uniform(int value) { return __shfl_sync(~0u, value, 0); }

}  // namespace fp8moe::sm90
