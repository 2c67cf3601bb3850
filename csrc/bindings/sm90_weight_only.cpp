// The calls of sm90's weight-only kernels. dequant.cpp packs for them.
#include "bindings/sm90_slabs.h"
#include "sm90/weight_only/dense/arguments.h"
#include "sm90/weight_only/small_batch/arguments.h"
#include "sm90/weight_only/workspace.h"

namespace fp8moe::bindings {
namespace {

using namespace fp8moe::sm90::weight_only;

int code_bits(std::span<const int64_t> fields) {
  const auto of_matrix = [](std::span<const int64_t> matrix) {
    return dequant::with_decoder(decoder_of(struct_from<dequant::MatrixFields>(matrix).decoder),
                                 []<class Decoder>(Decoder) { return Decoder::Codes::kBits; });
  };
  return std::max(of_matrix(fields.first(kMatrixFields)), of_matrix(fields.last(kMatrixFields)));
}

struct Call : SlabCall<Workspace, LayerParams, 1> {
  HalfTokens tokens;

  Call(const Operands& operands, const Batch& batch) : Call(operands, batch, weight_only_needs(operands, batch)) {}

  Call(const Operands& operands, const Batch& batch, const CallShape& needs)
      : SlabCall(operands, batch, needs, family_for(needs, code_bits(matrix_fields(operands.descriptor)))),
        tokens(operands, shape, workspace.input) {
    params.input = tokens.rows;
  }

  void run(const SortParams& sort, const CombineParams& combine) {
    if (!strategy.is_small_batch) return run_planned(sort, tokens.dequantize, combine);
    for (int gemm = 0; gemm < kGemms; ++gemm) {
      const SmallBatchParams own{.pairs = small_batch_pairs(gemm, sort, combine),
                                 .weights = params.gemms[gemm].weights,
                                 .order = params.gemms[gemm].order,
                                 .input = gemm == 0 ? tokens.rows : workspace.pair_intermediate,
                                 .output = gemm == 0 ? workspace.pair_intermediate : combine.output,
                                 .activation = params.activation,
                                 .output_scale = combine.output_scale};
      launch_small_batch(gemm, own, multiprocessors, device, stream);
    }
  }

  void run(const CountParams& count) { run_planned(count, tokens.dequantize_counted(count)); }

  void run_linear(const Operands& operands, const CountParams& whole) {
    const dequant::DecoderId decoder = params.gemms[1].weights.decoder;
    const auto dense_shape =
        choose_dense(dense_problem(whole.rows, params.schedule.gemms[1], kTileSlabs * dequant::block_bytes(decoder)),
                     cluster_room(decoder, device), operands.descriptor.dense_choice());
    if (!dense_shape) {
      params.gemms[1].weights.bias = whole.bias_table;
      return run(whole);
    }
    if (operands.x_scale) sm90::launch_plan(whole, tokens.dequantize, stream);  // for its side job
    launch_dense({*dense_shape, params, {out.half_rows(), whole.bias}}, device, stream);
  }
};

const bool kIsRegistered = register_family(KernelFamily::kSm90WeightOnly, LayerOps<Call>::kOps);

}  // namespace

}  // namespace fp8moe::bindings
