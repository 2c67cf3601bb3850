// Kernel launches, and CUDA errors as exceptions.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "common/params.h"

namespace fp8moe {

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("fp8moe: CUDA error: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr name, int device) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

inline int count_multiprocessors(int device) { return device_attribute(cudaDevAttrMultiProcessorCount, device); }

// For a question that takes the driver long to answer.
template <auto kQuery>
auto once_per_device(int device) {
  static std::mutex mutex;
  static std::map<int, decltype(kQuery(device))> known;
  const std::lock_guard lock(mutex);
  if (!known.contains(device)) known.emplace(device, kQuery(device));
  return known.at(device);
}

// Asks the driver only the first time on each device, since that costs a third of a launch. Clusters of more than
// eight CTAs need leave too.
template <auto kKernel, bool kLargeClusters = false>
void allow_shared_bytes(int bytes, int device) {
  static std::atomic<uint64_t> devices_done;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (devices_done & bit) return;
  check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  if (kLargeClusters) check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  devices_done |= bit;
}

struct Grid {
  int64_t blocks;
  int cluster = 1;
};

inline cudaLaunchAttribute cluster_attribute(unsigned size) {
  return {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {size, 1, 1}}};
}

// Asks the code and not the GPU, which may be running an older arch's PTX.
inline bool can_start_early(auto* kernel) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion >= 90;
}

// A kernel that may start early must call ptx::wait_for_previous_kernel() before it touches what that one uses.
template <Overlap kOverlap, class... Params>
void launch(void (*kernel)(Params...), Grid grid, int threads, size_t shared_bytes, cudaStream_t stream,
            const Params&... params) {
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{dim3(grid.blocks), dim3(threads), shared_bytes, stream, attributes, 0};
  if (kOverlap == Overlap::kEarly || (kOverlap == Overlap::kEarlyIfAble && can_start_early(kernel))) {
    attributes[config.numAttrs++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                     .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (grid.cluster > 1) attributes[config.numAttrs++] = cluster_attribute(grid.cluster);
  check_cuda(cudaLaunchKernelEx(&config, kernel, params...));
}

}  // namespace fp8moe
