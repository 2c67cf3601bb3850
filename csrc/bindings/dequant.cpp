// Packs weights for the weight-only kernels, on sm80 and sm90 alike.
#include <torch/csrc/stable/library.h>

#include "bindings/dequant.h"

namespace fp8moe::bindings {
namespace {

using namespace dequant;

Strided strided(const Tensor& tensor) {
  return {tensor.data_ptr(), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
}

// Packs one piece of a matrix, whose rows begin at `first_row`. One scale covers scale_height x scale_width values.
void pack(const Tensor& source, const std::optional<Tensor>& scale, const std::optional<Tensor>& zero_point,
          int64_t scale_height, int64_t scale_width, int64_t decoder_id, int64_t first_row, int64_t gate_rows,
          int64_t panel_slabs, const Tensor& data, const Tensor& row_scale, const Tensor& records) {
  const int device = data.get_device_index();
  require_type("source", source, device, {ScalarType::Byte});
  require_type("data", data, device, {ScalarType::Byte});
  require(source.dim() == 3 && data.dim() == 4 && data.is_contiguous() && is_aligned(data.data_ptr(), kVectorBytes),
          "expected source [experts, rows, bytes] and contiguous data [experts, slabs, chunks, bytes], got ",
          shape_of(source), " and ", shape_of(data));
  require(panel_slabs >= 1 && panel_slabs <= kMostPanelSlabs, "panel_slabs: expected 1 to ", kMostPanelSlabs, ", got ",
          panel_slabs);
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
                 {std::is_same_v<typename Decoder::Scale, float> ? ScalarType::Float : ScalarType::Byte});
    require_shape("scale", *scale,
                  {params.experts, ceil_div(params.rows, scale_height), ceil_div(params.columns, scale_width)});
    params.scales = strided(*scale), params.scale_height = scale_height, params.scale_width = scale_width;
  });
  if (zero_point) {
    require(decoder == DecoderId::kInt4ZeroPoints, "zero_point: this decoder has none");
    require_type("zero_point", *zero_point, device, {ScalarType::Byte});
    require_shape("zero_point", *zero_point, {scale->size(0), scale->size(1), scale->size(2)});
    params.zero_points = strided(*zero_point);
  }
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
  if (const int bytes = record_bytes(decoder); bytes > 0) {
    require_type("records", records, device, {ScalarType::Byte});
    require(records.dim() == 4 && records.is_contiguous() && is_aligned(records.data_ptr(), kVectorBytes) &&
                records.size(2) > 0 && params.shape.chunks * kChunkSpans % records.size(2) == 0,
            "records: expected contiguous [experts, slabs, groups, bytes], got ", shape_of(records));
    require_shape("records", records, {params.experts, params.shape.slabs, records.size(2), bytes});
    params.records = static_cast<uint8_t*>(records.data_ptr()), params.slab_records = records.size(2);
  }
  const DeviceGuard guard(device);
  launch_pack(params, decoder, current_stream(device));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CUDA, library) { library.impl("_weight_only_pack", TORCH_BOX(&pack)); }

}  // namespace fp8moe::bindings
