// An item's loop over K. Each warp decodes one slab into registers, as the M side of two wgmmas, and tokens are the N
// side. FP8 wgmma keeps only about 14 bits, so each block's products are promoted into fp32 accumulators of their own.
#pragma once

#include "ptx/wgmma_registers.cuh"
#include "sm90/common/slabs/tiles.cuh"
#include "sm90/w4a8/shared_storage.cuh"

namespace fp8moe::sm90::w4a8 {

using Fragment = uint32_t[kSteps][4];

// Where a lane has its span in the first stage. A last block of one chunk leaves half of the spans stale, and their
// tokens are zero.
struct SpanOffsets {
  uint32_t codes;
  uint32_t scales;

  FP8MOE_DEVICE SpanOffsets(uint32_t thread, int panel_slabs, const Shared& shared) {
    const uint32_t span = thread % 4;
    const uint32_t block = ptx::shared_address(shared.bytes) + thread / kWarpgroupThreads * kPanelBytes +
                           (span / 2 * panel_slabs + thread / 32 % kPanelSlabs) * Decoder::kBlockBytes;
    const dequant::PackedRow first_row{0, int(thread % 32 / 4), 0};
    codes = ptx::opaque(block + dequant::BlockCodes<Codes>::offset(first_row, span % 2 * 4 + word_of_step(0, span)));
    scales = ptx::opaque(block + Decoder::scale_offset(first_row, span % 2));
  }

  // Where the lane's first vector lies among a stage's token scales. Any stage gives the same, but naming the current
  // one keeps ptxas from holding the result in a register.
  FP8MOE_DEVICE uint32_t token_scales(uint32_t stage_offset) const {
    constexpr int kWordBytes = dequant::BlockCodes<Codes>::kLaneBytes;
    return ptx::select_bits((kSteps - 1) * kWordBytes, codes + stage_offset, 0) * (kVectorBytes / kWordBytes);
  }
};

// A lane's span of its group's rows, a fragment at a time.
class Span {
 public:
  FP8MOE_DEVICE void load_scales(const SpanOffsets& offsets, uint32_t stage_offset) {
    scales_ = __float_as_uint(ptx::load_shared_float(offsets.scales + stage_offset));
  }

  FP8MOE_DEVICE void load_fragment(const SpanOffsets& offsets, uint32_t stage_offset, int fragment,
                                   const Shared& shared) {
    using Layout = dequant::BlockCodes<Codes>;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t first = (offsets.codes + stage_offset) ^ step * Layout::kLaneBytes;
      ptx::load_shared(first + Layout::offset({0, 0, 2 * fragment}, 0), words_[step]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int byte = Decoder::scale_offset({0, 0, 2 * fragment + row}, 0) - Decoder::group_offset(0);
      const uint32_t offset = __dp4a(scales_, uint32_t{sizeof(shared.tables[0])} << 8 * byte, 0u);
      ptx::load_shared(ptx::shared_address(shared.tables) + offset, tables_[row]);
    }
  }

  FP8MOE_DEVICE void decode(Fragment& weights) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        weights[step][i] = Codes::look_up(words_[step][i % 2], i / 2, tables_[i % 2][0], tables_[i % 2][1]);
      ptx::pin(weights[step]);
    }
  }

 private:
  uint32_t scales_;
  uint32_t words_[kSteps][2];
  uint32_t tables_[2][2];
};

template <int kTokens>
FP8MOE_DEVICE void start_products(const Fragment& weights, uint32_t tokens, float (&products)[kTokens / 2]) {
  const auto product = [&](int block) { return products + 4 * block; };
  const auto operand = [&](int step) { return ptx::matrix_descriptor(tokens + step * kStepK / 16, kBlockK); };
  ptx::wgmma_begin();
  ptx::wgmma_e4m3<false, kTokens>(product, weights[0], operand(0));
#pragma unroll
  for (int step = 1; step < kSteps; ++step) ptx::wgmma_e4m3<true, kTokens>(product, weights[step], operand(step));
  ptx::wgmma_commit();
}

template <int kTokens>
FP8MOE_DEVICE void promote(const float (&products)[kTokens / 2], const uint32_t (&scales)[kTokens / 4], int fragment,
                           Accumulators<kTokens>& accum) {
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    const int v = i / 4 * 4 + i % 2 * 2 + i / 2 % 2;  // neighbours share a scale, which saves reading it again
    float& sum = accum[v / 4][0][fragment][v % 4];
    sum = fmaf(products[v], __uint_as_float(scales[v / 4 * 2 + v % 2]), sum);
  }
}

// A warp multiplies its two fragments in turn, and loads each while the one before multiplies. Shared memory is slow to
// answer then, so no load waits for another of the same turn. The tensor cores share the registers' ports with the
// other units, so every instruction here costs time, and their order decides several percent.
template <int kTokens>
FP8MOE_DEVICE void mainloop(const LayerParams& params, const Work& work, uint32_t thread, int panel_slabs,
                            StageCursor& stage, Shared& shared, Accumulators<kTokens>& accum) {
  constexpr bool kIsLargest = kTokens == kMostTileRows;
  const SpanOffsets offsets(thread, panel_slabs, shared);
  const uint32_t stride = stage_bytes(kIsLargest ? kTokens : params.schedule.tile_rows);
  const uint32_t first_tokens = ptx::shared_address(shared.bytes) + kStageWeightBytes;
  const uint32_t first_scales = ptx::shared_address(shared.token_scales);
  const uint32_t own_scales = ptx::opaque(first_scales + offsets.token_scales(0));
  const bool is_gathered = !warp_uniform(work.prerequisites) && !params.sorted_input.data;
  const auto admit_tokens = [&] {
    if (is_gathered) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // cp.async wrote what wgmma reads
  };
  int blocks_left = warp_uniform(work.k_end - work.k_begin);

  Span span;
  stage.wait_this_lap(shared.stage_full);
  admit_tokens();
  span.load_scales(offsets, stage.index() * stride);
  span.load_fragment(offsets, stage.index() * stride, 0, shared);
#pragma unroll 1
  do {
    const uint32_t index = stage.index(), tokens = (first_tokens + index * stride) / 16;
    const uint32_t address = kIsLargest ? first_scales + offsets.token_scales(index * stride) : own_scales;
    uint32_t scales[kTokens / 4];
    ptx::load_shared(address + index * sizeof(shared.token_scales[0]), scales, kTileGranule * sizeof(float));
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      Fragment weights;
      float products[kTokens / 2];
      span.decode(weights);
      start_products<kTokens>(weights, tokens, products);
      if (fragment == 1) admit_tokens();
      // At the end the last stage is read again, since a branch around the loads would hold on to the old registers.
      span.load_fragment(offsets, stage.index() * stride, 1 - fragment, shared);
      if (fragment == 0 && --blocks_left > 0) {
        stage.advance();
        stage.wait_this_lap(shared.stage_full);
      }
      ptx::wgmma_wait();
      ptx::pin(products);
      if (fragment == 0) span.load_scales(offsets, stage.index() * stride);
      promote<kTokens>(products, scales, fragment, accum);
      pin_accumulators<kTokens>(accum);
    }
    shared.stage_empty[index].arrive();
  } while (blocks_left > 0);
  stage.advance();
}

}  // namespace fp8moe::sm90::w4a8
