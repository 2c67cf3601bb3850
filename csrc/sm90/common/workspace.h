// Where a call on Hopper keeps its scratch.
#pragma once

#include "common/workspace.h"
#include "sm90/common/arguments.h"
#include "sm90/common/small_batch/schedule.h"

namespace fp8moe::sm90 {

static_assert(StripRows::kStripValues == kTileColumns, "a tile of the second GEMM is one strip wide");

// What every family has.
class LayerWorkspace : public CommonWorkspace {
 public:
  int* strips_done;
  int* most_rows;
  int first_split_rows;
  float* partials;
  HalfRows pair_intermediate;  // the small-batch kernel's
  StripRows expert_outputs;

 protected:
  LayerWorkspace(const CallShape& shape, void* base)
      : CommonWorkspace(shape, base, kMinTileRows, kReadyCounters + strips_of(shape)) {
    strips_done = plan.counters + plan.counter_count - strips_of(shape);
    most_rows = take<int>(1);
    // A layer that does not route has no expert outputs, and their room serves for a wave of split wide tiles.
    const int64_t spare_rows =
        shape.routes || !shape.intermediate_size ? 0 : shape.rows() * shape.output_width / (2 * kTileColumns);
    first_split_rows = kSplitRows + std::min<int64_t>(spare_rows, kSplitRows);
    partials = shape.splits_k ? take<float>(kPartialFloats + first_split_rows * kTileColumns) : nullptr;
  }

  // With room for the codes of `code_rows`, if that is more.
  Fp8Rows take_fp8(int64_t rows, int columns, int64_t code_rows = 0) {
    const int groups = ceil_div(columns, kGroup), scales = round_up(groups, kVectorFloats);
    return {.data = take<uint8_t>(std::max(rows, code_rows) * groups * kGroup),
            .scale = take<float>(rows * scales),
            .scale_row_stride = uint32_t(scales),
            .scale_group_stride = 1,
            .stride = uint32_t(groups * kGroup),
            .width = groups * kGroup};
  }

  // The small-batch kernel has no expert outputs, so its intermediate rows lie in their place.
  void take_results(const CallShape& shape, bool is_tiled) {
    const int64_t rows = shape.routes ? shape.rows() : 0;
    const int64_t pairs = std::min<int64_t>(rows, small_batch::most_pairs(shape.intermediate_size));
    const int width = round_up(shape.output_width, kLaneValues), inner = round_up(shape.intermediate_size, kLaneValues);
    uint16_t* const data =
        take<uint16_t>(std::max(rows * (is_tiled ? strips_of(shape) * kTileColumns : width), pairs * inner));
    pair_intermediate = {data, inner, inner, Scalar::kBf16};
    expert_outputs = is_tiled ? StripRows{{data, kTileColumns, width, Scalar::kBf16}, rows * kTileColumns, true}
                              : StripRows{{data, width, width, Scalar::kBf16}};
  }

 private:
  static int strips_of(const CallShape& shape) { return ceil_div(shape.output_width, kTileColumns); }
};

}  // namespace fp8moe::sm90
