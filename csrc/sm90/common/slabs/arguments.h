// The weights of the families that decode them in registers: dequant/'s blocks, in panels of four slabs. Each consumer
// warp takes one slab.
#pragma once

#include "dequant/arguments.h"
#include "sm90/common/arguments.h"

namespace fp8moe::sm90::slabs {

using dequant::kChunk;
using dequant::kSlabRows;

constexpr int kPanelSlabs = kPanelRows / kSlabRows;
constexpr int kTileSlabs = kPanels * kPanelSlabs;

constexpr int kTileGranule = 16;  // tiles have a multiple of this many tokens, or one token block

struct Gemm {
  dequant::Weights weights;
  dequant::BlockOrder order;
  const int* gather;          // optional: the input row that each sorted row reads
  const float* input_weight;  // optional: a factor for each sorted row
};

}  // namespace fp8moe::sm90::slabs
