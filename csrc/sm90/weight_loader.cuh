// The warp that draws the work and streams its weights with TMA.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "sm90/pipeline.cuh"

namespace fp8moe::sm90 {

// The other CTA of a pair.
class Partner {
 public:
  // Returns when the other's weight loader has come as far, with the value that it passed.
  FP8MOE_DEVICE int meet(int value, Shared& shared) {
    const int box = meetings_.index();
    if (ptx::elect_one()) {
      shared.mail_landed[box].arrive_expecting(sizeof(int));
      ptx::send(1 - ptx::cluster_rank(), &shared.mail[box], value, shared.mail_landed[box]);
    }
    meetings_.wait_this_lap(shared.mail_landed);
    meetings_.advance();
    return shared.mail[box];
  }

 private:
  Cursor<2> meetings_;
};

// The loads of one item's weights.
template <bool kFine>
class WeightStream {
 public:
  FP8MOE_DEVICE WeightStream(const Weights& weights, const Work& work)
      : weights_(weights),
        tile_(int64_t{work.expert} * weights.layout.tiles() + work.column_tile),
        policy_(ptx::l2_policy(!work.shares_weights)) {
    const WeightLayout& layout = weights.layout;
    scales_ = weights.block_scale + (tile_ * layout.matrix.k_blocks() + work.k_begin) * kBlockScales;
#pragma unroll
    for (int half = 0; half < kPanels; ++half) {
      panels_[half] = weights.data + layout.block_offset(work.expert, work.column_tile, half, work.k_begin);
      rows_[half] = layout.matrix.panel_rows(layout.panel(work.column_tile, half));
    }
  }

  FP8MOE_DEVICE void load_tables(Slot& slot, ptx::Mbarrier& full) const {
    constexpr int kBytes = sizeof(slot.bias);
    const int64_t first = tile_ * kTileColumns;
    if (ptx::elect_one()) {
      full.expect((weights_.row_scale ? kBytes : 0) + (weights_.bias ? kBytes : 0));
      if (weights_.row_scale) ptx::copy_bulk(slot.row_scale, weights_.row_scale + first, kBytes, full, policy_);
      if (weights_.bias) ptx::copy_bulk(slot.bias, weights_.bias + first, kBytes, full, policy_);
    }
  }

  FP8MOE_DEVICE void load_block(int block, bool multicasts, Stage& stage, StageScales& scales, ptx::Mbarrier& full) {
    constexpr uint32_t kScaleBytes = kFine ? 0 : sizeof(scales.panels);
    const uint32_t row_bytes = weights_.layout.matrix.row_bytes(block);
    const uint32_t bytes[kPanels] = {rows_[0] * row_bytes, rows_[1] * row_bytes};
    if (ptx::elect_one()) {
      full.arrive_expecting(bytes[0] + bytes[1] + kScaleBytes);
#pragma unroll
      for (int half = 0; half < kPanels; ++half) {
        if (bytes[half] == 0) break;
        uint8_t* const target = stage.weights + half * kPanelRows * row_bytes;
        if (!multicasts) {
          ptx::copy_bulk(target, panels_[half], bytes[half], full, policy_);
        } else if (half == ptx::cluster_rank()) {
          ptx::copy_bulk_to_pair(target, panels_[half], bytes[half], full, policy_);
        }
      }
      if (kScaleBytes) ptx::copy_bulk(scales.panels, scales_, kScaleBytes, full, ptx::l2_policy(false));
    }
    panels_[0] += bytes[0], panels_[1] += bytes[1], scales_ += kBlockScales;
  }

 private:
  const Weights& weights_;
  int64_t tile_;
  uint64_t policy_;
  const float* scales_;
  const uint8_t* panels_[kPanels];
  int rows_[kPanels];
};

// The fields that steer the loads, known to be the same in all lanes.
FP8MOE_DEVICE Work warp_uniform(Work work) {
  for (int* field : {&work.gemm, &work.expert, &work.column_tile, &work.k_begin, &work.k_end, &work.shares_weights,
                     &work.rows, &work.multicasts, &work.hands_over}) {
    *field = warp_uniform(*field);
  }
  return work;
}

// This warp runs ahead of the tokens, so the second GEMM's weights are loading while the first finishes. All lanes
// take part, which lets the addresses live in uniform registers.
template <bool kFine>
FP8MOE_DEVICE void load_weights(const LayerParams& params, Shared& shared) {
  constexpr int kEarlyDrawBlocks = 2;
  const int rank = warp_uniform(ptx::cluster_rank());
  bool leaves = false;
  // A CTA that does not draw gets -1.
  const auto draw = [&] {
    return ptx::take_ticket_if(threadIdx.x % 32 == 0 && rank == 0 && !leaves, params.plan.counters + kTicketCounter);
  };
  int ticket = draw();
  const Schedule schedule(params.schedule, warp_uniform(*params.plan.tile_count));
  Partner partner;
  Cursor<kStages> stage;
  for (Cursor<kSlots> slot;; slot.advance()) {
    ticket = warp_uniform(ticket);
    if (!kFine && params.schedule.cluster == 2) ticket = warp_uniform(max(ticket, partner.meet(ticket, shared)));
    leaves = schedule.is_last_of(blockIdx.x, ticket);
    const Draw when = Draw(warp_uniform(int(schedule.draw(ticket))));
    const Work work = warp_uniform(schedule.work(ticket, rank, params.plan.bands));
    slot.wait_last_lap(shared.slot_empty);
    if (ptx::elect_one()) {
      Slot& own = shared.slots[slot.index()];
      own.work = work;
      own.has_results = !work.is_spare;
      own.first_scale = work.prerequisites ? work.first_row % kVectorFloats : 0;
      own.borrowed_stage = (stage.count + work.k_end - work.k_begin) % kStages;
      shared.slot_full[slot.index()].arrive();
    }
    if (work.gemm == kGemms) return;

    WeightStream<kFine> stream(params.gemms[work.gemm].weights, work);
    const bool multicasts = !kFine && work.multicasts;
    const Cursor<kStages> first_stage = stage;
    const int draw_at = when == Draw::kEarly ? max(work.k_end - kEarlyDrawBlocks, work.k_begin) : -1;
#pragma unroll 1
    for (int block = work.k_begin; block < work.k_end; ++block, stage.advance()) {
      ptx::Mbarrier& full = shared.stage_full[stage.index()];
      if (block == draw_at) ticket = draw();
      stage.wait_last_lap(shared.stage_empty);
      if (multicasts) partner.meet(0, shared);  // its stage is free too
      if (block == work.k_begin) stream.load_tables(shared.slots[slot.index()], full);
      stream.load_block(block, multicasts, shared.stages[stage.index()], shared.scales[stage.index()], full);
    }
    if (work.borrows_stage()) {
      stage.wait_last_lap(shared.stage_empty);
      if (ptx::elect_one()) shared.stage_full[stage.index()].arrive();
      stage.advance();
    }
    if (when == Draw::kEarly) continue;

    stage.wait_last_lap(shared.stage_empty);
    if (when == Draw::kWhenFinished) slot.wait_this_lap(shared.slot_done);
    // A longer item has started already, or no stage would be free.
    if (when == Draw::kWhenStarted && stage.count - first_stage.count < kStages)
      first_stage.wait_this_lap(shared.stage_empty);
    ticket = draw();
  }
}

}  // namespace fp8moe::sm90
