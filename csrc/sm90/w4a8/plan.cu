// The planning kernel, which here quantizes the tokens meanwhile, if the caller has not, and arranges their codes.
// Sorting them as well needs the plan, and so a second launch.
#include "plan/plan.cuh"
#include "quant/rows.cuh"
#include "sm90/w4a8/arguments.h"
#include "sm90/w4a8/decoder.h"
#include "sm90/w4a8/token_order.cuh"

namespace fp8moe::sm90::w4a8 {
namespace {

// A lane's share of a span: `offset` is its place within each of its groups.
struct ArrangedLanes {
  QuantizedLane lanes[kSpanVectors];
  int first_group;
  uint32_t offset;

  FP8MOE_DEVICE int group(int i) const { return first_group + i * (kWarpValues / kGroup); }
};

// Each token once, for the first GEMM to gather.
struct ToOwnRow {
  Fp8Rows output;

  FP8MOE_DEVICE int look_up(int /*token*/) const { return 0; }

  FP8MOE_DEVICE void write(int token, int /*looked_up*/, const ArrangedLanes& own) const {
#pragma unroll
    for (int i = 0; i < kSpanVectors; ++i) store_lane(output, token, own.group(i) * kGroup + own.offset, own.lanes[i]);
  }
};

// The codes for each of the token's pairs that has an expert. Scattering the scales as well would take a sixth longer.
struct ToSortedRows {
  Fp8Rows output;
  TiledCodes sorted;
  const int* padded_row_of_pair;
  int top_k;

  // A lane for each slot.
  FP8MOE_DEVICE int look_up(int token) const {
    const int slot = threadIdx.x % 32;
    return slot < top_k ? padded_row_of_pair[token * top_k + slot] : -1;
  }

  FP8MOE_DEVICE void write(int token, int own_row, const ArrangedLanes& own) const {
    const auto is_inside = [&](int i) { return own.group(i) * kGroup < output.width; };
#pragma unroll
    for (int i = 0; i < kSpanVectors; ++i) {
      if (is_inside(i) && own.offset == 0)
        output.scale[token * output.scale_row_stride + own.group(i)] = own.lanes[i].scale;
    }
#pragma unroll 1
    for (int slot = 0; slot < top_k; ++slot) {
      const int row = __shfl_sync(~0u, own_row, slot);
      const uint32_t offset = own.offset ^ uint32_t(row) % kSwizzleRows * kVectorBytes;
#pragma unroll
      for (int i = 0; i < kSpanVectors; ++i) {
        if (is_inside(i) && row >= 0)
          *reinterpret_cast<uint2*>(sorted.codes(own.group(i), row) + offset) = own.lanes[i].codes;
      }
    }
  }
};

template <class Target>
class ArrangeRows {
 public:
  ArrangeRows(const ArrangeRowsParams& params, const Target& target)
      : params_(params), spans_(params.rows), target_(target) {}

  int64_t blocks() const { return spans_.blocks(params_.rows); }

  FP8MOE_DEVICE void run(uint32_t block) const {
    const auto [row, first_column] = spans_.place(params_.rows, block);
    if (row < 0) return;
    const int looked_up = target_.look_up(row);  // while the token loads
    ArrangedLanes own;
    QuantizedLane(&lanes)[kSpanVectors] = own.lanes;
    if (params_.quantized.data) {
      load_quantized(row, first_column, lanes);
    } else if (params_.rows.input.type == Scalar::kBf16) {
      quantize_span<Scalar::kBf16>(params_.rows.input, row, first_column, [&](int i, auto lane) { lanes[i] = lane; });
    } else {
      quantize_span<Scalar::kFp16>(params_.rows.input, row, first_column, [&](int i, auto lane) { lanes[i] = lane; });
    }
    const TokenOrder order(threadIdx.x);
#pragma unroll
    for (QuantizedLane& lane : lanes) lane = {order.arrange(lane.codes), lane.scale * Decoder::kTokenFactor};
    own.first_group = uint32_t(first_column) / kGroup, own.offset = order.offset;
    target_.write(row, looked_up, own);
  }

 private:
  FP8MOE_DEVICE void load_quantized(int row, int first_column, QuantizedLane (&lanes)[kSpanVectors]) const {
    const Fp8Rows& input = params_.quantized;
#pragma unroll
    for (int i = 0; i < kSpanVectors; ++i) {
      const int column = first_column + i * kWarpValues;
      lanes[i] = column < input.width ? load_lane(input, row, column) : QuantizedLane{};
    }
  }

  ArrangeRowsParams params_;
  RowSpans<kPlanThreads / 32> spans_;
  Target target_;
};

// Stands for a planner or a side job.
struct Nothing {
  int blocks() const { return 0; }
  FP8MOE_DEVICE void run(auto...) const {}
};

}  // namespace

void launch_plan(const SortParams& sort, const ArrangeRowsParams& arrange, Stream stream) {
  const Fp8Rows& output = arrange.rows.output;
  if (!arrange.sorted.data)
    return launch_planner<Overlap::kEarly>(sort, ArrangeRows{arrange, ToOwnRow{output}}, stream);
  SortParams padded = sort;
  padded.padded_row_of_pair = arrange.padded_row_of_pair;
  launch_sort_planner<Overlap::kEarly>(padded, Nothing{}, stream);
  const ToSortedRows target{output, arrange.sorted, arrange.padded_row_of_pair, sort.top_k};
  launch_plan_kernel<Overlap::kEarly>(Nothing{}, ArrangeRows{arrange, target}, stream);
}

void launch_plan(const CountParams& count, const ArrangeRowsParams& arrange, Stream stream) {
  launch_planner<Overlap::kEarly>(count, ArrangeRows{arrange, ToOwnRow{arrange.rows.output}}, stream);
}

}  // namespace fp8moe::sm90::w4a8
