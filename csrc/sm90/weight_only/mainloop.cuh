// An item's loop over K. Each warp decodes one slab into registers, as the M side of two wgmmas. Tokens are the N side
// (swap-AB), so an expert pays only for the rows that it has.
#pragma once

#include "ptx/wgmma_registers.cuh"
#include "sm90/weight_only/shared_storage.cuh"
#include "sm90/weight_only/tiles.cuh"

namespace fp8moe::sm90::weight_only {

static_assert(kWeightOnlyRows <= ptx::kMostWgmmaColumns);

constexpr int kFewTokens = 8;  // that take mma.sync, which for 16 is up to 9% slower on an H200

template <int kTokens>
FP8MOE_DEVICE void finish_products(Accumulators<kTokens>& accum) {
  ptx::wgmma_wait();
  pin_accumulators<kTokens>(accum);
}

// An item's chunks, and where a thread reads them.
template <class Decoder, int kChunks>
struct ItemChunks {
  int begin;
  int end;
  int period;
  uint32_t stage_stride;
  uint32_t chunk_stride;
  dequant::SlabOffsets first_offsets;
  uint32_t next_chunk_records;  // from the first chunk's records to the second's

  FP8MOE_DEVICE ItemChunks(const LayerParams& params, const Work& work, uint32_t thread, const Shared& shared) {
    const Gemm& gemm = params.gemms[warp_uniform(work.gemm)];
    begin = kChunks * warp_uniform(work.k_begin), end = kChunks * warp_uniform(work.k_end);
    period = gemm.weights.scale_period;
    const uint32_t half = kChunks == 1 && !dequant::kHasRecords<Decoder> ? 0 : warp_uniform(thread / kWarpgroupThreads);
    const PanelPlace place = place_of_panel<Decoder>(params, kChunks, half);
    const uint32_t slab = thread / 32 - half * kPanelSlabs;
    const uint32_t panel = ptx::shared_address(shared.bytes) + place.first;
    first_offsets = dequant::SlabOffsets::of<Decoder>(panel + slab * Decoder::kStoredBytes, thread % 32);
    stage_stride = place.stride;
    if constexpr (kChunks > 1) {
      end = min(end, gemm.order.chunks);
      chunk_stride = warp_uniform(own_panel_slabs(gemm, work, thread)) * Decoder::kStoredBytes;
    }
    if constexpr (dequant::kHasRecords<Decoder>) {
      // Two chunks begin where groups of 128 columns do.
      const uint32_t record_stride = warp_uniform(own_panel_slabs(gemm, work, thread)) * Decoder::kRecordBytes;
      first_offsets.scales = panel + kChunks * kPanelSlabs * Decoder::kStoredBytes + slab * Decoder::kRecordBytes +
                             thread % 32 / 4 * Decoder::kGroupScaleBytes;
      first_offsets.next_span = period == 1 ? record_stride : 0;
      next_chunk_records = period == 1 ? 2 * record_stride : period == 2 ? record_stride : 0;
    }
  }

  // Counted from `block`, whose step to the second chunk is that of the codes.
  FP8MOE_DEVICE dequant::SlabOffsets offsets(int i) const {
    dequant::SlabOffsets own = first_offsets;
    if (dequant::kHasRecords<Decoder> && i > 0) own.scales += next_chunk_records - chunk_stride;
    return own;
  }

  FP8MOE_DEVICE uint32_t block(const StageCursor& stage, int i) const {
    return stage.index() * stage_stride + (i > 0 ? i * chunk_stride : 0);
  }
};

// A warpgroup decodes a chunk while the other multiplies. Float scales may change in the middle, so they take half a
// chunk at a time. No wgmma is in flight across the loop's back edge: ptxas would hold its registers from the start of
// the kernel. Short of registers it waits for each wgmma, and says so only under -Xptxas -v.
template <class Decoder, class Occupancy, Scalar kType, int kTokens, int kChunks>
  requires(kTokens > kFewTokens)
FP8MOE_DEVICE void mainloop(const LayerParams& params, const Work& work, uint32_t thread, StageCursor& stage,
                            Shared& shared, Accumulators<kTokens>& accum) {
  constexpr int kBatch = kHasUnits<Decoder> ? dequant::kSteps / 2 : dequant::kSteps;
  const ItemChunks<Decoder, kChunks> chunks(params, work, thread, shared);
  const bool is_gathered = !params.reads_intermediate(warp_uniform(work.gemm));

  dequant::PackedSlab<Decoder> slab[1];
  const auto read = [&](int in_stage, int step) {
    if (in_stage == 0 && step == 0) {
      stage.wait_this_lap(shared.stage_full);
      if (is_gathered) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // cp.async wrote what wgmma reads
    }
    slab[0].load(chunks.block(stage, in_stage), chunks.offsets(in_stage), step, starts_scales<Decoder>(step));
  };

  AccumulatorUnits<Decoder, kTokens> units;
  int chunk = chunks.begin;
  const auto start_chunk = [&](int in_stage) {
    const uint32_t tokens =
        (ptx::shared_address(shared.bytes) + tokens_of_stage(params, stage.index()) + in_stage * kShortChunkBytes) / 16;
#pragma unroll
    for (int first = 0; first < dequant::kSteps; first += kBatch) {
      uint32_t weights[kBatch * kFragments][4];
#pragma unroll
      for (int i = 0; i < kBatch * kFragments; ++i) {
        const int step = first + i / kFragments;
        if (step > 0 && i % kFragments == 0) read(in_stage, step);
        slab[0].template decode<kType>(step, i % kFragments, weights[i]);
        ptx::pin(weights[i]);
      }
      if constexpr (kHasUnits<Decoder>) {
        if (first > 0) finish_products<kTokens>(accum);  // always, as ptxas cannot follow a wait that may be skipped
        if (starts_period(chunk, first, chunks.begin, chunks.period)) units.change(slab, accum);
      }
      if (in_stage + 1 < kChunks && first + kBatch == dequant::kSteps) read(in_stage + 1, 0);
      if (kHasUnits<Decoder> || in_stage + first == 0) pin_accumulators<kTokens>(accum);
      ptx::wgmma_begin();
#pragma unroll
      for (int i = 0; i < kBatch * kFragments; ++i) {
        ptx::wgmma_half<kType, kTokens>([&](int block) { return accum[block][0][i % kFragments]; }, weights[i],
                                        ptx::matrix_descriptor(tokens + 2 * (first + i / kFragments), kChunkBytes));
      }
      if (kHasUnits<Decoder>) ptx::wgmma_commit();
    }
  };
  const auto run_stage = [&](int count) {
    ptx::Mbarrier& empty = shared.stage_empty[stage.index()];
#pragma unroll
    for (int i = 0; i < count; ++i, ++chunk) {
      if (i == Occupancy::kChunksInFlight) ptx::wgmma_commit(), finish_products<kTokens>(accum);
      start_chunk(i);
    }
    if (!kHasUnits<Decoder>) ptx::wgmma_commit();
    stage.advance();
    if (count == kChunks && chunk < chunks.end) read(0, 0);
    finish_products<kTokens>(accum);
    empty.arrive();
  };
  read(0, 0);
  if (kChunks == 1 || chunk + kChunks <= chunks.end) {
#pragma unroll 1
    do run_stage(kChunks);
    while (chunk + kChunks <= chunks.end);
  }
  if (kChunks > 1 && chunk < chunks.end) run_stage(1);
  if constexpr (kHasUnits<Decoder>) units.remove(accum);
}

template <class Decoder, class Occupancy, Scalar kType, int kTokens, int kChunks>
  requires(kTokens <= kFewTokens)
FP8MOE_DEVICE void mainloop(const LayerParams& params, const Work& work, uint32_t thread, StageCursor& stage,
                            Shared& shared, Accumulators<kTokens>& accum) {
  using Operands = Chunk<Decoder, kTokens>;
  const ItemChunks<Decoder, kChunks> chunks(params, work, thread, shared);
  const uint32_t token_row = ptx::shared_address(shared.bytes) + Operands::token_offset(thread % 32);
  const auto read = [&](int i) {
    return Operands(chunks.block(stage, i), chunks.offsets(i),
                    token_row + tokens_of_stage(params, stage.index()) + i * kShortChunkBytes);
  };
  AccumulatorUnits<Decoder, kTokens> units;
  // A stage is released on the next trip, when its reads have been used. An arrival does not wait for them, and TMA
  // could overtake them.
  uint32_t before = 0;
  int chunk = chunks.begin;
  const auto run_stage = [&](int count) {
    if (chunk > chunks.begin) shared.stage_empty[before].arrive();
    stage.wait_this_lap(shared.stage_full);
#pragma unroll
    for (int i = 0; i < count; ++i, ++chunk)
      read(i).template multiply<kType>(chunk, chunks.begin, chunks.period, units, accum);
    before = stage.index();
    stage.advance();
  };
  if (kChunks == 1 || chunk + kChunks <= chunks.end) {
#pragma unroll 1
    do run_stage(kChunks);
    while (chunk + kChunks <= chunks.end);
  }
  if (kChunks > 1 && chunk < chunks.end) run_stage(1);
  shared.stage_empty[before].arrive();
  if constexpr (kHasUnits<Decoder>) units.remove(accum);
}

}  // namespace fp8moe::sm90::weight_only
