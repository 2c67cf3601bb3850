// Writes a token's slots for a layer whose last experts are slices of its shared expert.
#pragma once

#include "route/scorers.cuh"

namespace fp8moe::route {

// 1 without a gate. A NaN stays in its token.
FP8MOE_DEVICE float shared_weight(const Slots& slots, int token) {
  const GateLogits& gate = slots.gate;
  if (!gate.data) return 1.0f;
  float logit = 0.0f;
#pragma unroll
  for (int part = 0; part < kLogitParts; ++part)
    logit += part < gate.parts ? gate.data[part * gate.part_stride + token * gate.token_stride] : 0.0f;
  return Sigmoid{}(logit);
}

// The first `top_k` slots take the routed `id` and `weight`. An id past the routed experts must not reach the shared.
FP8MOE_DEVICE void write_slot(const Slots& slots, int token, int slot, int top_k, int64_t id, float weight,
                              float weight_of_shared) {
  if (slot >= slots.count) return;
  const int64_t place = int64_t{token} * slots.count + slot;
  const int routed_id = id >= 0 && id < slots.routed_experts ? id : -1;
  slots.ids[place] = slot < top_k ? routed_id : slots.routed_experts + slot - top_k;
  slots.weights[place] = slot < top_k ? weight : weight_of_shared;
}

}  // namespace fp8moe::route
