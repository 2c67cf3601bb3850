// The sm80 back end's calls and packing.
#include <torch/csrc/stable/library.h>

#include "bindings/layer_ops.h"
#include "sm80/workspace.h"

namespace fp8moe::bindings {
namespace {

using namespace fp8moe::sm80;

// Descriptor::extra is the shared memory that a CTA may have, and then each matrix's decoder and scale period.
constexpr int kMatrixFields = 2;

DecoderId decoder_of(int64_t id) {
  require(id >= 0 && id <= int(DecoderId::kMxfp4), "expected a decoder from 0 to ", int(DecoderId::kMxfp4), ", got ",
          id);
  return DecoderId(id);
}

bool has_row_exponents(DecoderId id) {
  return with_decoder(id, []<class Decoder>(Decoder) { return Decoder::kScaling == Scaling::kExponent; });
}

CallShape needs_of(const Operands& operands, const Batch& batch) {
  CallShape needs = call_shape(operands.descriptor, batch.tokens, batch.top_k);
  needs.routes = batch.kind == Batch::Kind::kRouted;
  needs.converts_input = operands.x_scale.has_value();
  return needs;
}

// The GEMMs read x where it lies. Only the combine is sure to write `out` after they have finished.
Tensor stable_input(const Operands& operands, const CallShape& shape) {
  const bool is_at_risk = !shape.routes && !shape.converts_input && may_overlap(operands.x, operands.out);
  return is_at_risk ? torch::stable::clone(operands.x) : operands.x;
}

struct Call : CallBase<Workspace> {
  static constexpr int kMatrixTensors = 3;

  VectorRows x;
  std::optional<QuantizedRows> quantized;
  Gpu gpu;
  TileId tile;
  SideJobs jobs{};
  LayerParams params{};

  Call(const Operands& operands, const Batch& batch)
      : CallBase(operands, needs_of(operands, batch)),
        x(stable_input(operands, shape), kVectorBytes),
        gpu(describe_gpu(device)) {
    const Descriptor& layer = operands.descriptor;
    const int first_gemm = layer.hidden_width > 0 ? 0 : 1;
    require(int(layer.extra.size()) == 1 + (kGemms - first_gemm) * kMatrixFields && layer.extra[0] >= kSmallSharedBytes,
            "descriptor: expected one made by a pack op");
    gpu.shared_bytes = std::min<int64_t>(gpu.shared_bytes, layer.extra[0]);

    if (operands.x_scale) {
      quantized.emplace(x, *operands.x_scale, shape.tokens);
      jobs = {.quantized = quantized->rows, .dequantized = workspace.input, .rows = int(shape.tokens)};
    }
    const HalfRows tokens = quantized ? workspace.input : x.half_rows();
    const HalfRows results = shape.routes ? workspace.unsummed : out.half_rows();
    if (first_gemm == 0) {
      const int parts = layer.activation.kind == ActivationKind::kRelu2 ? 1 : 2;
      set_gemm(0, operands, 0, parts * layer.hidden_width, layer.input_width, tokens, workspace.hidden);
      set_gemm(1, operands, 1, layer.output_width, layer.hidden_width, workspace.hidden, results);
    } else {
      set_gemm(1, operands, 0, layer.output_width, layer.input_width, tokens, results);
    }

    const DecoderId first = params.gemms[first_gemm].weights.decoder;
    // A masked call's capacity says little of its counts, which are those of decoding.
    const bool allows_wide =
        has_wide_tile(first) && has_wide_tile(params.gemms[1].weights.decoder) && batch.kind != Batch::Kind::kMasked;
    const float mean_rows = float(shape.rows()) / std::max<int64_t>(batch.id_limit, 1);
    tile = choose_tile(gpu, first, mean_rows, batch.expert_rows, allows_wide);
    params.activation = layer.activation;
    params.plan = workspace.plan;
    params.plan.tile_rows = tile_rows(tile);
    params.schedule.splits_k = shape.splits_k;
    if (tile != TileId::kWide) {
      const auto [slabs, chunks] = params.schedule.gemms[first_gemm];
      jobs.weights = params.gemms[first_gemm].weights.blocks;
      jobs.expert_bytes = int64_t{slabs} * chunks * block_bytes(first);
    }
  }

  void set_gemm(int gemm, const Operands& operands, int matrix, int rows, int columns, const HalfRows& input,
                const HalfRows& output) {
    const GemmShape size{ceil_div(rows, kSlabRows), ceil_div(columns, kChunk)};
    const auto table = [&](int index, ScalarType type, int64_t per_slab, bool is_optional) {
      return packed_table(operands, matrix * kMatrixTensors + index, type, size.slabs * per_slab, is_optional);
    };
    const auto fields = operands.descriptor.extra.subspan(1 + matrix * kMatrixFields);
    const DecoderId decoder = decoder_of(fields[0]);
    const Tensor& row_scale = operands.packed[matrix * kMatrixTensors + 1];
    const int groups = row_scale.dim() == 4 && row_scale.size(2) == 1 ? 1 : kRowGroups;
    const ScalarType scale_type = has_row_exponents(decoder) ? ScalarType::Byte : ScalarType::Float;
    const void* blocks = table(0, ScalarType::Byte, int64_t{size.chunks} * block_bytes(decoder), false);
    params.schedule.gemms[gemm] = size;
    params.gemms[gemm] = {.weights = {.blocks = static_cast<const uint8_t*>(blocks),
                                      .row_scale = table(1, scale_type, groups * kGroupRows, false),
                                      .bias = static_cast<const float*>(table(2, ScalarType::Float, kSlabRows, true)),
                                      .row_scale_groups = groups,
                                      .scale_period = int(fields[1]),
                                      .decoder = decoder},
                          .input = input,
                          .output = output};
  }

  void run(const SortParams& sort, const CombineParams& combine) {
    jobs.routing = sort.routing;
    launch_plan(sort, jobs, stream);
    launch_layer(params, tile, gpu, stream);
    launch_combine<Overlap::kNone>(combine, stream);
  }

  void run(const CountParams& count) {
    jobs.routing.experts = count.experts;
    jobs.counts = count.counts;
    jobs.capacity = count.capacity;
    launch_plan(count, jobs, stream);
    launch_layer(params, tile, gpu, stream);
  }
};

Strided strided(const Tensor& tensor) {
  return {tensor.data_ptr(), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
}

// Packs one piece of a matrix, whose rows begin at `first_row`. One scale covers scale_height x scale_width values.
void pack(const Tensor& source, const std::optional<Tensor>& scale, int64_t scale_height, int64_t scale_width,
          int64_t decoder_id, int64_t first_row, int64_t gate_rows, int64_t panel_slabs, const Tensor& data,
          const Tensor& row_scale) {
  const int device = data.get_device_index();
  require_type("source", source, device, {ScalarType::Byte});
  require_type("data", data, device, {ScalarType::Byte});
  require(source.dim() == 3 && data.dim() == 4 && data.is_contiguous() && is_aligned(data.data_ptr(), kVectorBytes),
          "expected source [experts, rows, bytes] and contiguous data [experts, slabs, chunks, bytes], got ",
          shape_of(source), " and ", shape_of(data));
  require(panel_slabs >= 1 && panel_slabs <= kWarps, "panel_slabs: expected 1 to ", kWarps, ", got ", panel_slabs);
  const DecoderId decoder = decoder_of(decoder_id);
  PackParams params{.codes = strided(source),
                    .scale_height = 1,
                    .scale_width = 1,
                    .experts = int(source.size(0)),
                    .rows = int(source.size(1)),
                    .first_row = int(first_row),
                    .gate_rows = int(gate_rows),
                    .panel_slabs = int(panel_slabs),
                    .blocks = static_cast<uint8_t*>(data.data_ptr())};
  with_decoder(decoder, [&]<class Decoder>(Decoder) {
    params.columns = source.size(2) * 8 / Decoder::Codes::kBits;
    if (Decoder::kScaling == Scaling::kNone) return;
    require(scale && scale_height > 0 && scale_width > 0,
            "scale: expected a grid of scales and the size of its blocks");
    require_type("scale", *scale, device,
                 {Decoder::kScaling == Scaling::kFloat ? ScalarType::Float : ScalarType::Byte});
    require_shape("scale", *scale,
                  {params.experts, ceil_div(params.rows, scale_height), ceil_div(params.columns, scale_width)});
    params.scales = strided(*scale), params.scale_height = scale_height, params.scale_width = scale_width;
  });
  params.shape = {int(data.size(1)), ceil_div(params.columns, kChunk)};
  require_shape("data", data, {params.experts, params.shape.slabs, params.shape.chunks, block_bytes(decoder)});
  const int64_t matrix_rows = gate_rows > 0 ? 2 * gate_rows : first_row + params.rows;
  require(first_row >= 0 && gate_rows >= 0 && first_row + params.rows <= matrix_rows &&
              matrix_rows <= data.size(1) * kSlabRows,
          "data: it has no room for ", params.rows, " rows from row ", first_row);
  if (has_row_exponents(decoder)) {
    require_type("row_scale", row_scale, device, {ScalarType::Byte});
    require_shape("row_scale", row_scale, {params.experts, params.shape.slabs, kRowGroups, kGroupRows});
    require(row_scale.is_contiguous(), "row_scale: expected a contiguous tensor");
    params.row_exponent = static_cast<uint8_t*>(row_scale.data_ptr());
  }
  const DeviceGuard guard(device);
  launch_pack(params, decoder, current_stream(device));
}

}  // namespace

const NativeBackend kSm80Backend = LayerOps<Call>::kBackend;

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CUDA, library) { library.impl("_sm80_pack", TORCH_BOX(&pack)); }

}  // namespace fp8moe::bindings
