// The loads of one item's blocks and tables, with TMA.
#pragma once

#include "dequant/accumulators.cuh"
#include "ptx/copy.cuh"
#include "sm90/common/pipeline.cuh"
#include "sm90/common/slabs/arguments.h"

namespace fp8moe::sm90::slabs {

// Where the stages have a panel's blocks, as offsets into Shared::bytes.
struct PanelPlace {
  uint32_t first;
  uint32_t stride;

  FP8MOE_DEVICE uint32_t in(uint32_t stage) const { return first + stage * stride; }
};

// A stage holds `chunks` of each panel as they are stored, and after the room for those any records that serve them.
// Whatever the matrix lacks of them keeps stale bytes.
template <class Decoder>
class WeightStream {
 public:
  FP8MOE_DEVICE WeightStream(const Gemm& gemm, const Work& work, int chunks, PanelPlace first, PanelPlace second)
      : gemm_(gemm), policy_(ptx::l2_policy(!work.shares_weights)), chunks_(chunks), places_{first, second} {
    const dequant::BlockOrder& order = gemm.order;
    first_slab_ = int64_t{work.expert} * order.slabs + work.column_tile * kTileSlabs;
#pragma unroll
    for (int half = 0; half < kPanels; ++half) {
      slabs_[half] = order.slabs_from(work.column_tile * kTileSlabs + half * kPanelSlabs);
      const int64_t block = (first_slab_ + half * kPanelSlabs) * order.chunks + work.k_begin * chunks * slabs_[half];
      panels_[half] = gemm.weights.blocks + block * Decoder::kStoredBytes;
    }
  }

  FP8MOE_DEVICE void load_tables(Slot& slot, ptx::Mbarrier& full) const {
    const dequant::Weights& weights = gemm_.weights;
    const auto load = [&](void* target, const void* table, uint32_t slab_bytes) {
      const uint32_t bytes = (slabs_[0] + slabs_[1]) * slab_bytes;
      full.expect(bytes);
      ptx::copy_bulk(target, static_cast<const uint8_t*>(table) + first_slab_ * slab_bytes, bytes, full, policy_);
    };
    if (ptx::elect_one()) {
      load(slot.row_scale, weights.row_scale, weights.row_scale_groups * sizeof(dequant::RowScales<Decoder>));
      if (weights.bias) load(slot.bias, weights.bias, kSlabRows * sizeof(float));
    }
  }

  FP8MOE_DEVICE void load_block(int block, bool /*multicasts*/, uint32_t stage, auto& shared) {
    const uint32_t chunks = chunks_ == 1 ? 1 : min(gemm_.order.chunks - block * chunks_, chunks_);
    const uint32_t slab_bytes = chunks * Decoder::kStoredBytes;
    const uint32_t bytes[kPanels] = {slabs_[0] * slab_bytes, slabs_[1] * slab_bytes};
    ptx::Mbarrier& full = shared.stage_full[stage];
    if constexpr (dequant::kHasRecords<Decoder>) load_records(block * chunks_, chunks, stage, shared);
    if (ptx::elect_one()) {
      full.arrive_expecting(bytes[0] + bytes[1]);
      ptx::copy_bulk(shared.bytes + places_[0].in(stage), panels_[0], bytes[0], full, policy_);
      if (bytes[1]) ptx::copy_bulk(shared.bytes + places_[1].in(stage), panels_[1], bytes[1], full, policy_);
    }
    panels_[0] += bytes[0], panels_[1] += bytes[1];
  }

 private:
  FP8MOE_DEVICE void load_records(uint32_t first_chunk, uint32_t chunks, uint32_t stage, auto& shared) const {
    const dequant::Records& records = gemm_.weights.records;
    const uint32_t first = first_chunk * dequant::kChunkSpans / records.period;
    const uint32_t count = ((first_chunk + chunks) * dequant::kChunkSpans - 1) / records.period + 1 - first;
    if (!ptx::elect_one()) return;
    shared.stage_full[stage].expect(count * (slabs_[0] + slabs_[1]) * Decoder::kRecordBytes);
#pragma unroll
    for (int half = 0; half < kPanels && slabs_[half] > 0; ++half) {
      const int64_t record = (first_slab_ + half * kPanelSlabs) * records.per_slab + first * slabs_[half];
      ptx::copy_bulk(shared.bytes + places_[half].in(stage) + chunks_ * kPanelSlabs * Decoder::kStoredBytes,
                     records.data + record * Decoder::kRecordBytes, count * slabs_[half] * Decoder::kRecordBytes,
                     shared.stage_full[stage], policy_);
    }
  }

  const Gemm& gemm_;
  uint64_t policy_;
  int chunks_;
  PanelPlace places_[kPanels];
  int64_t first_slab_;  // among all experts'
  const uint8_t* panels_[kPanels];
  uint32_t slabs_[kPanels];
};

}  // namespace fp8moe::sm90::slabs
