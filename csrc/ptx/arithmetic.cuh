// Single-instruction float operations that CUDA C++ offers only under fast-math, or not at all.
#pragma once

#include "ptx/base.h"

namespace fp8moe::ptx {

FP8MOE_DEVICE float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

FP8MOE_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Its relative error is at most 2^-11.
FP8MOE_DEVICE float tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

FP8MOE_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FP8MOE_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace fp8moe::ptx
