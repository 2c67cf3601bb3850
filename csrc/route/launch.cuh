// Launches for the routing kernels, which serve every arch and are short enough for the host's time to count.
#pragma once

#include "common/launch.cuh"
#include "route/arguments.h"

namespace fp8moe::route {

// Asks the driver once for each device, about kAlike, which is compiled for the same archs as `kernel`.
template <auto kAlike, class... Params>
void launch_early_if_able(void (*kernel)(Params...), Grid grid, int threads, int device, Stream stream,
                          const Params&... params) {
  static std::atomic<uint64_t> asked, able;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  const bool is_able = asked & bit ? able & bit : can_start_early(kAlike);
  if (is_able) able |= bit;
  asked |= bit;
  (is_able ? launch<Overlap::kEarly, Params...> : launch<Overlap::kNone, Params...>)(kernel, grid, threads, 0, stream,
                                                                                     params...);
}

}  // namespace fp8moe::route
