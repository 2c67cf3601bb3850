// From torch's tensors to the kernels' views of them.
//
// The Python layer explains mistakes at length. The checks here keep a direct call of an op within its tensors.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "common/math.h"
#include "common/params.h"

namespace fp8moe::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::vector<int64_t>;

inline std::ostream& operator<<(std::ostream& text, const Shape& shape) {
  text << '[';
  for (size_t i = 0; i < shape.size(); ++i) text << (i ? ", " : "") << shape[i];
  return text << ']';
}

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (holds) return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

// `name` is the argument that holds its number.
template <class Enum>
Enum member_of(const char* name, int64_t number) {
  constexpr int kCount = member_count(Enum{});
  require(number >= 0 && number < kCount, name, ": expected a number from 0 to ", kCount - 1, ", got ", number);
  return Enum(number);
}

inline Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

inline void require_shape(const char* name, const Tensor& tensor, const Shape& expected) {
  const Shape shape = shape_of(tensor);
  require(shape == expected, name, ": expected shape ", expected, ", got ", shape);
}

inline void require_type(const char* name, const Tensor& tensor, int device, std::initializer_list<ScalarType> types) {
  require(tensor.is_cuda() && tensor.get_device_index() == device, name, ": expected a tensor on cuda:", device,
          ", got one on another device");
  const ScalarType type = tensor.scalar_type();
  require(std::ranges::count(types, type) > 0, name, ": expected dtype ", *types.begin(),
          types.size() > 1 ? " or the like" : "", ", got ", type);
}

inline bool is_aligned(const void* pointer, int bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

inline Scalar scalar_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::BFloat16:
      return Scalar::kBf16;
    case ScalarType::Half:
      return Scalar::kFp16;
    case ScalarType::Int:
      return Scalar::kInt32;
    case ScalarType::Long:
      return Scalar::kInt64;
    default:
      return Scalar::kFp32;
  }
}

inline Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

struct ByteRange {
  uintptr_t begin, end;

  bool meets(const ByteRange& other) const { return begin < other.end && other.begin < end; }
};

// From its first element to its last.
inline ByteRange range_of(const Tensor& tensor) {
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  int64_t last = 0;
  for (int axis = 0; axis < tensor.dim(); ++axis) last += (tensor.size(axis) - 1) * tensor.stride(axis);
  return {begin, begin + (last + 1) * tensor.element_size()};
}

inline bool may_overlap(const Tensor& a, const Tensor& b) { return range_of(a).meets(range_of(b)); }

inline Tensor apart_from(const Tensor& out, const Tensor& input) {
  return may_overlap(input, out) ? torch::stable::clone(input) : input;
}

inline Array array_of(const Tensor& contiguous_tensor) {
  return {contiguous_tensor.data_ptr(), scalar_of(contiguous_tensor)};
}

// A tensor as evenly spaced rows of whole, aligned vectors. One that is not laid out so is copied and zero-padded.
class VectorRows {
 public:
  VectorRows(const Tensor& tensor, int width_multiple_bytes) : given_(tensor), rows_(tensor), last_(tensor.dim() - 1) {
    const int vector = kVectorBytes / tensor.element_size(), multiple = width_multiple_bytes / tensor.element_size();
    const int64_t width = tensor.size(last_), stride = tensor.stride(last_ - 1);
    is_copy_ = tensor.stride(last_) != 1 || width % multiple || stride % vector || stride < width ||
               stride > INT32_MAX || !is_aligned(tensor.data_ptr(), kVectorBytes) ||
               (last_ == 2 && tensor.size(0) > 1 && tensor.stride(0) != tensor.size(1) * stride);
    if (!is_copy_) return;
    Shape padded = shape_of(tensor);
    padded.back() = round_up(width, multiple);
    rows_ = torch::stable::new_zeros(tensor, padded);
    Tensor inside = unpadded();
    torch::stable::copy_(inside, tensor);
  }

  void* data() const { return rows_.data_ptr(); }
  int64_t stride() const { return rows_.stride(last_ - 1); }
  int width() const { return rows_.size(last_); }
  HalfRows half_rows() const { return {data(), stride(), width(), scalar_of(rows_)}; }

  // For a tensor that kernels have written.
  void write_back() {
    if (is_copy_) torch::stable::copy_(given_, unpadded());
  }

 private:
  Tensor unpadded() { return torch::stable::narrow(rows_, last_, 0, given_.size(last_)); }

  Tensor given_;
  Tensor rows_;
  int last_;
  bool is_copy_;
};

inline Stream current_stream(int device) {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return static_cast<Stream>(stream);
}

}  // namespace fp8moe::bindings
