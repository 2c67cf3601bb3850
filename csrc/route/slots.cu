// Appends the shared expert's slots to routing that the caller made. A warp takes a token.
#include "ptx/grid.cuh"
#include "route/launch.cuh"
#include "route/slots.cuh"

namespace fp8moe::route {
namespace {

constexpr int kWarps = 4;

__global__ void __launch_bounds__(32 * kWarps) slots_kernel(const __grid_constant__ AppendParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const int slot = threadIdx.x % 32;
  if (token >= params.tokens) return;
  const bool is_routed = slot < params.top_k;
  const int64_t pair = token * params.top_k + slot, id = is_routed ? load_integer(params.ids, pair) : -1;
  const float weight = is_routed ? load_float(params.weights, pair) * params.scale : 0.0f;
  write_slot(params.slots, token, slot, params.top_k, id, weight, shared_weight(params.slots, token));
}

}  // namespace

void launch_append(const AppendParams& params, int device, Stream stream) {
  launch_early_if_able<slots_kernel>(slots_kernel, {ceil_div(params.tokens, kWarps)}, 32 * kWarps, device, stream,
                                     params);
}

}  // namespace fp8moe::route
