// Calls an op that Python implements, and that returns nothing.
#pragma once

#include <torch/csrc/stable/library.h>

#include <array>

namespace fp8moe::bindings {

template <class... Arguments>
void call_python(const char* op, const Arguments&... arguments) {
  std::array<StableIValue, sizeof...(Arguments)> stack{torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op, "", stack.data(), TORCH_ABI_VERSION));
}

}  // namespace fp8moe::bindings
