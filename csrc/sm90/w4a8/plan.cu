// The planning kernel, which here quantizes the tokens meanwhile, if the caller has not, and arranges their codes.
#include "plan/plan.cuh"
#include "quant/rows.cuh"
#include "sm90/w4a8/arguments.h"
#include "sm90/w4a8/decoder.h"
#include "sm90/w4a8/token_order.cuh"

namespace fp8moe::sm90::w4a8 {
namespace {

class ArrangeRows {
 public:
  explicit ArrangeRows(const ArrangeRowsParams& params) : params_(params), spans_(params.rows) {}

  int64_t blocks() const { return spans_.blocks(params_.rows); }

  FP8MOE_DEVICE void run(uint32_t block) const {
    const auto [row, first_column] = spans_.place(params_.rows, block);
    if (row < 0) return;
    QuantizedLane lanes[kSpanVectors];
    if (params_.quantized.data) {
      load_quantized(row, first_column, lanes);
    } else if (params_.rows.input.type == Scalar::kBf16) {
      quantize_span<Scalar::kBf16>(params_.rows.input, row, first_column, [&](int i, auto lane) { lanes[i] = lane; });
    } else {
      quantize_span<Scalar::kFp16>(params_.rows.input, row, first_column, [&](int i, auto lane) { lanes[i] = lane; });
    }
    const TokenOrder order(threadIdx.x);
#pragma unroll
    for (int i = 0; i < kSpanVectors; ++i) {
      const int column = uint32_t(first_column + i * kWarpValues) / kGroup * kGroup + order.offset;
      store_lane(params_.rows.output, row, column,
                 {order.arrange(lanes[i].codes), lanes[i].scale * Decoder::kTokenFactor});
    }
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
};

}  // namespace

void launch_plan(const SortParams& sort, const ArrangeRowsParams& arrange, Stream stream) {
  launch_planner<Overlap::kEarly>(sort, ArrangeRows{arrange}, stream);
}

void launch_plan(const CountParams& count, const ArrangeRowsParams& arrange, Stream stream) {
  launch_planner<Overlap::kEarly>(count, ArrangeRows{arrange}, stream);
}

}  // namespace fp8moe::sm90::w4a8
