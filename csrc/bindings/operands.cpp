#include "bindings/operands.h"

namespace fp8moe::bindings {

CallShape call_shape(const Descriptor& layer, int64_t tokens, int64_t top_k) {
  require(layer.experts >= 1 && layer.experts <= kMaxExperts, "expected 1 to ", kMaxExperts, " experts, got ",
          layer.experts);
  require(top_k >= 0 && top_k <= kMaxTopK, "topk_ids: expected top-k of at most ", kMaxTopK, ", got ", top_k);
  require(tokens >= 0 && tokens <= INT32_MAX && tokens * top_k <= INT32_MAX,
          "expected tokens times top-k below 2^31, got ", tokens, " times ", top_k);
  return {.experts = layer.experts,
          .input_width = layer.input_width,
          .intermediate_size = layer.intermediate_size,
          .output_width = layer.output_width,
          .tokens = tokens,
          .top_k = int(top_k),
          .routes = layer.intermediate_size > 0,
          .converts_input = true,
          .splits_k = !layer.batch_invariant,
          .stages_intermediate = layer.staged_intermediate};
}

Shape check_operands(const Operands& operands, int dimensions, bool is_layer, size_t matrix_tensors) {
  const auto& [x, x_scale, packed, layer, out, workspace] = operands;
  const int device = x.get_device_index();
  require((layer.intermediate_size > 0) == is_layer && packed.size() == (is_layer ? kGemms : 1) * matrix_tensors,
          "packed: expected the result of ", is_layer ? "pack_experts" : "pack_weight");
  require(x.dim() == dimensions, "x: expected ", dimensions, " dimensions, got shape ", shape_of(x));
  Shape rows = shape_of(x);
  rows.pop_back();
  const auto with_width = [&](int64_t width) {
    Shape shape = rows;
    shape.push_back(width);
    return shape;
  };
  require_shape("x", x, with_width(layer.input_width));
  require_shape("out", out, with_width(layer.output_width));
  require_type("out", out, device, {ScalarType::BFloat16, ScalarType::Half});
  if (x_scale) {
    require_type("x", x, device, {ScalarType::Float8_e4m3fn});
    require_type("x_scale", *x_scale, device, {ScalarType::Float});
    if (shape_of(*x_scale) != with_width(1)) {
      require_shape("x_scale", *x_scale, with_width(ceil_div(layer.input_width, kGroup)));
    }
  } else {
    require_type("x", x, device, {out.scalar_type()});
  }
  if (workspace) require_type("workspace", *workspace, device, {ScalarType::Byte});
  return rows;
}

int64_t check_routing(const RouterOutput& routing, int64_t tokens, int device) {
  require(routing.ids.dim() == 2, "topk_ids: expected shape [tokens, top_k], got ", shape_of(routing.ids));
  const int64_t top_k = routing.ids.size(1);
  require_shape("topk_ids", routing.ids, {tokens, top_k});
  require_shape("topk_weights", routing.weights, {tokens, top_k});
  require_type("topk_ids", routing.ids, device, {ScalarType::Int, ScalarType::Long});
  require_type("topk_weights", routing.weights, device, {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half});
  if (const auto& map = routing.expert_map) {
    require_type("expert_map", *map, device, {ScalarType::Int, ScalarType::Long});
    require(map->dim() == 1, "expert_map: expected one dimension, got ", map->dim());
  }
  require(top_k > 0 || tokens == 0, "topk_ids: expected at least one expert for each token, got shape ",
          shape_of(routing.ids));
  return top_k;
}

const void* packed_table(const Operands& operands, int index, ScalarType type, int64_t per_expert, bool is_optional) {
  const Tensor& tensor = operands.packed[index];
  if (is_optional && tensor.numel() == 0) return nullptr;
  const int device = operands.x.get_device_index();
  require(tensor.is_cuda() && tensor.get_device_index() == device, "packed: expected weights on cuda:", device,
          " like x, got them on another device");
  const int experts = operands.descriptor.experts;
  require_packed(index, tensor.scalar_type() == type && per_expert > 0 && tensor.numel() == experts * per_expert &&
                            tensor.dim() > 1 && tensor.size(0) == experts && tensor.is_contiguous() &&
                            is_aligned(tensor.data_ptr(), kVectorBytes));
  return tensor.data_ptr();
}

void require_packed(int index, bool fits) {
  require(fits, "packed: tensor ", index, " is not the one that was packed with this descriptor");
}

Tensor scratch_for(const Operands& operands, int64_t bytes) {
  if (!operands.workspace) {
    const int64_t stride = 1;
    AtenTensorHandle scratch;  // this shim takes less host time than stable::new_empty
    if (aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), aoti_torch_device_type_cuda(),
                                 operands.x.get_device_index(), &scratch) == AOTI_TORCH_SUCCESS) {
      return Tensor(scratch);
    }
    // The stable ABI drops the cause.
    throw std::runtime_error("could not allocate " + std::to_string(bytes) +
                             " bytes of scratch: CUDA out of memory, most likely");
  }
  const Tensor& given = *operands.workspace;
  require(given.numel() >= bytes, "workspace: expected at least ", bytes, " bytes, got ", given.numel());
  require(given.is_contiguous() && is_aligned(given.data_ptr(), kWorkspaceAlignment),
          "workspace: expected a contiguous tensor aligned to ", kWorkspaceAlignment, " bytes, got address ",
          given.data_ptr());
  return given;
}

QuantizedRows::QuantizedRows(const VectorRows& codes, const Tensor& x_scale, int64_t tokens) : scale_(x_scale) {
  if (scale_.dim() == 3) scale_ = torch::stable::reshape(scale_, {tokens, scale_.size(2)});
  if (tokens * scale_.stride(0) + scale_.size(1) * scale_.stride(1) > UINT32_MAX) scale_ = dense(scale_);
  rows = {.data = static_cast<uint8_t*>(codes.data()),
          .scale = static_cast<float*>(scale_.data_ptr()),
          .scale_row_stride = uint32_t(scale_.stride(0)),
          .scale_group_stride = uint32_t(scale_.size(1) == 1 ? 0 : scale_.stride(1)),
          .stride = uint32_t(codes.stride()),
          .width = codes.width()};
}

}  // namespace fp8moe::bindings
