// The CUDA side of `route`. Python allocates the results.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "bindings/tensors.h"
#include "route/arguments.h"

namespace fp8moe::bindings {
namespace {

using namespace route;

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

void route_tokens(const Tensor& logits, const std::optional<Tensor>& bias, int64_t scoring, bool renormalize,
                  int64_t groups, int64_t top_groups, int64_t group_score, double scale, const Tensor& topk_weights,
                  const Tensor& topk_ids) {
  const int device = logits.get_device_index();
  require_matrix("logits", logits);
  require_matrix("topk_ids", topk_ids);
  RouteParams params{.logits = expert_values("logits", logits, device),
                     .token_stride = logits.stride(0),
                     .tokens = within("tokens", logits.size(0), 0, INT32_MAX),
                     .experts = within("experts", logits.size(1), 1, kMaxExperts),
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
  const torch::stable::accelerator::DeviceGuard guard(device);
  if (params.tokens > 0) launch_route(params, device, current_stream(device));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CUDA, library) { library.impl("_route", TORCH_BOX(&route_tokens)); }

}  // namespace fp8moe::bindings
