// The order of K within a block of 128, and of a tile's token scales.
//
// A span is the 32 columns that share an MX scale, and a block has four. Each lane of a quad takes one whole span, so
// that it needs one table for each row and block, where the natural order would take four. A step of wgmma thus has a
// word of each span, and the tokens are stored to match.
#pragma once

#include "sm90/common/slabs/arguments.h"

namespace fp8moe::sm90::w4a8 {

using namespace slabs;
using Codes = dequant::IndexedE2m1;

constexpr int kBlockK = kGroup;
constexpr int kBlockChunks = kBlockK / kChunk;
constexpr int kStepK = 32;  // of one wgmma
constexpr int kSteps = kBlockK / kStepK;

// Which of a span's four words a step takes. They differ so that a quad's loads meet no bank twice.
FP8MOE_HOST_DEVICE constexpr uint32_t word_of_step(uint32_t step, uint32_t span) {
  return step ^ (span % 2 * 2 + span / 2);
}

// Where a token's row has the four codes that meet one half of a span's word.
FP8MOE_HOST_DEVICE constexpr uint32_t token_offset(uint32_t step, uint32_t span, uint32_t half) {
  return step * kStepK + half * (kStepK / 2) + span * sizeof(uint32_t);
}

// Where a tile has a token's scale. A lane's four of each 16 tokens are one vector. The vectors lie as the lanes' first
// words do, so that a lane needs no register for their address.
FP8MOE_HOST_DEVICE constexpr uint32_t scale_index(uint32_t token) {
  return token / 16 * 16 + word_of_step(0, token % 8 / 2) * 4 + token / 8 % 2 * 2 + token % 2;
}

}  // namespace fp8moe::sm90::w4a8
