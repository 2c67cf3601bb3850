// How many of the layer kernel's CTAs an SM holds, and what each can then do.
#pragma once

#include "sm90/weight_only/arguments.h"

namespace fp8moe::sm90::weight_only {

struct OneCta {
  static constexpr int kCtasPerSm = 1;
  static constexpr int kMostRows = kWeightOnlyRows;
  static constexpr int kRegisters = 224;  // of a consumer
  static constexpr int kJoinLoads = 16;   // in flight while a split tile is joined
  static constexpr int kChunksInFlight = 2;
};

// With few tokens, decoding 4-bit weights sets the pace. One CTA's eight warps then issue in half of the cycles, and in
// hardly any between items.
struct TwoCtas {
  static constexpr int kCtasPerSm = 2;
  static constexpr int kMostRows = kShortRows;
  static constexpr int kRegisters = 96;
  static constexpr int kJoinLoads = 8;
  static constexpr int kChunksInFlight = 1;
};

}  // namespace fp8moe::sm90::weight_only
