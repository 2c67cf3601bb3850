// Kernel launches, and CUDA errors as exceptions.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "params.h"

namespace fp8moe {

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("fp8moe: CUDA error: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr name, int device) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

// Under Overlap::kEarly the kernel must call ptx::wait_for_previous_kernel() before it touches what that one uses.
template <Overlap kOverlap, class... Params>
void launch(void (*kernel)(Params...), int64_t blocks, int threads, size_t shared_bytes, cudaStream_t stream,
            const Params&... params) {
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), shared_bytes,
                                  stream,       &early,        kOverlap == Overlap::kEarly};
  check_cuda(cudaLaunchKernelEx(&config, kernel, params...));
}

}  // namespace fp8moe
