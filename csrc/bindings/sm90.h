// The ops of the sm90 back end.
#pragma once

#include "bindings/descriptor.h"

namespace fp8moe::bindings::sm90 {

// What all three ops take.
struct Operands {
  const Tensor& x;
  const std::optional<Tensor>& x_scale;
  const std::vector<Tensor>& packed;
  const Descriptor& descriptor;
  const Tensor& out;
  const std::optional<Tensor>& workspace;
};

struct RouterOutput {
  const Tensor& weights;
  const Tensor& ids;
  const std::optional<Tensor>& expert_map;
  float output_scale;
  bool weight_on_input;
};

void fused_moe(const Operands& operands, const RouterOutput& routing);
void masked_moe(const Operands& operands, const Tensor& counts);
void grouped_gemm(const Operands& operands, const Tensor& counts);
void pack(const Tensor& source, const Tensor& packed);
int64_t workspace_bytes(const std::vector<int64_t>& descriptor, int64_t tokens, int64_t top_k);

}  // namespace fp8moe::bindings::sm90
