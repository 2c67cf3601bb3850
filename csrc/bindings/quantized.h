// From stacks of matrices, plain or quantized, to the views that the kernels in quant/ take.
#pragma once

#include "bindings/tensors.h"
#include "quant/arguments.h"
#include "quant/swizzle.h"

namespace fp8moe::bindings {

inline quant::Element element_of(const Tensor& tensor, quant::Element of_bytes) {
  switch (tensor.scalar_type()) {
    case ScalarType::BFloat16:
      return quant::Element::kBf16;
    case ScalarType::Half:
      return quant::Element::kFp16;
    case ScalarType::Float:
      return quant::Element::kFp32;
    case ScalarType::Float8_e4m3fn:
      return quant::Element::kE4m3;
    default:
      return of_bytes;
  }
}

inline uint32_t count_of(const char* name, int64_t count) {
  require(count >= 0 && count <= INT32_MAX, name, ": expected a size from 0 to 2^31 - 1, got ", count);
  return count;
}

inline void require_stack(const char* name, const Tensor& tensor, int device) {
  require_type(
      name, tensor, device,
      {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half, ScalarType::Float8_e4m3fn, ScalarType::Byte});
}

inline quant::Stack stack_of(const char* name, const Tensor& tensor, int device, quant::Element of_bytes) {
  require_stack(name, tensor, device);
  require(tensor.dim() == 3, name, ": expected shape [matrices, rows, columns], got ", shape_of(tensor));
  return {tensor.data_ptr(), tensor.stride(0), tensor.stride(1), tensor.stride(2), element_of(tensor, of_bytes)};
}

// The data of a contiguous tensor that is accessed in vectors.
template <class T>
T* vectors_of(const char* name, const Tensor& tensor, int device, std::initializer_list<ScalarType> types,
              const Shape& shape) {
  require_type(name, tensor, device, types);
  require_shape(name, tensor, shape);
  require(tensor.is_contiguous() && is_aligned(tensor.data_ptr(), kVectorBytes), name,
          ": expected a contiguous tensor, aligned to ", kVectorBytes, " bytes");
  return static_cast<T*>(tensor.data_ptr());
}

inline int64_t swizzled_bytes(int64_t rows, int64_t columns) {
  return round_up(rows, quant::kSwizzleRows) * round_up(columns, quant::kSwizzleColumns);
}

// `scale` is [matrices, rows / height, columns], or [matrices, bytes] if it is swizzled.
inline quant::ScaleGrid scale_grid(const Tensor& scale, int device, int64_t matrices, int64_t rows, int64_t height,
                                   int64_t columns) {
  require(count_of("height", height) > 0, "height: expected at least 1, got ", height);
  if (scale.dim() != 2) {
    require_shape("scale", scale, {matrices, ceil_div(rows, height), columns});
    return {stack_of("scale", scale, device, quant::Element::kE8m0), Divisor(height), 0};
  }
  require_stack("scale", scale, device);
  require_shape("scale", scale, {matrices, swizzled_bytes(rows, columns)});
  require(scale.stride(1) == 1, "scale: expected swizzled bytes to be contiguous, got stride ", scale.stride(1));
  const quant::Stack bytes{scale.data_ptr(), scale.stride(0), 0, 1, element_of(scale, quant::Element::kE8m0)};
  return {bytes, Divisor(1), uint32_t(ceil_div(columns, quant::kSwizzleColumns))};
}

}  // namespace fp8moe::bindings
