// The ops that run packed weights, for any back end. Its `Call` type turns one call into launches.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "bindings/operands.h"

namespace fp8moe::bindings {

using torch::stable::accelerator::DeviceGuard;

// What the host knows of a call's rows.
struct Batch {
  enum class Kind { kRouted, kMasked, kGrouped };

  Kind kind;
  int64_t tokens;
  int64_t top_k;
  int64_t expert_rows;  // the most that an expert has if no token repeats an id
  int64_t id_limit;     // experts that the rows are spread over, on all GPUs
};

// What every back end's Call holds: the stream, and the tensors that the kernels' arguments point into.
template <class Workspace>
struct CallBase {
  int device;
  DeviceGuard guard;
  Stream stream;
  CallShape shape;
  Tensor scratch;
  Workspace workspace;
  VectorRows out;

  CallBase(const Operands& operands, const CallShape& needs)
      : device(operands.x.get_device_index()),
        guard(device),
        stream(current_stream(device)),
        shape(needs),
        scratch(scratch_for(operands, Workspace(shape, nullptr).bytes())),
        workspace(shape, scratch.data_ptr()),
        out(operands.out, kVectorBytes),
        is_scratch_given_(operands.workspace.has_value()) {
    require_apart("x", operands.x);
    require_apart("out", operands.out);
    if (operands.x_scale) require_apart("x_scale", *operands.x_scale);
  }

  // Scratch holds indices and counters, so a write to it from elsewhere could fault or hang a kernel. Only the part
  // that this call uses counts.
  void require_apart(const char* name, const Tensor& tensor) const {
    if (!is_scratch_given_ || tensor.numel() == 0) return;
    const auto begin = reinterpret_cast<uintptr_t>(scratch.data_ptr());
    require(!range_of(tensor).meets({begin, begin + workspace.bytes()}),
            "workspace: expected memory of its own, got some that overlaps ", name);
  }

 private:
  bool is_scratch_given_;
};

template <class Call>
struct LayerOps {
  static void fused_moe(const Operands& operands, const RouterOutput& routing) {
    const int64_t tokens = check_operands(operands, 2, true, Call::kMatrixTensors)[0];
    const int64_t top_k = check_routing(routing, tokens, operands.x.get_device_index());
    if (tokens == 0) return;

    const int64_t id_limit = routing.id_limit(operands.descriptor);
    Call call(operands, {Batch::Kind::kRouted, tokens, top_k, tokens, id_limit});
    const auto& workspace = call.workspace;
    const Tensor ids = dense(routing.ids), weights = dense(routing.weights);
    const Tensor expert_map = routing.expert_map ? dense(*routing.expert_map) : ids;
    call.require_apart("topk_ids", ids);
    call.require_apart("topk_weights", weights);
    if (routing.expert_map) call.require_apart("expert_map", expert_map);
    const SortParams sort{.routing = {.ids = array_of(ids),
                                      .expert_map = routing.expert_map ? array_of(expert_map) : Array{},
                                      .id_limit = id_limit,
                                      .experts = call.shape.experts,
                                      .pairs = int(tokens * top_k)},
                          .weights = array_of(weights),
                          .top_k = int(top_k),
                          .row_of_pair = workspace.row_of_pair,
                          .token_of_row = workspace.token_of_row,
                          .weight_of_row = routing.weight_on_input ? workspace.weight_of_row : nullptr,
                          .plan = call.params.plan};
    call.params.gemms[0].gather = sort.token_of_row;
    call.params.gemms[0].input_weight = sort.weight_of_row;
    call.run(sort, {.rows = {workspace.expert_outputs},
                    .output = call.out.half_rows(),
                    .row_of_pair = sort.row_of_pair,
                    .weights = routing.weight_on_input ? Array{} : sort.weights,
                    .output_scale = routing.output_scale,
                    .tokens = int(tokens),
                    .top_k = int(top_k),
                    .usual_slots = int(top_k * call.shape.experts / std::max<int64_t>(id_limit, call.shape.experts))});
    call.out.write_back();
  }

  static void masked_moe(const Operands& operands, const Tensor& counts) {
    const Shape rows = check_operands(operands, 3, true, Call::kMatrixTensors);
    require(rows[0] == operands.descriptor.experts, "x: expected ", operands.descriptor.experts, " experts, got ",
            rows[0]);
    run_counted(operands, counts, {Batch::Kind::kMasked, rows[0] * rows[1], 1, rows[1], rows[0]});
  }

  static void grouped_gemm(const Operands& operands, const Tensor& counts) {
    const int64_t rows = check_operands(operands, 2, false, Call::kMatrixTensors)[0];
    run_counted(operands, counts, {Batch::Kind::kGrouped, rows, 1, rows, operands.descriptor.experts});
  }

  // A Call's run_linear uses its dense kernel, or else runs the rows as the one group of a grouped GEMM.
  static void linear(const Operands& operands, const std::optional<Tensor>& bias) {
    const Descriptor& layer = operands.descriptor;
    const int64_t rows = check_operands(operands, 2, false, Call::kMatrixTensors)[0];
    require(layer.experts == 1, "packed: expected one matrix, got ", layer.experts);
    if (bias) {
      require_type("bias", *bias, operands.x.get_device_index(),
                   {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half});
      require_shape("bias", *bias, {layer.output_width});
    }
    if (rows == 0) return;

    const StableOperands stable(operands);
    Call call(stable.operands, {Batch::Kind::kGrouped, rows, 1, rows, 1});
    const Tensor values = bias ? apart_from(operands.out, dense(*bias)) : operands.x;
    if (bias) call.require_apart("bias", values);
    call.run_linear(stable.operands, {.experts = 1,
                                      .rows = int(rows),
                                      .plan = call.params.plan,
                                      .bias = bias ? Bias{array_of(values), layer.output_width} : Bias{},
                                      .bias_table = bias ? call.workspace.bias_table : nullptr});
    call.out.write_back();
  }

  static int64_t workspace_bytes(const Descriptor& layer, int64_t tokens, int64_t top_k) {
    int64_t most = 0;
    // Fewer slots can take more, since only they have room to be sorted.
    for (int64_t slots = std::min<int64_t>(top_k, 1); slots <= top_k; ++slots)
      most = std::max(most, decltype(Call::workspace)(call_shape(layer, tokens, slots), nullptr).bytes());
    return most;
  }

  static constexpr FamilyOps kOps{fused_moe, masked_moe, grouped_gemm, linear, workspace_bytes};

 private:
  static void run_counted(const Operands& operands, const Tensor& given_counts, const Batch& batch) {
    const int experts = operands.descriptor.experts;
    require_type("counts", given_counts, operands.x.get_device_index(), {ScalarType::Int});
    require_shape("counts", given_counts, {experts});
    if (batch.tokens == 0) return;

    const StableOperands stable(operands);
    Call call(stable.operands, batch);
    const Tensor counts = dense(given_counts);
    call.require_apart("counts", counts);
    const int capacity = batch.kind == Batch::Kind::kMasked ? batch.expert_rows : 0;
    call.run(CountParams{static_cast<const int*>(counts.data_ptr()), experts, capacity, int(batch.tokens),
                         call.params.plan});
    call.out.write_back();
  }
};

}  // namespace fp8moe::bindings
