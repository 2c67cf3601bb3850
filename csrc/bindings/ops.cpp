// Registers the CUDA kernels of torch.ops.fp8moe. Python defines the schemas, and runs the back ends that are not here.
#include <cuda_runtime_api.h>
#include <torch/csrc/stable/library.h>

#include <array>

#include "bindings/sm90.h"

namespace fp8moe::bindings {
namespace {

using Tensors = std::vector<Tensor>;
using Integers = std::vector<int64_t>;
using OptionalTensor = std::optional<Tensor>;

template <class... Arguments>
void call_python(const char* op, const Arguments&... arguments) {
  std::array<StableIValue, sizeof...(Arguments)> stack{torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op, "", stack.data(), TORCH_ABI_VERSION));
}

void fused_moe(const Tensor& x, const OptionalTensor& x_scale, const Tensors& packed, const Integers& fields,
               const Tensor& topk_weights, const Tensor& topk_ids, const OptionalTensor& expert_map,
               double output_scale, bool weight_on_input, const Tensor& out, const OptionalTensor& workspace) {
  const Descriptor descriptor = Descriptor::parse(fields);
  if (descriptor.backend != Backend::kSm90) {
    return call_python("fp8moe::_fused_moe_python", x, x_scale, packed, fields, topk_weights, topk_ids, expert_map,
                       output_scale, weight_on_input, out, workspace);
  }
  sm90::fused_moe({x, x_scale, packed, descriptor, out, workspace},
                  {topk_weights, topk_ids, expert_map, float(output_scale), weight_on_input});
}

void masked_moe(const Tensor& x, const OptionalTensor& x_scale, const Tensors& packed, const Integers& fields,
                const Tensor& counts, const Tensor& out, const OptionalTensor& workspace) {
  const Descriptor descriptor = Descriptor::parse(fields);
  if (descriptor.backend != Backend::kSm90) {
    return call_python("fp8moe::_masked_moe_python", x, x_scale, packed, fields, counts, out, workspace);
  }
  sm90::masked_moe({x, x_scale, packed, descriptor, out, workspace}, counts);
}

void grouped_gemm(const Tensor& x, const OptionalTensor& x_scale, const Tensors& packed, const Integers& fields,
                  const Tensor& counts, const Tensor& out, const OptionalTensor& workspace) {
  const Descriptor descriptor = Descriptor::parse(fields);
  if (descriptor.backend != Backend::kSm90) {
    return call_python("fp8moe::_grouped_gemm_python", x, x_scale, packed, fields, counts, out, workspace);
  }
  sm90::grouped_gemm({x, x_scale, packed, descriptor, out, workspace}, counts);
}

// The CUDA version of this build, the driver's (0 without one), then the compiled archs.
Integers build_info() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return {CUDART_VERSION, driver, FP8MOE_ARCHS};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CUDA, library) {
  library.impl("fused_moe", TORCH_BOX(&fused_moe));
  library.impl("masked_moe", TORCH_BOX(&masked_moe));
  library.impl("grouped_gemm", TORCH_BOX(&grouped_gemm));
  library.impl("_sm90_pack", TORCH_BOX(&sm90::pack));
}

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CompositeExplicitAutograd, library) {
  library.impl("_sm90_workspace_bytes", TORCH_BOX(&sm90::workspace_bytes));
  library.impl("_build_info", TORCH_BOX(&build_info));
}

}  // namespace fp8moe::bindings
