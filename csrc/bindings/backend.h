// What a back end in this library gives the ops.
#pragma once

#include "bindings/descriptor.h"

namespace fp8moe::bindings {

// What every op takes.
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

struct NativeBackend {
  void (*fused_moe)(const Operands&, const RouterOutput&);
  void (*masked_moe)(const Operands&, const Tensor& counts);
  void (*grouped_gemm)(const Operands&, const Tensor& counts);
  void (*linear)(const Operands&, const std::optional<Tensor>& bias);
  int64_t (*workspace_bytes)(const Descriptor&, int64_t tokens, int64_t top_k);
};

extern const NativeBackend kSm80Backend;
extern const NativeBackend kSm90Backend;
extern const NativeBackend kSm90WeightOnlyBackend;
extern const NativeBackend kTritonBackend;

}  // namespace fp8moe::bindings
