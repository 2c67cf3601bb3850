// Integer helpers shared by host and device code.
#pragma once

#include <cstdint>

#include "ptx/base.h"

namespace fp8moe {

template <class T>
FP8MOE_HOST_DEVICE constexpr T ceil_div(T value, int divisor) {
  return value / divisor + (value % divisor > 0);
}

template <class T>
FP8MOE_HOST_DEVICE constexpr T round_up(T value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

// A divisor that the host knows. Dividing by it takes a multiplication, where a GPU's division takes 100 cycles.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t value) : value_(value), inverse_(UINT64_MAX / value) {}

  FP8MOE_HOST_DEVICE uint32_t value() const { return value_; }

  // The dividend is below 2^32 - 1.
  friend FP8MOE_HOST_DEVICE uint32_t operator/(uint32_t dividend, const Divisor& divisor) {
    return static_cast<unsigned __int128>(dividend + 1) * divisor.inverse_ >> 64;
  }

  friend FP8MOE_HOST_DEVICE uint32_t operator%(uint32_t dividend, const Divisor& divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  uint32_t value_;
  uint64_t inverse_;
};

}  // namespace fp8moe
