// Where a call keeps its scratch. Nothing in it is read before the same call has written it.
#pragma once

#include "common/bands.h"
#include "sm90/arguments.h"

namespace fp8moe::sm90 {

constexpr int kWorkspaceAlignment = 256;

struct CallShape {
  int experts;
  int input_width;
  int hidden_width;  // 0 when there is one GEMM
  int output_width;
  int64_t tokens;
  int top_k;  // 1 when rows arrive grouped by expert
  bool routes;
  bool quantizes;
  bool splits_k;
};

class Workspace {
 public:
  // With a null `base`, only bytes() means anything.
  Workspace(const CallShape& shape, void* base) : base_(reinterpret_cast<uintptr_t>(base)) {
    const int64_t rows = shape.tokens * shape.top_k, routed_rows = shape.routes ? rows : 0;
    const int64_t tiles = max_token_tiles(rows, shape.experts, kMinTileRows);
    plan.counter_count = kReadyCounters + tiles;
    plan.counters = take<int>(plan.counter_count);
    plan.tile_count = take<int>(1);
    plan.bands = take<Band>(tiles);
    row_of_pair = take<int>(routed_rows);
    token_of_row = take<int>(routed_rows);
    weight_of_row = take<float>(routed_rows);
    partials = shape.splits_k ? take<float>(kGemms * kPartialFloats) : nullptr;

    // A gathered token's scales lie together. Hidden rows are read in order, so there a group's scales do.
    input = take_fp8(shape.quantizes ? shape.tokens : 0, shape.input_width, ceil_div(shape.input_width, kGroup), 1);
    hidden = take_fp8(rows, shape.hidden_width, 1, rows);
    // bf16 whatever the tokens are: in fp16 one expert's row could overflow where the weighted sum does not.
    const int width = round_up(shape.output_width, kVectorBytes / 2);
    unsummed = {take<uint16_t>(routed_rows * width), width, width, Scalar::kBf16};
  }

  int64_t bytes() const { return bytes_; }

  Plan plan{};
  int* row_of_pair;
  int* token_of_row;
  float* weight_of_row;
  float* partials;
  Fp8Rows input;
  Fp8Rows hidden;
  HalfRows unsummed;

 private:
  template <class T>
  T* take(int64_t count) {
    const uintptr_t start = base_ + bytes_;
    bytes_ += round_up<int64_t>(count * sizeof(T), kWorkspaceAlignment);
    return reinterpret_cast<T*>(start);
  }

  Fp8Rows take_fp8(int64_t rows, int columns, uint32_t scale_row_stride, uint32_t scale_group_stride) {
    const int width = round_up(columns, kGroup);
    return {take<uint8_t>(rows * width),
            take<float>(rows * (width / kGroup)),
            scale_row_stride,
            scale_group_stride,
            uint32_t(width),
            width};
  }

  uintptr_t base_;
  int64_t bytes_ = 0;
};

}  // namespace fp8moe::sm90
