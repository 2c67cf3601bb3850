// Where a call on Hopper keeps its scratch.
#pragma once

#include "common/workspace.h"
#include "sm90/strategy.h"

namespace fp8moe::sm90 {

static_assert(StripRows::kStripValues == kTileColumns, "a tile of the second GEMM is one strip wide");

// What both families of kernels have.
class LayerWorkspace : public CommonWorkspace {
 public:
  int* strips_done;
  float* partials;
  HalfRows pair_hidden;  // the direct kernel's
  StripRows unsummed;

 protected:
  LayerWorkspace(const CallShape& shape, void* base)
      : CommonWorkspace(shape, base, kMinTileRows, kReadyCounters + strips_of(shape)) {
    strips_done = plan.counters + plan.counter_count - strips_of(shape);
    partials = shape.splits_k ? take<float>(kGemms * kPartialFloats) : nullptr;
  }

  void take_results(const CallShape& shape, bool weight_only) {
    pair_hidden =
        take_bf16(std::min<int64_t>(shape.rows(), direct::kMaxPairs), round_up(shape.hidden_width, kLaneValues));
    unsummed = take_unsummed(shape, weight_only);
  }

 private:
  static int strips_of(const CallShape& shape) { return ceil_div(shape.output_width, kTileColumns); }

  StripRows take_unsummed(const CallShape& shape, bool weight_only) {
    const int64_t rows = shape.routes ? shape.rows() : 0;
    const int width = round_up(shape.output_width, kLaneValues);
    if (!tiles_unsummed_rows(shape, weight_only)) return {take_bf16(rows, width)};
    uint16_t* const data = take<uint16_t>(rows * strips_of(shape) * kTileColumns);
    return {{data, kTileColumns, width, Scalar::kBf16}, rows * kTileColumns, true};
  }
};

class Workspace : public LayerWorkspace {
 public:
  Workspace(const CallShape& shape, void* base) : LayerWorkspace(shape, base) {
    const int input_width = round_up(shape.input_width, kGroup), hidden_groups = ceil_div(shape.hidden_width, kGroup);
    const int64_t tokens = shape.may_be_dense()   ? round_up(shape.tokens, kVectorFloats)
                           : shape.converts_input ? shape.tokens
                                                  : 0;
    input = {.data = take<uint8_t>(tokens * input_width),
             .scale = take<float>(tokens * (input_width / kGroup)),
             .scale_row_stride = uint32_t(input_width / kGroup),
             .scale_group_stride = 1,
             .stride = uint32_t(input_width),
             .width = input_width};
    staged = {input.data, input.scale, tokens};
    hidden.rows = round_up(shape.rows(), kVectorFloats);
    hidden.data = take<uint8_t>(hidden.rows * hidden_groups * kGroup);
    hidden.scale = take<float>(hidden.rows * hidden_groups);
    take_results(shape, false);
  }

  Fp8Rows input;
  HiddenRows staged;  // the dense kernel's tokens, in the place of `input`
  HiddenRows hidden;
};

}  // namespace fp8moe::sm90
