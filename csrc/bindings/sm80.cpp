// The sm80 back end's calls and packing.
#include <torch/csrc/stable/library.h>

#include "bindings/weight_only.h"
#include "sm80/workspace.h"

namespace fp8moe::bindings {
namespace {

using namespace fp8moe::sm80;

// Descriptor::extra is the shared memory that a CTA may have, and then each matrix's fields.
struct Call : CallBase<Workspace> {
  static constexpr int kMatrixTensors = kWeightOnlyTensors;

  HalfTokens tokens;
  Gpu gpu;
  TileId tile;
  SideJobs jobs{};
  LayerParams params{};

  Call(const Operands& operands, const Batch& batch)
      : CallBase(operands, weight_only_needs(operands, batch)),
        tokens(operands, shape, workspace.input),
        gpu(describe_gpu(device)) {
    const Descriptor& layer = operands.descriptor;
    const int first_gemm = layer.hidden_width > 0 ? 0 : 1;
    require(int(layer.extra.size()) == 1 + (kGemms - first_gemm) * kMatrixFields && layer.extra[0] >= kSmallSharedBytes,
            "descriptor: expected one made by a pack op");
    gpu.shared_bytes = std::min<int64_t>(gpu.shared_bytes, layer.extra[0]);

    jobs.dequantize = tokens.dequantize;
    const HalfRows results = shape.routes ? workspace.unsummed : out.half_rows();
    for (int gemm = first_gemm; gemm < kGemms; ++gemm) {
      const PackedMatrix matrix = packed_matrix(operands, gemm, layer.extra.subspan(1));
      params.schedule.gemms[gemm] = matrix.shape;
      params.gemms[gemm] = {.weights = matrix.weights,
                            .input = gemm == first_gemm ? tokens.rows : workspace.hidden,
                            .output = gemm == 0 ? workspace.hidden : results};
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

  void run(const SortParams& sort, const CombineParams& combine) {
    jobs.routing = sort.routing;
    launch_plan(sort, jobs, stream);
    launch_layer(params, tile, gpu, stream);
    launch_combine<Overlap::kNone>(combine, stream);
  }

  void run(const CountParams& count) {
    jobs.routing.experts = count.experts;
    jobs.counts = count.counts;
    jobs.dequantize = tokens.dequantize_counted(count);
    launch_plan(count, jobs, stream);
    launch_layer(params, tile, gpu, stream);
  }

  void run_linear(const Operands& operands, const CountParams& whole) {
    const Descriptor& layer = operands.descriptor;
    Weights& weights = params.gemms[1].weights;
    jobs.weights = nullptr;
    const auto dense_shape = choose_dense(gpu.multiprocessors, block_bytes(weights.decoder), whole.rows,
                                          params.schedule.gemms[1], layer.dense_choice());
    if (!dense_shape) {
      weights.bias = whole.bias_table;
      return run(whole);
    }
    if (operands.x_scale) launch_plan(whole, jobs, stream);  // for its side job
    launch_dense({*dense_shape, DenseGrid(*dense_shape), params, {out.half_rows(), whole.bias}, workspace.partials},
                 device, stream);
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
