// The CUDA side of quantize, convert and dequantize. Python allocates the results, and keeps empty tensors to itself.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "bindings/quantized.h"

namespace fp8moe::bindings {
namespace {

using namespace quant;
using torch::stable::accelerator::DeviceGuard;
using OptionalTensor = std::optional<Tensor>;
using OptionalInt = std::optional<int64_t>;

bool has_aligned_pieces(const Source& source, int element_bytes) {
  const Stack& values = source.values;
  const int piece_bytes = values.type == Element::kE2m1 ? kPieceValues / 2 : kPieceValues * element_bytes;
  const int vector_bytes = std::min(piece_bytes, kVectorBytes);
  const auto steps_evenly = [&](int64_t size, int64_t stride) {
    return size == 1 || stride * element_bytes % vector_bytes == 0;
  };
  return source.extent.has_whole_pieces() && values.column_stride == 1 && is_aligned(values.data, vector_bytes) &&
         steps_evenly(source.extent.rows, values.row_stride) &&
         steps_evenly(source.extent.matrices, values.matrix_stride);
}

Element element_for(CodeType codes) {
  switch (codes) {
    case CodeType::kE4m3:
      return Element::kE4m3;
    case CodeType::kE2m1:
      return Element::kE2m1;
  }
  throw std::logic_error("fp8moe: no kernel reads this type of code");
}

// `code_type` is absent for floats. One scale covers height x width values.
Source source_of(const Tensor& values, OptionalInt code_type, const OptionalTensor& scale,
                 const OptionalTensor& global_scale, int64_t height, int64_t width) {
  const int device = values.get_device_index();
  Source source{.values = stack_of("values", values, device, Element::kE2m1)};
  require(code_type ? source.values.type == element_for(member_of<CodeType>("code_type", *code_type))
                    : !source.is_quantized(),
          "code_type: it is not that of values, which are ", values.scalar_type());
  require(values.numel() > 0, "values: expected no empty dimension, got ", shape_of(values));
  const int64_t columns = values.size(2) * (source.values.type == Element::kE2m1 ? 2 : 1);
  const Extent& extent = source.extent = {count_of("matrices", values.size(0)), count_of("N", values.size(1)),
                                          count_of("K / 8", ceil_div(columns, kPieceValues)), columns};
  source.has_aligned_pieces = has_aligned_pieces(source, values.element_size());
  if (!source.is_quantized()) return source;

  require(scale.has_value(), "scale: expected the scales of quantized values, got None");
  require(width >= columns || (width > 0 && width % kPieceValues == 0), "width: expected a whole row or a multiple of ",
          kPieceValues, ", got ", width);
  source.scale_pieces = Divisor(ceil_div(std::min(width, columns), kPieceValues));
  const int64_t scale_columns = ceil_div(extent.pieces, source.scale_pieces.value());
  source.grid = scale_grid(*scale, device, extent.matrices, extent.rows, height, scale_columns);
  if (global_scale) {
    require_type("global_scale", *global_scale, device, {ScalarType::Float});
    require_shape("global_scale", *global_scale, {extent.matrices});
    require(global_scale->is_contiguous(), "global_scale: expected a contiguous tensor");
    source.global_scales = static_cast<const float*>(global_scale->data_ptr());
  }
  return source;
}

Shape scales_shape(const FormatTraits& format, const Extent& extent, bool swizzles) {
  if (format.scale_rows == 0) return {extent.matrices};
  const int64_t columns = format.scale_columns ? ceil_div(extent.columns, format.scale_columns) : 1;
  if (swizzles) return {extent.matrices, swizzled_bytes(extent.rows, columns)};
  return {extent.matrices, ceil_div(extent.rows, format.scale_rows), columns};
}

// With `is_given`, fp8_tensor's scales or nvfp4's global scales are in their output already.
void quantize(const Tensor& values, OptionalInt code_type, const OptionalTensor& scale,
              const OptionalTensor& global_scale, int64_t height, int64_t width, int64_t format_id, int64_t rounding_id,
              bool is_given, const Tensor& codes, const Tensor& scales, const OptionalTensor& global_scales) {
  const int device = values.get_device_index();
  const Format format = member_of<Format>("format", format_id);
  const FormatTraits traits = traits_of(format);
  const int values_per_byte = 8 / traits.code_bits;
  QuantizeParams params{.source = source_of(values, code_type, scale, global_scale, height, width),
                        .format = format,
                        .rounding = member_of<Rounding>("rounding", rounding_id),
                        .swizzles = traits.has_byte_scales && scales.dim() == 2};
  const Extent& extent = params.source.extent;
  require(extent.columns % values_per_byte == 0, "values: expected an even K, got ", extent.columns);
  const std::initializer_list<ScalarType> bytes{ScalarType::Byte, ScalarType::Float8_e4m3fn}, floats{ScalarType::Float};
  params.codes = vectors_of<uint8_t>("codes", codes, device, bytes,
                                     {extent.matrices, extent.rows, extent.columns / values_per_byte});
  params.scales = vectors_of<void>("scales", scales, device, traits.has_byte_scales ? bytes : floats,
                                   scales_shape(traits, extent, params.swizzles));

  const DeviceGuard guard(device);
  const Stream stream = current_stream(device);
  OptionalTensor maxima;
  if (traits.has_matrix_scale) {
    require(!traits.has_global_scale || global_scales, "global_scales: expected a tensor for this format, got None");
    const Tensor& matrix_scales = traits.has_global_scale ? *global_scales : scales;
    const Shape shape{extent.matrices};
    params.matrix_scales = vectors_of<float>("global_scales", matrix_scales, device, floats, shape);
    if (!is_given) {
      maxima = torch::stable::new_zeros(matrix_scales, shape);
      params.maxima = static_cast<uint32_t*>(maxima->data_ptr());
      launch_matrix_maxima(params, stream);
    }
  }
  if (format == Format::kFp8Tensor) return launch_quantize_matrices(params, stream);
  if (format == Format::kFp8Channel) return launch_quantize_rows(params, stream);
  if (format == Format::kFp8Block) return launch_quantize_blocks(params, stream);
  launch_quantize_groups(params, stream);
}

void dequantize(const Tensor& values, OptionalInt code_type, const OptionalTensor& scale,
                const OptionalTensor& global_scale, int64_t height, int64_t width, const Tensor& out) {
  const int device = values.get_device_index();
  require_type("values", values, device, {ScalarType::Float8_e4m3fn, ScalarType::Byte});
  const Source source = source_of(values, code_type, scale, global_scale, height, width);
  void* const output = vectors_of<void>("out", out, device, {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half},
                                        {source.extent.matrices, source.extent.rows, source.extent.columns});
  const DeviceGuard guard(device);
  launch_dequantize(source, output, element_of(out, Element::kFp32), current_stream(device));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CUDA, library) {
  library.impl("_quantize", TORCH_BOX(&quantize));
  library.impl("_dequantize", TORCH_BOX(&dequantize));
}

}  // namespace fp8moe::bindings
