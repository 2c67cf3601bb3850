// The FP8 dense kernel's warps and shared memory.
#pragma once

#include "sm90/common/dense/join.cuh"
#include "sm90/w8a8/dense/arguments.h"

namespace fp8moe::sm90::w8a8 {

template <int kTokens>
struct DenseShared {
  static constexpr int kMaxStages = 12;
  static constexpr int kQuantizingWarps = kTokens == kQuantizingRows ? 3 : 0;
  static constexpr int kThreads = kMathThreads + 32 * (1 + kQuantizingWarps);
  static constexpr int kCtasPerSm = kTokens <= kNarrowRows ? 2 : 1;

  struct alignas(1024) Stage {
    uint8_t weights[kPanelRows * kBlockK];
    uint8_t tokens[kTokens * kBlockK];
  };

  struct alignas(16) Scales {
    float panels[kBlockScales];
    float tokens[kTokens];
  };

  ptx::Mbarrier full[kMaxStages], empty[kMaxStages];
  Scales scales[kMaxStages];
  alignas(16) float bias[kPanelRows];
  float row_scale[kPanelRows];
  Stage stages[kMaxStages];  // a launch has only the first few, and the sums take their place at the end

  static_assert(kTokens * sizeof(TokenSums<kPanelRows>) <= kLeastStages * sizeof(Stage));
  static_assert(kQuantizingWarps <= kLeastStages, "or a warp could wait for a stage two laps ahead");

  static constexpr int bytes(int stages) { return offsetof(DenseShared, stages) + stages * sizeof(Stage); }

  static constexpr int stages_that_fit(int ctas_per_sm) {
    constexpr int kSmBytes = 228 << 10, kReservedBytes = 1 << 10;
    return std::min<int>((kSmBytes / ctas_per_sm - kReservedBytes - bytes(0)) / sizeof(Stage), kMaxStages);
  }

  static constexpr int most_bytes() { return bytes(stages_that_fit(1)); }
};

}  // namespace fp8moe::sm90::w8a8
