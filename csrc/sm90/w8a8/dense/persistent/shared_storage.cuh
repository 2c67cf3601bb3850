// The persistent dense kernel's shared memory.
#pragma once

#include "sm90/common/pipeline.cuh"
#include "sm90/w8a8/dense/persistent/arguments.h"

namespace fp8moe::sm90::w8a8::persistent {

constexpr int kProducerWarps = 2;
constexpr int kStoreWarps = 2;

struct alignas(16) StageScales {
  float panels[2][kBlockScales];  // a tile may span two entries of the table
  float tokens[kWideRows];
};

// What the epilogue does to a column's sums.
struct ColumnTerms {
  float scale;
  float bias;
};

template <int kColumns>
struct Shared {
  static constexpr int kResultBytes = 2 * kColumns + kVectorBytes;  // the padding spreads a column over the banks
  // As many as fit beside the results. Six rows more leave room for a stage's scales and barriers.
  static constexpr int kStages = (224 * 1024 - kWideRows * kResultBytes) / ((kColumns + kWideRows + 6) * kBlockK);

  struct alignas(1024) Stage {
    uint8_t weights[kColumns * kBlockK];
    uint8_t tokens[kWideRows * kBlockK];
  };

  Stage stages[kStages];
  uint8_t results[kWideRows][kResultBytes];
  StageScales scales[kStages];
  alignas(16) ColumnTerms terms[kColumns];
  ptx::Mbarrier full[kStages], empty[kStages];
  ptx::Mbarrier results_full, results_empty;

  FP8MOE_DEVICE void init_stage(int stage) {
    full[stage].init(kProducerWarps);
    empty[stage].init(kConsumerThreads + kConsumerWarps);  // the other CTA's warps, since its loads land here too
    if (stage == 0) results_full.init(kConsumerThreads), results_empty.init(32 * kStoreWarps);
  }
};

// Visits this CTA's tiles in order.
FP8MOE_DEVICE void for_each_tile(const Shape& shape, auto visit) {
#pragma unroll 1
  for (uint32_t item = blockIdx.x / 2; item < shape.items; item += shape.pairs)
    visit(shape.place(item, blockIdx.x % 2));
}

}  // namespace fp8moe::sm90::w8a8::persistent
