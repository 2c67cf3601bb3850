// The packed blocks of an item, as TMA copies.
#pragma once

#include "dequant/sums.cuh"
#include "sm90/common/drawing.cuh"
#include "sm90/weight_only/shared.cuh"

namespace fp8moe::sm90::weight_only {

template <class Decoder>
class WeightStream {
 public:
  FP8MOE_DEVICE WeightStream(const LayerParams& params, const Work& work)
      : params_(params), weights_(params.gemms[work.gemm].weights), policy_(ptx::l2_policy(!work.shares_weights)) {
    const dequant::BlockOrder& order = params.gemms[work.gemm].order;
    first_slab_ = int64_t{work.expert} * order.slabs + work.column_tile * kTileSlabs;
#pragma unroll
    for (int half = 0; half < kPanels; ++half) {
      slabs_[half] = order.slabs_from(work.column_tile * kTileSlabs + half * kPanelSlabs);
      const int64_t block = (first_slab_ + half * kPanelSlabs) * order.chunks + work.k_begin * slabs_[half];
      panels_[half] = weights_.blocks + block * Decoder::kBlockBytes;
    }
  }

  FP8MOE_DEVICE void load_tables(Slot& slot, ptx::Mbarrier& full) const {
    const auto load = [&](void* target, const void* table, uint32_t slab_bytes) {
      const uint32_t bytes = (slabs_[0] + slabs_[1]) * slab_bytes;
      full.expect(bytes);
      ptx::copy_bulk(target, static_cast<const uint8_t*>(table) + first_slab_ * slab_bytes, bytes, full, policy_);
    };
    if (ptx::elect_one()) {
      load(slot.row_scale, weights_.row_scale, weights_.row_scale_groups * sizeof(dequant::RowScales<Decoder>));
      if (weights_.bias) load(slot.bias, weights_.bias, kSlabRows * sizeof(float));
    }
  }

  FP8MOE_DEVICE void load_block(int /*chunk*/, bool /*multicasts*/, uint32_t stage, Shared& shared) {
    const uint32_t bytes[kPanels] = {slabs_[0] * Decoder::kBlockBytes, slabs_[1] * Decoder::kBlockBytes};
    uint8_t* const target = shared.bytes + weights_of_stage<Decoder>(params_, stage);
    ptx::Mbarrier& full = shared.stage_full[stage];
    if (ptx::elect_one()) {
      full.arrive_expecting(bytes[0] + bytes[1]);
      ptx::copy_bulk(target, panels_[0], bytes[0], full, policy_);
      if (bytes[1]) ptx::copy_bulk(target + bytes[0], panels_[1], bytes[1], full, policy_);
    }
    panels_[0] += bytes[0], panels_[1] += bytes[1];
  }

 private:
  const LayerParams& params_;
  const dequant::Weights& weights_;
  uint64_t policy_;
  int64_t first_slab_;  // among all experts'
  const uint8_t* panels_[kPanels];
  uint32_t slabs_[kPanels];
};

template <class Decoder>
FP8MOE_DEVICE void load_weights(const LayerParams& params, Shared& shared) {
  int* const tickets = params.plan.counters + kTicketCounter + (params.schedule.gemms[0].column_tiles == 0);
  draw_and_load<Tiling, false>(params, tickets, StageCursor(params.stages), shared,
                               [&](const Work& work) { return WeightStream<Decoder>(params, work); });
}

}  // namespace fp8moe::sm90::weight_only
