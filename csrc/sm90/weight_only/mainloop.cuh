// An item's loop over K. Each warp decodes one slab into registers, as the M side of two wgmmas. Tokens are the N side
// (swap-AB), so an expert pays only for the rows that it has.
#pragma once

#include "ptx/wgmma_half.cuh"
#include "sm90/weight_only/shared_storage.cuh"
#include "sm90/weight_only/tiles.cuh"

namespace fp8moe::sm90::weight_only {

static_assert(kWeightOnlyRows <= ptx::kMostHalfColumns && kTileSlabs == kConsumerWarps);

constexpr int kFewTokens = 16;  // that take mma.sync, which for 32 gains at most 1% on an H100

template <int kTokens>
FP8MOE_DEVICE void pin_accumulators(Accumulators<kTokens>& accum) {
#pragma unroll
  for (int i = 0; i < kTokens / kTokenBlock * kFragments; ++i) ptx::pin(accum[i / kFragments][0][i % kFragments]);
}

template <int kTokens>
FP8MOE_DEVICE void finish_products(Accumulators<kTokens>& accum) {
  ptx::wgmma_wait();
  pin_accumulators<kTokens>(accum);
}

// A warpgroup decodes a chunk while the other multiplies. Float scales may change in the middle, so they take half a
// chunk at a time. No wgmma is in flight across the loop's back edge: ptxas would hold its registers from the start of
// the kernel. Short of registers it waits for each wgmma, and says so only under -Xptxas -v.
template <class Decoder, Scalar kType, int kTokens>
  requires(kTokens > kFewTokens)
FP8MOE_DEVICE void mainloop(const LayerParams& params, const Work& work, uint32_t thread, StageCursor& stage,
                            Shared& shared, Accumulators<kTokens>& accum) {
  constexpr int kBatch = kHasUnits<Decoder> ? dequant::kSteps / 2 : dequant::kSteps;
  const uint32_t start = ptx::shared_address(shared.bytes);
  const auto offsets = dequant::SlabOffsets::of<Decoder>(start + thread / 32 * Decoder::kBlockBytes, thread % 32);
  const int k_begin = warp_uniform(work.k_begin), k_end = warp_uniform(work.k_end);
  const int gemm = warp_uniform(work.gemm), period = params.gemms[gemm].weights.scale_period;
  const bool is_gathered = !params.reads_intermediate(gemm);

  dequant::PackedSlab<Decoder> slab[1];
  const auto read = [&](int step) {
    if (step == 0) {
      stage.wait_this_lap(shared.stage_full);
      if (is_gathered) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // cp.async wrote what wgmma reads
    }
    slab[0].load(weights_of_stage<Decoder>(params, stage.index()), offsets, step, starts_scales<Decoder>(step));
  };

  AccumulatorUnits<Decoder, kTokens> units;
  read(0);
  int chunk = k_begin;
#pragma unroll 1
  do {
    const uint32_t tokens = (start + tokens_of_stage(params, stage.index())) / 16;
    ptx::Mbarrier& empty = shared.stage_empty[stage.index()];
#pragma unroll
    for (int first = 0; first < dequant::kSteps; first += kBatch) {
      uint32_t weights[kBatch * kFragments][4];
#pragma unroll
      for (int i = 0; i < kBatch * kFragments; ++i) {
        const int step = first + i / kFragments;
        if (step > 0 && i % kFragments == 0) read(step);
        slab[0].template decode<kType>(step, i % kFragments, weights[i]);
        ptx::pin(weights[i]);
      }
      if constexpr (kHasUnits<Decoder>) {
        if (first > 0) finish_products<kTokens>(accum);  // always, as ptxas cannot follow a wait that may be skipped
        if (starts_period(chunk, first, k_begin, period)) units.change(slab, accum);
      }
      pin_accumulators<kTokens>(accum);
      ptx::wgmma_begin();
#pragma unroll
      for (int i = 0; i < kBatch * kFragments; ++i) {
        ptx::wgmma_half<kType, kTokens>([&](int block) { return accum[block][0][i % kFragments]; }, weights[i],
                                        ptx::matrix_descriptor(tokens + 2 * (first + i / kFragments), kChunkBytes));
      }
      ptx::wgmma_commit();
    }
    stage.advance();
    if (++chunk < k_end) read(0);
    finish_products<kTokens>(accum);
    empty.arrive();
  } while (chunk < k_end);
  if constexpr (kHasUnits<Decoder>) units.remove(accum);
}

template <class Decoder, Scalar kType, int kTokens>
  requires(kTokens <= kFewTokens)
FP8MOE_DEVICE void mainloop(const LayerParams& params, const Work& work, uint32_t thread, StageCursor& stage,
                            Shared& shared, Accumulators<kTokens>& accum) {
  using Operands = Chunk<Decoder, kTokens>;
  const uint32_t start = ptx::shared_address(shared.bytes), token_row = start + Operands::token_offset(thread % 32);
  const auto offsets = dequant::SlabOffsets::of<Decoder>(start + thread / 32 * Decoder::kBlockBytes, thread % 32);
  const int k_begin = warp_uniform(work.k_begin), k_end = warp_uniform(work.k_end);
  const int period = params.gemms[warp_uniform(work.gemm)].weights.scale_period;
  AccumulatorUnits<Decoder, kTokens> units;
  // A stage is released on the next trip, when its reads have been used. An arrival does not wait for them, and TMA
  // could overtake them.
  uint32_t before = 0;
  int chunk = k_begin;
#pragma unroll 1
  do {
    if (chunk > k_begin) shared.stage_empty[before].arrive();
    stage.wait_this_lap(shared.stage_full);
    const Operands operands(weights_of_stage<Decoder>(params, stage.index()), offsets,
                            token_row + tokens_of_stage(params, stage.index()));
    before = stage.index();
    stage.advance();
    operands.template multiply<kType>(chunk, k_begin, period, units, accum);
  } while (++chunk < k_end);
  shared.stage_empty[before].arrive();
  if constexpr (kHasUnits<Decoder>) units.remove(accum);
}

// For a warpgroup whose panel lies past the matrix's last.
FP8MOE_DEVICE void skip_stages(const Work& work, StageCursor& stage, Shared& shared) {
#pragma unroll 1
  for (int chunks = warp_uniform(work.k_end - work.k_begin); chunks > 0; --chunks, stage.advance()) {
    stage.wait_this_lap(shared.stage_full);
    shared.stage_empty[stage.index()].arrive();
  }
}

}  // namespace fp8moe::sm90::weight_only
