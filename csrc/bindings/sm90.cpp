// The sm90 back end's calls and packing.
#include <torch/csrc/stable/library.h>

#include "bindings/layer_ops.h"
#include "sm90/workspace.h"

namespace fp8moe::bindings {
namespace {

using namespace fp8moe::sm90;

Weights weights_of(const Operands& operands, int first, WeightLayout layout) {
  const auto table = [&](int index, ScalarType type, int64_t per_expert, bool is_optional) {
    return packed_table(operands, first + index, type, per_expert, is_optional);
  };
  const Descriptor& layer = operands.descriptor;
  const int64_t columns = int64_t{layout.tiles()} * kTileColumns, row_scales = layout.matrix.k_blocks() * kBlockScales;
  const int scale_rows = layer.fine_scales ? operands.packed[first + 1].size(1) : layout.tiles();
  return {
      .data = static_cast<const uint8_t*>(table(0, ScalarType::Byte, layout.parts() * layout.matrix.bytes(), false)),
      .block_scale = static_cast<const float*>(table(1, ScalarType::Float, scale_rows * row_scales, false)),
      .scale_row = static_cast<const int*>(table(2, ScalarType::Int, columns, !layer.fine_scales)),
      .row_scale = static_cast<const float*>(table(3, ScalarType::Float, columns, true)),
      .bias = static_cast<const float*>(table(4, ScalarType::Float, columns, true)),
      .layout = layout,
      .scale_rows = scale_rows};
}

CallShape needs_of(const Operands& operands, const Batch& batch) {
  CallShape needs = call_shape(operands.descriptor, batch.tokens, batch.top_k);
  needs.routes = batch.kind == Batch::Kind::kRouted;
  needs.converts_input = !operands.x_scale;
  needs.splits_k &= batch.expert_rows <= kNarrowRows;
  return needs;
}

struct Call : CallBase<Workspace> {
  static constexpr int kMatrixTensors = 5;
  static constexpr Overlap kOverlap = Overlap::kEarly;

  VectorRows x;
  std::optional<QuantizedRows> quantized;
  QuantizeRowsParams quantize{};
  LayerParams params{};

  Call(const Operands& operands, const Batch& batch)
      : CallBase(operands, needs_of(operands, batch)), x(operands.x, operands.x_scale ? kGroup : kVectorBytes) {
    if (operands.x_scale) {
      quantized.emplace(x, *operands.x_scale, shape.tokens);
    } else {
      quantize = {.input = x.half_rows(), .output = workspace.input, .rows = int(shape.tokens)};
    }
    const Fp8Rows& tokens = quantized ? quantized->rows : workspace.input;
    const Descriptor& layer = operands.descriptor;
    params.activation = layer.activation;
    params.output = shape.routes ? workspace.unsummed : out.half_rows();
    params.plan = workspace.plan;
    params.plan.tile_rows = choose_tile_rows(batch.expert_rows, shape.splits_k, layer.fine_scales);
    params.schedule = {.tile_rows = params.plan.tile_rows, .splits_k = shape.splits_k};
    params.partials = workspace.partials;
    params.fine_scales = layer.fine_scales;

    int first_tensor = 0;
    const auto add_gemm = [&](int gemm, int rows, int depth, bool is_gated, const Fp8Rows& input) {
      const WeightLayout layout{MatrixLayout::of(rows, depth), is_gated};
      params.gemms[gemm] = {.weights = weights_of(operands, first_tensor, layout), .input = input};
      params.schedule.gemms[gemm] = {layout.tiles(), layout.matrix.k_blocks()};
      first_tensor += kMatrixTensors;
    };
    if (layer.hidden_width > 0) {
      const bool is_gated = layer.activation.kind != ActivationKind::kRelu2;
      add_gemm(0, layer.hidden_width, layer.input_width, is_gated, tokens);
      add_gemm(1, layer.output_width, layer.hidden_width, false, workspace.hidden);
    } else {
      add_gemm(1, layer.output_width, layer.input_width, false, tokens);
    }
    // With more rows than this, quantizing them keeps DRAM busy.
    if (shape.rows() <= int64_t{layer.experts} * kNarrowRows) {
      const Weights& first = params.gemms[layer.hidden_width > 0 ? 0 : 1].weights;
      params.prefetch = {.weights = first.data, .expert_bytes = first.layout.parts() * first.layout.matrix.bytes()};
    }
  }

  void run(const SortParams& sort) {
    params.prefetch.routing = sort.routing;
    launch_plan(sort, quantize, stream);
    launch_layer(params, device, stream);
  }

  void run(const CountParams& count) {
    if (count.capacity) quantize.counts = count.counts, quantize.capacity = count.capacity;
    params.prefetch.routing.experts = count.experts;
    params.prefetch.counts = count.counts;
    launch_plan(count, quantize, stream);
    launch_layer(params, device, stream);
  }
};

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

}  // namespace

const NativeBackend kSm90Backend = LayerOps<Call>::kBackend;

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CUDA, library) { library.impl("_sm90_pack", TORCH_BOX(&pack)); }

}  // namespace fp8moe::bindings
