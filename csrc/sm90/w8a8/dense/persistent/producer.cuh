// The two warps that load each block. Of what the pair shares, each CTA loads a half for both.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "sm90/w8a8/dense/persistent/shared_storage.cuh"

namespace fp8moe::sm90::w8a8::persistent {

struct RowRange {
  int begin;
  int end;

  FP8MOE_DEVICE uint32_t size() const { return max(end - begin, 0); }
  FP8MOE_DEVICE RowRange within(int first, int count) const { return {max(begin, first), min(end, first + count)}; }

  // Of a tile with room for `count`.
  FP8MOE_DEVICE RowRange own_half(int count) const { return within(begin + blockIdx.x % 2 * (count / 2), count / 2); }
};

// One of the copies that each block of a tile takes. Narrow tiles leave little time to work addresses out.
struct BlockCopy {
  const void* source;
  int64_t step;     // to the next block's source
  uint32_t offset;  // in the target
  uint32_t bytes;

  template <bool kToPair>
  FP8MOE_DEVICE void start(void* target, ptx::Mbarrier& full, bool read_once = false) const {
    if (bytes == 0) return;
    (kToPair ? ptx::copy_bulk_to_pair : ptx::copy_bulk)(static_cast<uint8_t*>(target) + offset, source, bytes, full,
                                                        ptx::l2_policy(read_once));
  }

  FP8MOE_DEVICE void advance() { source = static_cast<const uint8_t*>(source) + step; }
};

// A stream is what one warp loads for a tile's blocks from `block` on, as long as they are equally wide.
template <bool kIsShared, int kColumns>
struct WeightStream {
  static constexpr int kOwnColumns = kIsShared ? kColumns / 2 : kColumns;

  BlockCopy pieces[ceil_div(kOwnColumns, kPanelRows) + (kTileColumns % kColumns > 0)];  // one for each panel
  uint32_t bytes;

  FP8MOE_DEVICE WeightStream(const Params& params, TilePlace place, int block) {
    const MatrixLayout& matrix = params.weights.layout.matrix;
    const RowRange all = RowRange{0, matrix.rows}.within(place.first_column, kColumns);
    const RowRange own = kIsShared ? all.own_half(kColumns) : all;
    const uint32_t row_bytes = matrix.row_bytes(block);
    bytes = all.size() * row_bytes;
    int panel = uint32_t(own.begin) / kPanelRows;
#pragma unroll
    for (BlockCopy& piece : pieces) {
      const RowRange rows = own.within(panel * kPanelRows, kPanelRows);
      piece = {params.weights.data + matrix.block_offset(panel, block) + uint32_t(rows.begin) % kPanelRows * row_bytes,
               matrix.panel_rows(panel) * kBlockK, (rows.begin - all.begin) * row_bytes, rows.size() * row_bytes};
      ++panel;
    }
  }

  FP8MOE_DEVICE void start(int stage, Shared<kColumns>& shared) const {
#pragma unroll
    for (const BlockCopy& piece : pieces)
      piece.start<kIsShared>(shared.stages[stage].weights, shared.full[stage], true);
  }
};

// The tokens, their scales, and the weights' scales.
template <bool kIsShared, int kColumns>
struct TokenStream {
  static constexpr int kEntries = kTileColumns % kColumns ? 2 : 1, kEntryBytes = kBlockScales * sizeof(float);

  BlockCopy pieces[2 + kEntries];
  uint32_t bytes;

  FP8MOE_DEVICE TokenStream(const Params& params, TilePlace place, int block) {
    const MatrixLayout& matrix = params.weights.layout.matrix;
    const IntermediateRows& staged = params.staged;
    const RowRange all = RowRange{0, params.tokens}.within(place.first_row, kWideRows);
    const RowRange own = kIsShared ? all.own_half(kWideRows) : all;
    const RowRange columns = RowRange{0, matrix.rows}.within(place.first_column, kColumns);
    pieces[0] = {staged.codes(block, own.begin), staged.rows * kBlockK, uint32_t(own.begin - all.begin) * kBlockK,
                 own.size() * kBlockK};
    pieces[1] = {staged.scales(block, all.begin), staged.rows * int{sizeof(float)}, offsetof(StageScales, tokens),
                 round_up(all.size(), kVectorFloats) * int{sizeof(float)}};
    bytes = all.size() * kBlockK + pieces[1].bytes;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      const int entry = uint32_t(columns.begin) / kTileColumns + i;
      pieces[2 + i] = {params.weights.block_scale + (int64_t{entry} * matrix.k_blocks() + block) * kBlockScales,
                       kEntryBytes, uint32_t(i * kEntryBytes),
                       columns.within(entry * kTileColumns, kTileColumns).size() ? kEntryBytes : 0u};
      bytes += pieces[2 + i].bytes;
    }
  }

  FP8MOE_DEVICE void start(int stage, Shared<kColumns>& shared) const {
    pieces[0].template start<kIsShared>(shared.stages[stage].tokens, shared.full[stage]);
#pragma unroll
    for (int i = 1; i < 2 + kEntries; ++i) pieces[i].template start<false>(&shared.scales[stage], shared.full[stage]);
  }
};

// Rows past a tile's last keep stale bytes, and reach only results that are never stored.
template <class Stream, int kColumns>
FP8MOE_DEVICE void produce(const Params& params, Shared<kColumns>& shared) {
  const MatrixLayout& matrix = params.weights.layout.matrix;
  const int blocks = matrix.k_blocks(), whole_blocks = matrix.depth / kBlockK;
  StageCursor stage(Shared<kColumns>::kStages);
  for_each_tile(params.shape, [&](TilePlace place) {
#pragma unroll 1
    for (int block = 0, end = std::max(whole_blocks, 1); block < blocks; end = blocks) {
      Stream stream(params, place, block);
#pragma unroll 1
      for (; block < end; ++block, stage.advance()) {
        stage.wait_last_lap(shared.empty);
        if (ptx::elect_one()) {
          shared.full[stage.index()].arrive_expecting(stream.bytes);
          stream.start(stage.index(), shared);
        }
#pragma unroll
        for (BlockCopy& piece : stream.pieces) piece.advance();
      }
    }
  });
  // The barriers must outlive the other CTA's arrivals.
#pragma unroll 1
  for (int i = 0; i < Shared<kColumns>::kStages; ++i, stage.advance()) stage.wait_last_lap(shared.empty);
}

template <template <bool, int> class Stream, int kColumns>
FP8MOE_DEVICE void produce(const Params& params, bool is_shared, Shared<kColumns>& shared) {
  is_shared ? produce<Stream<true, kColumns>>(params, shared) : produce<Stream<false, kColumns>>(params, shared);
}

}  // namespace fp8moe::sm90::w8a8::persistent
