// Registers the CUDA kernels of torch.ops.fp8moe. Python defines the schemas, and runs the reference back end.
#include <cuda_runtime_api.h>
#include <torch/csrc/stable/library.h>

#include "bindings/backend.h"

namespace fp8moe::bindings {
namespace {

using Tensors = std::vector<Tensor>;
using Integers = std::vector<int64_t>;
using OptionalTensor = std::optional<Tensor>;

constinit std::array<const FamilyOps*, member_count(KernelFamily{})> families{};

// Null for the reference, which Python runs, and with a shared expert, where Python chooses the calls.
const FamilyOps* family_of(const Descriptor& descriptor) {
  const bool is_pythons = descriptor.family == KernelFamily::kReference || descriptor.has_shared_expert;
  return is_pythons ? nullptr : &ops_of(descriptor.family);
}

void fused_moe(const Tensor& x, const OptionalTensor& x_scale, const Tensors& packed, const Integers& fields,
               const Tensor& topk_weights, const Tensor& topk_ids, const OptionalTensor& expert_map,
               double output_scale, bool weight_on_input, const Tensor& out, const OptionalTensor& workspace) {
  const Descriptor descriptor = Descriptor::parse(fields);
  const FamilyOps* family = family_of(descriptor);
  if (!family) {
    return call_python("fp8moe::_fused_moe_python", x, x_scale, packed, fields, topk_weights, topk_ids, expert_map,
                       output_scale, weight_on_input, out, workspace);
  }
  family->fused_moe({x, x_scale, packed, descriptor, out, workspace},
                    {topk_weights, topk_ids, expert_map, float(output_scale), weight_on_input});
}

void masked_moe(const Tensor& x, const OptionalTensor& x_scale, const Tensors& packed, const Integers& fields,
                const Tensor& counts, const Tensor& out, const OptionalTensor& workspace) {
  const Descriptor descriptor = Descriptor::parse(fields);
  const FamilyOps* family = family_of(descriptor);
  if (!family) {
    return call_python("fp8moe::_masked_moe_python", x, x_scale, packed, fields, counts, out, workspace);
  }
  family->masked_moe({x, x_scale, packed, descriptor, out, workspace}, counts);
}

void grouped_gemm(const Tensor& x, const OptionalTensor& x_scale, const Tensors& packed, const Integers& fields,
                  const Tensor& counts, const Tensor& out, const OptionalTensor& workspace) {
  const Descriptor descriptor = Descriptor::parse(fields);
  const FamilyOps* family = family_of(descriptor);
  if (!family) {
    return call_python("fp8moe::_grouped_gemm_python", x, x_scale, packed, fields, counts, out, workspace);
  }
  family->grouped_gemm({x, x_scale, packed, descriptor, out, workspace}, counts);
}

void linear(const Tensor& x, const OptionalTensor& x_scale, const Tensors& packed, const Integers& fields,
            const OptionalTensor& bias, const Tensor& out, const OptionalTensor& workspace) {
  const Descriptor descriptor = Descriptor::parse(fields);
  const FamilyOps* family = family_of(descriptor);
  if (!family) return call_python("fp8moe::_linear_python", x, x_scale, packed, fields, bias, out, workspace);
  family->linear({x, x_scale, packed, descriptor, out, workspace}, bias);
}

int64_t workspace_bytes(const Integers& fields, int64_t tokens, int64_t top_k) {
  const Descriptor descriptor = Descriptor::parse(fields);
  const FamilyOps* family = family_of(descriptor);
  require(family, "descriptor: expected one for a GPU back end");
  return family->workspace_bytes(descriptor, tokens, top_k);
}

// The CUDA version of this build, the driver's (0 without one), a bit for each family that is not here, and then
// the compiled archs.
Integers build_info() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  int64_t omitted = 0;
  for (size_t family = 0; family < families.size(); ++family) omitted |= int64_t{!families[family]} << family;
  return {CUDART_VERSION, driver, omitted, FP8MOE_ARCHS};
}

}  // namespace

bool register_family(KernelFamily family, const FamilyOps& ops) {
  families[int(family)] = &ops;
  return true;
}

const FamilyOps& ops_of(KernelFamily family) {
  require(families[int(family)], "descriptor: it is for a kernel family that this build lacks");
  return *families[int(family)];
}

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CUDA, library) {
  library.impl("fused_moe", TORCH_BOX(&fused_moe));
  library.impl("masked_moe", TORCH_BOX(&masked_moe));
  library.impl("grouped_gemm", TORCH_BOX(&grouped_gemm));
  library.impl("linear", TORCH_BOX(&linear));
}

STABLE_TORCH_LIBRARY_IMPL(fp8moe, CompositeExplicitAutograd, library) {
  library.impl("_workspace_bytes", TORCH_BOX(&workspace_bytes));
  library.impl("_build_info", TORCH_BOX(&build_info));
}

}  // namespace fp8moe::bindings
