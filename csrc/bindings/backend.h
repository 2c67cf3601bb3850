// What a kernel family gives the ops, and how the library calls back into Python.
#pragma once

#include <torch/csrc/stable/library.h>

#include <array>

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

  // The experts that the ids are spread over, on all GPUs.
  int64_t id_limit(const Descriptor& layer) const { return expert_map ? expert_map->numel() : layer.experts; }
};

struct FamilyOps {
  void (*fused_moe)(const Operands&, const RouterOutput&);
  void (*masked_moe)(const Operands&, const Tensor& counts);
  void (*grouped_gemm)(const Operands&, const Tensor& counts);
  void (*linear)(const Operands&, const std::optional<Tensor>& bias);
  int64_t (*workspace_bytes)(const Descriptor&, int64_t tokens, int64_t top_k);
};

// Each family's file calls this as the library loads, so that a build may leave any of them out. Returns true.
bool register_family(KernelFamily family, const FamilyOps& ops);

// For a family that hands some calls to another.
const FamilyOps& ops_of(KernelFamily family);

// Calls an op that Python implements, and that returns nothing.
template <class... Arguments>
void call_python(const char* op, const Arguments&... arguments) {
  std::array<StableIValue, sizeof...(Arguments)> stack{torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op, "", stack.data(), TORCH_ABI_VERSION));
}

}  // namespace fp8moe::bindings
