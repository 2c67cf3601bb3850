// Checks on the ops' operands, and the views of them that every back end needs.
#pragma once

#include "bindings/backend.h"
#include "common/workspace.h"

namespace fp8moe::bindings {

// The most that a call of this size can need.
CallShape call_shape(const Descriptor& layer, int64_t tokens, int64_t top_k);

// Checks what the ops share, and returns x's shape less its last dimension.
Shape check_operands(const Operands& operands, int dimensions, bool is_layer, size_t matrix_tensors);

// Returns top-k.
int64_t check_routing(const RouterOutput& routing, int64_t tokens, int device);

// The data of one of the packed tensors. Null for an optional one that is absent.
const void* packed_table(const Operands& operands, int index, ScalarType type, int64_t per_expert, bool is_optional);

void require_packed(int index, bool fits);

Tensor scratch_for(const Operands& operands, int64_t bytes);

// Some kernels read quantized tokens in place while they write `out`, so those that overlap it are copied.
struct StableOperands {
  Tensor x;
  std::optional<Tensor> x_scale;
  Operands operands;

  explicit StableOperands(const Operands& given)
      : x(given.x_scale ? apart_from(given.out, given.x) : given.x),
        x_scale(given.x_scale ? std::optional(apart_from(given.out, *given.x_scale)) : std::nullopt),
        operands{x, x_scale, given.packed, given.descriptor, given.out, given.workspace} {}
  StableOperands(const StableOperands&) = delete;
};

// Tokens that the caller quantized.
class QuantizedRows {
 public:
  QuantizedRows(const VectorRows& codes, const Tensor& x_scale, int64_t tokens);

  Fp8Rows rows;

 private:
  Tensor scale_;
};

}  // namespace fp8moe::bindings
