// The CUDA side of the ops that lay out scales. Python allocates the results.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "bindings/quantized.h"

namespace fp8moe::bindings {
namespace {

using namespace quant;
using torch::stable::accelerator::DeviceGuard;

SwizzleParams swizzle_params(const Tensor& plain, const Tensor& swizzled, int64_t spare_rows) {
  const int device = plain.get_device_index();
  require_type("plain", plain, device, {ScalarType::Byte});
  SwizzleParams params{.plain = stack_of("plain", plain, device, Element::kE8m0),
                       .matrices = count_of("matrices", plain.size(0)),
                       .rows = count_of("rows", plain.size(1)),
                       .columns = count_of("cols", plain.size(2))};
  params.row_blocks = count_of("padded rows", params.rows + spare_rows) / kSwizzleRows;
  params.swizzled =
      vectors_of<uint8_t>("swizzled", swizzled, device, {ScalarType::Byte},
                          {params.matrices, swizzled_bytes(params.row_blocks * kSwizzleRows, params.columns)});
  return params;
}

template <void (*kLaunch)(const SwizzleParams&, Stream)>
void move_scales(const Tensor& plain, const Tensor& swizzled) {
  const SwizzleParams params = swizzle_params(plain, swizzled, kSwizzleRows - 1);
  const DeviceGuard guard(plain.get_device_index());
  if (plain.numel() > 0) kLaunch(params, current_stream(plain.get_device_index()));
}

void swizzle(const Tensor& plain, const Tensor& swizzled) { move_scales<launch_swizzle>(plain, swizzled); }
void unswizzle(const Tensor& swizzled, const Tensor& plain) { move_scales<launch_unswizzle>(plain, swizzled); }

void swizzle_experts(const Tensor& plain, const Tensor& counts, const Tensor& swizzled, const Tensor& starts) {
  const int device = plain.get_device_index();
  require_type("counts", counts, device, {ScalarType::Int});
  require(counts.dim() == 1 && counts.is_contiguous(), "counts: expected a contiguous vector, got ", shape_of(counts));
  const SwizzleParams params = swizzle_params(plain, swizzled, counts.numel() * (kSwizzleRows - 1));
  require(params.matrices == 1, "plain: expected one matrix, got ", params.matrices);
  const Shape shape{counts.numel() + 1};
  int* const swizzled_starts = vectors_of<int>("starts", starts, device, {ScalarType::Int}, shape);
  const DeviceGuard guard(device);
  const Tensor plain_starts = torch::stable::new_empty(starts, shape);
  const ExpertRows experts{static_cast<const int*>(counts.data_ptr()), int(counts.numel()),
                           static_cast<int*>(plain_starts.data_ptr()), swizzled_starts};
  launch_swizzle_experts(params, experts, current_stream(device));
}

// An int32 `out` gets packed exponents.
void transpose_scales(const Tensor& scale, int64_t rows, int64_t height, const Tensor& out) {
  const int device = scale.get_device_index();
  require(scale.dim() == 3, "scale: expected shape [matrices, rows, columns], got ", shape_of(scale));
  TransposeParams params{.matrices = count_of("matrices", scale.size(0)),
                         .rows = count_of("rows", rows),
                         .padded_rows = count_of("rows", round_up(rows, kVectorBytes / 4)),
                         .columns = count_of("columns", scale.size(2)),
                         .packs_exponents = out.scalar_type() == ScalarType::Int};
  params.grid = scale_grid(scale, device, params.matrices, rows, height, params.columns);
  params.words = ceil_div(params.columns, params.packs_exponents ? 4 : 1);
  params.output = vectors_of<uint32_t>("out", out, device, {ScalarType::Float, ScalarType::Int},
                                       {params.matrices, params.words, params.padded_rows});
  const DeviceGuard guard(device);
  if (out.numel() > 0) launch_transpose_scales(params, current_stream(device));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CUDA, library) {
  library.impl("_swizzle", TORCH_BOX(&swizzle));
  library.impl("_unswizzle", TORCH_BOX(&unswizzle));
  library.impl("_swizzle_experts", TORCH_BOX(&swizzle_experts));
  library.impl("_transpose_scales", TORCH_BOX(&transpose_scales));
}

}  // namespace fp8moe::bindings
