// The CUDA side of `route`, and of the routing in `moe_block` and for a shared expert. Python allocates the results.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "bindings/tensors.h"
#include "route/arguments.h"

namespace fp8moe::bindings {
namespace {

using namespace route;
using OptionalTensor = std::optional<Tensor>;

int within(const char* name, int64_t value, int64_t least, int64_t most) {
  require(least <= value && value <= most, name, ": expected ", least, " to ", most, ", got ", value);
  return value;
}

void require_matrix(const char* name, const Tensor& tensor) {
  require(tensor.dim() == 2, name, ": expected 2 dimensions, got ", tensor.dim());
}

ExpertValues expert_values(const char* name, const Tensor& tensor, int device) {
  require_type(name, tensor, device, {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half});
  return {tensor.data_ptr(), tensor.stride(tensor.dim() - 1), scalar_of(tensor)};
}

void* result_data(const char* name, const Tensor& tensor, int device, ScalarType type, const Shape& shape) {
  require_type(name, tensor, device, {type});
  require_shape(name, tensor, shape);
  require(tensor.is_contiguous(), name, ": expected a contiguous tensor");
  return tensor.data_ptr();
}

Groups groups_of(int experts, int64_t groups, int64_t top_groups, int64_t group_score) {
  const int count = within("groups", groups, 1, experts);
  require(experts % count == 0, "groups: expected a divisor of ", experts, ", got ", count);
  return {count, experts / count, within("top_groups", top_groups, 1, count),
          member_of<GroupScore>("group_score", group_score)};
}

// `logits` are [tokens, experts], or have a leading axis of parts.
RouteParams route_params(const Tensor& logits, const std::optional<Tensor>& bias, int64_t scoring, bool renormalize,
                         int64_t groups, int64_t top_groups, int64_t group_score, double scale,
                         const Tensor& topk_weights, const Tensor& topk_ids) {
  const int device = logits.get_device_index(), token_axis = logits.dim() - 2;
  require_matrix("topk_ids", topk_ids);
  RouteParams params{.logits = expert_values("logits", logits, device),
                     .token_stride = logits.stride(token_axis),
                     .tokens = within("tokens", logits.size(token_axis), 0, INT32_MAX),
                     .experts = within("experts", logits.size(token_axis + 1), 1, kMaxExperts),
                     .scoring = member_of<Scoring>("scoring", scoring),
                     .renormalizes = renormalize,
                     .scale = float(scale)};
  params.groups = groups_of(params.experts, groups, top_groups, group_score);
  params.top_k = within("top_k", topk_ids.size(1), 1, std::min(kMaxTopK, params.groups.kept * params.groups.size));
  if (bias) {
    require_shape("bias", *bias, {params.experts});
    params.bias = expert_values("bias", *bias, device);
  }
  const Shape shape{params.tokens, params.top_k};
  params.weights = static_cast<float*>(result_data("topk_weights", topk_weights, device, ScalarType::Float, shape));
  params.ids = static_cast<int*>(result_data("topk_ids", topk_ids, device, ScalarType::Int, shape));
  return params;
}

template <class Params>
void launch_on(int device, void (*launch)(const Params&, int, Stream), const Params& params) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  if (params.tokens > 0) launch(params, device, current_stream(device));
}

void route_tokens(const Tensor& logits, const OptionalTensor& bias, int64_t scoring, bool renormalize, int64_t groups,
                  int64_t top_groups, int64_t group_score, double scale, const Tensor& topk_weights,
                  const Tensor& topk_ids) {
  require_matrix("logits", logits);
  launch_on(
      logits.get_device_index(), launch_route,
      route_params(logits, bias, scoring, renormalize, groups, top_groups, group_score, scale, topk_weights, topk_ids));
}

void require_parts(const char* name, const Tensor& logits, int dimensions, int device) {
  require_type(name, logits, device, {ScalarType::Float});
  require(logits.dim() == dimensions && (logits.size(0) == 1 || logits.size(0) == kLogitParts), name,
          ": expected 1 or ", kLogitParts, " parts in ", dimensions, " dimensions, got shape ", shape_of(logits));
}

Slots slots_of(const Tensor& weights, const Tensor& ids, int tokens, int top_k, int64_t routed_experts,
               const OptionalTensor& gate_logits) {
  const int device = ids.get_device_index();
  require_matrix("slot_ids", ids);
  const Shape shape{tokens, within("slots", ids.size(1), top_k + 1, kMaxTopK)};
  Slots slots{.ids = static_cast<int*>(result_data("slot_ids", ids, device, ScalarType::Int, shape)),
              .weights = static_cast<float*>(result_data("slot_weights", weights, device, ScalarType::Float, shape)),
              .count = int(shape[1]),
              .routed_experts = within("routed_experts", routed_experts, 0, kMaxExperts)};
  if (const auto& gate = gate_logits) {
    require_parts("gate_logits", *gate, 2, device);
    require_shape("gate_logits", *gate, {gate->size(0), tokens});
    slots.gate = {static_cast<const float*>(gate->data_ptr()), int(gate->size(0)), gate->stride(0), gate->stride(1)};
  }
  return slots;
}

void route_block(const Tensor& logits, const OptionalTensor& bias, int64_t scoring, bool renormalize, int64_t groups,
                 int64_t top_groups, int64_t group_score, double scale, const Tensor& topk_weights,
                 const Tensor& topk_ids, const OptionalTensor& gate_logits, int64_t routed_experts,
                 const OptionalTensor& slot_weights, const OptionalTensor& slot_ids) {
  const int device = logits.get_device_index();
  require_parts("logits", logits, 3, device);
  RouteParams params =
      route_params(logits, bias, scoring, renormalize, groups, top_groups, group_score, scale, topk_weights, topk_ids);
  params.part_stride = logits.size(0) > 1 ? logits.stride(0) : 0;
  if (slot_weights && slot_ids)
    params.slots = slots_of(*slot_weights, *slot_ids, params.tokens, params.top_k, routed_experts, gate_logits);
  launch_on(device, launch_route, params);
}

void append_shared_slots(const Tensor& topk_weights, const Tensor& topk_ids, double scale,
                         const OptionalTensor& gate_logits, int64_t routed_experts, const Tensor& slot_weights,
                         const Tensor& slot_ids) {
  const int device = slot_ids.get_device_index();
  require_matrix("topk_ids", topk_ids);
  require_shape("topk_weights", topk_weights, shape_of(topk_ids));
  require_type("topk_ids", topk_ids, device, {ScalarType::Int, ScalarType::Long});
  require_type("topk_weights", topk_weights, device, {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half});
  const Tensor ids = dense(topk_ids), weights = dense(topk_weights);
  const int tokens = within("tokens", ids.size(0), 0, INT32_MAX), top_k = within("top_k", ids.size(1), 0, kMaxTopK);
  launch_on(device, launch_append,
            {array_of(ids), array_of(weights), tokens, top_k, float(scale),
             slots_of(slot_weights, slot_ids, tokens, top_k, routed_experts, gate_logits)});
}

// A router's matrix as whole vectors, or none.
class RouterMatrix {
 public:
  RouterMatrix(const char* name, const OptionalTensor& given, const Tensor& x, int most_rows) {
    if (!given) return;
    require_matrix(name, *given);
    require_type(name, *given, x.get_device_index(), {x.scalar_type(), ScalarType::Float});
    require_shape(name, *given, {within(name, given->size(0), 1, most_rows), x.size(1)});
    const VectorRows& vectors = vectors_.emplace(*given, kLaneValues * given->element_size());
    rows = {vectors.data(), vectors.stride(), scalar_of(*given), int(given->size(0))};
  }

  RouterRows rows{};

 private:
  std::optional<VectorRows> vectors_;
};

void router_logits(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                   const OptionalTensor& gate, const Tensor& logits) {
  const int device = x.get_device_index();
  require_matrix("x", x);
  require_type("x", x, device, {ScalarType::BFloat16, ScalarType::Half});
  require(weight || gate, "router_weight: expected one, or a gate");
  const VectorRows tokens(x, kVectorBytes);
  const RouterMatrix router("router_weight", weight, x, kMaxExperts), gate_row("gate", gate, x, 1);
  LogitsParams params{tokens.half_rows(), within("tokens", x.size(0), 0, INT32_MAX), router.rows, gate_row.rows};
  const Tensor bias_values = bias ? dense(*bias) : x;
  if (bias) {
    require_shape("router_bias", *bias, {params.router.rows});
    require_type("router_bias", *bias, device, {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half});
    params.bias = array_of(bias_values);
  }
  const Shape shape{kLogitParts, params.tokens, params.router.rows + params.gate.rows};
  params.logits = static_cast<float*>(result_data("logits", logits, device, ScalarType::Float, shape));
  launch_on(device, launch_logits, params);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CUDA, library) {
  library.impl("_route", TORCH_BOX(&route_tokens));
  library.impl("_route_block", TORCH_BOX(&route_block));
  library.impl("_append_shared_slots", TORCH_BOX(&append_shared_slots));
  library.impl("_router_logits", TORCH_BOX(&router_logits));
}

}  // namespace fp8moe::bindings
