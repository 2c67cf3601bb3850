// The experts' activations, applied in place to a thread's accumulators.
#pragma once

#include <cmath>
#include <numbers>

#include "params.h"
#include "ptx/arithmetic.cuh"

namespace fp8moe {

// Built on exp2 and not on tanh.approx, which loses all relative accuracy for very negative gates.
FP8MOE_DEVICE float sigmoid_of_scaled(float value, float factor) {
  return ptx::reciprocal(1.0f + ptx::exp2(value * (-std::numbers::log2e_v<float> * factor)));
}

// Gated kinds leave their result in `gate`. relu2 has no gate, and applies to both arrays.
template <int kCount>
FP8MOE_DEVICE void activate(const Activation& activation, float (&gate)[kCount], float (&up)[kCount]) {
  const auto for_each = [&](auto apply) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) apply(gate[i], up[i]);
  };
  const float limit = activation.limit;
  if (limit != INFINITY) {
    for_each([&](float& g, float& u) {
      g = ptx::min_or_nan(g, limit);
      u = ptx::max_or_nan(ptx::min_or_nan(u, limit), -limit);
    });
  }
  switch (activation.kind) {
    case ActivationKind::kSwigluOai:
      for_each([](float&, float& u) { u += 1.0f; });
      [[fallthrough]];
    case ActivationKind::kSilu:
      for_each([&](float& g, float& u) { g = g * sigmoid_of_scaled(g, activation.alpha) * u; });
      break;
    case ActivationKind::kGeluTanh:
      // (1 + tanh(z)) / 2 is sigmoid(2z), and the factor is 2 sqrt(2 / pi).
      for_each([](float& g, float& u) { g = g * sigmoid_of_scaled(fmaf(0.044715f * g * g, g, g), 1.59576912f) * u; });
      break;
    case ActivationKind::kGelu:
      for_each([](float& g, float& u) { g = g * fmaf(erff(g * 0.70710678f), 0.5f, 0.5f) * u; });
      break;
    case ActivationKind::kRelu2:
      for_each([](float& first, float& second) {
        first = ptx::max_or_nan(first, 0.0f) * first;
        second = ptx::max_or_nan(second, 0.0f) * second;
      });
      break;
  }
}

}  // namespace fp8moe
