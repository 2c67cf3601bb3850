// The experts' activations, applied in place to a thread's accumulators.
#pragma once

#include <cmath>
#include <numbers>

#include "common/params.h"
#include "ptx/arithmetic.cuh"

namespace fp8moe {

// Built on exp2 and not on tanh.approx, which loses all relative accuracy for very negative gates.
FP8MOE_DEVICE float sigmoid_of_scaled(float value, float factor) {
  return ptx::reciprocal(1.0f + ptx::exp2(value * (-std::numbers::log2e_v<float> * factor)));
}

FP8MOE_DEVICE float silu(float value) { return value * sigmoid_of_scaled(value, 1.0f); }

FP8MOE_DEVICE float gelu(float value) { return value * fmaf(erff(value * 0.70710678f), 0.5f, 0.5f); }

// (1 + tanh(z)) / 2 is sigmoid(2z), and the factor is 2 sqrt(2 / pi).
FP8MOE_DEVICE float gelu_tanh(float value) {
  return value * sigmoid_of_scaled(fmaf(0.044715f * value * value, value, value), 1.59576912f);
}

FP8MOE_DEVICE float soft_cap(float value, float cap) { return cap * ptx::tanh(value * ptx::reciprocal(cap)); }

// Gated kinds leave their result in `gate`. The others apply to both arrays.
//
// This code decides whether sm90's wide tile spills, which costs 40%. A `default` in the switch is enough to cause it,
// so run tests/project/test_binary.py before timing a change.
template <int kCount>
FP8MOE_DEVICE void activate(const Activation& activation, float (&gate)[kCount], float (&up)[kCount]) {
  const auto for_each = [&](auto apply) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) apply(gate[i], up[i]);
  };
  const auto to_both = [&](auto function) { for_each([&](float& a, float& b) { a = function(a), b = function(b); }); };
  // A loop over the two arrays would be less code, but ptxas then schedules the GEMMs' main loops worse.
  const auto gated_or_not = [&](auto function) {
    for_each([&](float& g, float&) { g = function(g); });
    if (activation.is_gated()) return for_each([](float& g, float& u) { g *= u; });
    for_each([&](float&, float& u) { u = function(u); });
  };
  const float limit = activation.limit, up_softcap = activation.up_softcap;
  if (limit != INFINITY) {
    const float gate_limit = activation.kind == ActivationKind::kSwiglustep ? INFINITY : limit;
    for_each([&](float& g, float& u) {
      g = ptx::min_or_nan(g, gate_limit);
      u = ptx::max_or_nan(ptx::min_or_nan(u, limit), -limit);
    });
  }
  static_assert(member_count(ActivationKind{}) == 10, "each kind needs a case, and a default would cost registers");
  switch (activation.kind) {
    case ActivationKind::kSwigluOai:
      for_each([&](float&, float& u) { u += activation.beta; });
      [[fallthrough]];
    case ActivationKind::kSilu:
      return for_each([&](float& g, float& u) { g = g * sigmoid_of_scaled(g, activation.alpha) * u; });
    case ActivationKind::kSwiglustep:
    case ActivationKind::kSiluNoMul:  // which has no limit
      return gated_or_not([&](float value) { return ptx::min_or_nan(silu(value), limit); });
    case ActivationKind::kGelu:
    case ActivationKind::kGeluNoMul:
      return gated_or_not([](float value) { return gelu(value); });
    case ActivationKind::kGeluTanh:
    case ActivationKind::kGeluTanhNoMul:
      return gated_or_not([](float value) { return gelu_tanh(value); });
    case ActivationKind::kSitu:
      if (up_softcap != INFINITY) for_each([&](float&, float& u) { u = soft_cap(u, up_softcap); });
      return for_each(
          [&](float& g, float& u) { g = soft_cap(g, activation.gate_softcap) * sigmoid_of_scaled(g, 1.0f) * u; });
    case ActivationKind::kRelu2:
      if (up_softcap != INFINITY) to_both([&](float value) { return soft_cap(value, up_softcap); });
      return to_both([](float value) { return ptx::max_or_nan(value, 0.0f) * value; });
  }
}

}  // namespace fp8moe
