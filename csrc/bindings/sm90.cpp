#include "bindings/sm90.h"

#include <torch/csrc/stable/accelerator.h>

#include "sm90/workspace.h"

namespace fp8moe::bindings::sm90 {
namespace {

using namespace fp8moe::sm90;
using torch::stable::accelerator::DeviceGuard;

constexpr size_t kMatrixTensors = 5;

CallShape call_shape(const Descriptor& layer, int64_t tokens, int64_t top_k) {
  require(layer.experts >= 1 && layer.experts <= kMaxExperts, "expected 1 to ", kMaxExperts, " experts, got ",
          layer.experts);
  require(top_k >= 0 && top_k <= kMaxTopK, "topk_ids: expected top-k of at most ", kMaxTopK, ", got ", top_k);
  require(tokens >= 0 && tokens <= INT32_MAX && tokens * top_k <= INT32_MAX,
          "expected tokens times top-k below 2^31, got ", tokens, " times ", top_k);
  return {.experts = layer.experts,
          .input_width = layer.input_width,
          .hidden_width = layer.hidden_width,
          .output_width = layer.output_width,
          .tokens = tokens,
          .top_k = int(top_k),
          .routes = layer.hidden_width > 0,
          .quantizes = true,
          .splits_k = !layer.batch_invariant};
}

Weights weights_of(const Tensor* tensors, const Descriptor& layer, WeightLayout layout, int device) {
  // Null for an optional table that is absent.
  const auto table = [&](int index, ScalarType type, int64_t per_expert, bool is_optional) -> const void* {
    const Tensor& tensor = tensors[index];
    if (is_optional && tensor.numel() == 0) return nullptr;
    require(tensor.is_cuda() && tensor.get_device_index() == device, "packed: expected weights on cuda:", device,
            " like x, got them on another device");
    require(tensor.scalar_type() == type && tensor.numel() == layer.experts * per_expert && per_expert > 0 &&
                tensor.is_contiguous() && is_aligned(tensor.data_ptr(), kVectorBytes),
            "packed: tensor ", index, " of a matrix is not the one that was packed with this descriptor");
    return tensor.data_ptr();
  };
  const int64_t columns = int64_t{layout.tiles()} * kTileColumns, row_scales = layout.matrix.k_blocks() * kBlockScales;
  const int scale_rows = layer.fine_scales ? tensors[1].size(1) : layout.tiles();
  return {
      .data = static_cast<const uint8_t*>(table(0, ScalarType::Byte, layout.parts() * layout.matrix.bytes(), false)),
      .block_scale = static_cast<const float*>(table(1, ScalarType::Float, scale_rows * row_scales, false)),
      .scale_row = static_cast<const int*>(table(2, ScalarType::Int, columns, !layer.fine_scales)),
      .row_scale = static_cast<const float*>(table(3, ScalarType::Float, columns, true)),
      .bias = static_cast<const float*>(table(4, ScalarType::Float, columns, true)),
      .layout = layout,
      .scale_rows = scale_rows};
}

// Checks what the three ops share, and returns x's shape less its last dimension.
Shape check_operands(const Operands& operands, int dimensions, bool is_layer) {
  const auto& [x, x_scale, packed, layer, out, workspace] = operands;
  const int device = x.get_device_index();
  require((layer.hidden_width > 0) == is_layer && packed.size() == (is_layer ? kGemms : 1) * kMatrixTensors,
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

Tensor scratch_for(const Operands& operands, const CallShape& shape) {
  const int64_t bytes = Workspace(shape, nullptr).bytes();
  if (!operands.workspace) {
    try {
      return torch::stable::new_empty(operands.x, {bytes}, ScalarType::Byte);
    } catch (const std::runtime_error&) {  // the stable ABI drops the cause
      throw std::runtime_error("could not allocate " + std::to_string(bytes) +
                               " bytes of scratch: CUDA out of memory, most likely");
    }
  }
  const Tensor& given = *operands.workspace;
  require(given.numel() >= bytes, "workspace: expected at least ", bytes, " bytes, got ", given.numel());
  require(given.is_contiguous() && is_aligned(given.data_ptr(), kWorkspaceAlignment),
          "workspace: expected a contiguous tensor aligned to ", kWorkspaceAlignment, " bytes, got address ",
          given.data_ptr());
  return given;
}

// One call's kernel arguments, and the tensors that they point into.
struct Call {
  int device;
  DeviceGuard guard;
  Stream stream;
  CallShape shape;
  Tensor scratch;
  Workspace workspace;
  VectorRows x;
  VectorRows out;
  std::optional<Tensor> x_scale;
  QuantizeRowsParams quantize{};
  LayerParams params{};

  // `expert_rows` is the most rows that an expert has if no token repeats an id.
  Call(const Operands& operands, int64_t tokens, int64_t top_k, int64_t expert_rows, bool routes)
      : device(operands.x.get_device_index()),
        guard(device),
        stream(current_stream(device)),
        shape([&] {
          CallShape needs = call_shape(operands.descriptor, tokens, top_k);
          needs.routes = routes;
          needs.quantizes = !operands.x_scale;
          needs.splits_k &= expert_rows <= kNarrowRows;
          return needs;
        }()),
        scratch(scratch_for(operands, shape)),
        workspace(shape, scratch.data_ptr()),
        x(operands.x, operands.x_scale ? kGroup : kVectorBytes),
        out(operands.out, kVectorBytes) {
    const Descriptor& layer = operands.descriptor;
    params.activation = layer.activation;
    params.output = routes ? workspace.unsummed : out.half_rows();
    params.plan = workspace.plan;
    params.plan.tile_rows = choose_tile_rows(expert_rows, shape.splits_k, layer.fine_scales);
    params.schedule = {.tile_rows = params.plan.tile_rows, .splits_k = shape.splits_k};
    params.partials = workspace.partials;
    params.fine_scales = layer.fine_scales;

    const Tensor* packed = operands.packed.data();
    const auto add_gemm = [&](int gemm, int rows, int depth, bool is_gated, const Fp8Rows& input) {
      const WeightLayout layout{MatrixLayout::of(rows, depth), is_gated};
      params.gemms[gemm] = {.weights = weights_of(packed, layer, layout, device), .input = input};
      params.schedule.gemms[gemm] = {layout.tiles(), layout.matrix.k_blocks()};
      packed += kMatrixTensors;
    };
    if (layer.hidden_width > 0) {
      const bool is_gated = layer.activation.kind != ActivationKind::kRelu2;
      add_gemm(0, layer.hidden_width, layer.input_width, is_gated, input_rows(operands));
      add_gemm(1, layer.output_width, layer.hidden_width, false, workspace.hidden);
    } else {
      add_gemm(1, layer.output_width, layer.input_width, false, input_rows(operands));
    }
    // With more rows than this, quantizing them keeps DRAM busy.
    if (tokens * top_k <= int64_t{layer.experts} * kNarrowRows) {
      const Weights& first = params.gemms[layer.hidden_width > 0 ? 0 : 1].weights;
      params.prefetch = {.weights = first.data, .expert_bytes = first.layout.parts() * first.layout.matrix.bytes()};
    }
  }

  Fp8Rows input_rows(const Operands& operands) {
    if (!operands.x_scale) {
      quantize = {.input = x.half_rows(), .output = workspace.input, .rows = int(shape.tokens)};
      return workspace.input;
    }
    x_scale = *operands.x_scale;
    if (x_scale->dim() == 3) x_scale = torch::stable::reshape(*x_scale, {shape.tokens, x_scale->size(2)});
    if (shape.tokens * x_scale->stride(0) + x_scale->size(1) * x_scale->stride(1) > UINT32_MAX)
      x_scale = dense(*x_scale);
    return {.data = static_cast<uint8_t*>(x.data()),
            .scale = static_cast<float*>(x_scale->data_ptr()),
            .scale_row_stride = uint32_t(x_scale->stride(0)),
            .scale_group_stride = uint32_t(x_scale->size(1) == 1 ? 0 : x_scale->stride(1)),
            .stride = uint32_t(x.stride()),
            .width = x.width()};
  }
};

void run_counted(const Operands& operands, const Tensor& given_counts, int64_t rows, int64_t capacity) {
  const int experts = operands.descriptor.experts;
  require_type("counts", given_counts, operands.x.get_device_index(), {ScalarType::Int});
  require_shape("counts", given_counts, {experts});
  if (rows == 0) return;

  Call call(operands, rows, 1, capacity ? capacity : rows, false);
  const Tensor counts = dense(given_counts);
  const CountParams count{static_cast<const int*>(counts.data_ptr()), experts, int(capacity), int(rows),
                          call.params.plan};
  if (capacity) call.quantize.counts = count.counts, call.quantize.capacity = capacity;
  call.params.prefetch.routing.experts = experts;
  call.params.prefetch.counts = count.counts;
  launch_plan(count, call.quantize, call.stream);
  launch_layer(call.params, call.device, call.stream);
  call.out.write_back();
}

}  // namespace

void fused_moe(const Operands& operands, const RouterOutput& routing) {
  const int64_t tokens = check_operands(operands, 2, true)[0];
  const int device = operands.x.get_device_index();
  require(routing.ids.dim() == 2, "topk_ids: expected shape [tokens, top_k], got ", shape_of(routing.ids));
  const int64_t top_k = routing.ids.size(1);
  require_shape("topk_ids", routing.ids, {tokens, top_k});
  require_shape("topk_weights", routing.weights, {tokens, top_k});
  require_type("topk_ids", routing.ids, device, {ScalarType::Int, ScalarType::Long});
  require_type("topk_weights", routing.weights, device, {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half});
  if (routing.expert_map) require_type("expert_map", *routing.expert_map, device, {ScalarType::Int, ScalarType::Long});
  if (tokens == 0) return;
  require(top_k > 0, "topk_ids: expected at least one expert for each token, got shape ", shape_of(routing.ids));

  Call call(operands, tokens, top_k, tokens, true);
  const Workspace& workspace = call.workspace;
  const Tensor ids = dense(routing.ids), weights = dense(routing.weights);
  const std::optional<Tensor> expert_map =
      routing.expert_map ? std::optional(dense(*routing.expert_map)) : std::nullopt;
  call.params.prefetch.routing = {.ids = array_of(ids),
                                  .expert_map = expert_map ? array_of(*expert_map) : Array{},
                                  .id_limit = expert_map ? expert_map->numel() : call.shape.experts,
                                  .experts = call.shape.experts,
                                  .pairs = int(tokens * top_k)};
  const SortParams sort{.routing = call.params.prefetch.routing,
                        .weights = array_of(weights),
                        .top_k = int(top_k),
                        .row_of_pair = workspace.row_of_pair,
                        .token_of_row = workspace.token_of_row,
                        .weight_of_row = routing.weight_on_input ? workspace.weight_of_row : nullptr,
                        .plan = call.params.plan};
  call.params.gemms[0].gather = sort.token_of_row;
  call.params.gemms[0].input_weight = sort.weight_of_row;
  const CombineParams combine{.rows = workspace.unsummed,
                              .output = call.out.half_rows(),
                              .row_of_pair = sort.row_of_pair,
                              .weights = routing.weight_on_input ? Array{} : sort.weights,
                              .output_scale = routing.output_scale,
                              .tokens = int(tokens),
                              .top_k = int(top_k)};
  launch_plan(sort, call.quantize, call.stream);
  launch_layer(call.params, device, call.stream);
  launch_combine(combine, call.stream);
  call.out.write_back();
}

void masked_moe(const Operands& operands, const Tensor& counts) {
  const Shape rows = check_operands(operands, 3, true);
  require(rows[0] == operands.descriptor.experts, "x: expected ", operands.descriptor.experts, " experts, got ",
          rows[0]);
  run_counted(operands, counts, rows[0] * rows[1], rows[1]);
}

void grouped_gemm(const Operands& operands, const Tensor& counts) {
  run_counted(operands, counts, check_operands(operands, 2, false)[0], 0);
}

void pack(const Tensor& source, const Tensor& packed) {
  const int device = packed.get_device_index();
  require_type("source", source, device, {ScalarType::Byte});
  require_type("packed", packed, device, {ScalarType::Byte});
  require(source.dim() == 3, "source: expected shape [experts, rows, depth], got ", shape_of(source));
  const PackParams params{.source = static_cast<const uint8_t*>(source.data_ptr()),
                          .expert_stride = source.stride(0),
                          .row_stride = source.stride(1),
                          .column_stride = source.stride(2),
                          .experts = int(source.size(0)),
                          .rows = int(source.size(1)),
                          .depth = int(source.size(2)),
                          .packed = static_cast<uint8_t*>(packed.data_ptr()),
                          .packed_stride = packed.stride(0)};
  require_shape("packed", packed, {params.experts, MatrixLayout::of(params.rows, params.depth).bytes()});
  require(packed.stride(1) == 1 && params.packed_stride % kVectorBytes == 0 && is_aligned(params.packed, kVectorBytes),
          "packed: expected contiguous rows aligned to ", kVectorBytes, " bytes");
  const DeviceGuard guard(device);
  launch_pack(params, current_stream(device));
}

int64_t workspace_bytes(const std::vector<int64_t>& descriptor, int64_t tokens, int64_t top_k) {
  return Workspace(call_shape(Descriptor::parse(descriptor), tokens, top_k), nullptr).bytes();
}

}  // namespace fp8moe::bindings::sm90
