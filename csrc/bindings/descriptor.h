// The integers that describe a packed operand. The Python package writes them.
#pragma once

#include <bit>
#include <span>

#include "bindings/tensors.h"

namespace fp8moe::bindings {

enum class Backend : int64_t { kReference, kSm90, kSm80, kTriton };

struct Descriptor {
  Backend backend;
  int experts;
  int output_width;
  int input_width;
  int hidden_width;  // 0 for a plain weight
  Activation activation;
  bool batch_invariant;
  bool fine_scales;
  bool row_scales_only;
  bool weight_only;
  bool staged_hidden;
  std::span<const int64_t> extra;  // the back end's own

  static Descriptor parse(const std::vector<int64_t>& fields) {
    require(fields.size() >= 9, "descriptor: expected at least 9 integers, got ", fields.size());
    const auto float_at = [&](int index) { return std::bit_cast<float>(uint32_t(fields[index])); };
    return {.backend = Backend(fields[0]),
            .experts = int(fields[1]),
            .output_width = int(fields[2]),
            .input_width = int(fields[3]),
            .hidden_width = int(fields[4]),
            .activation = {ActivationKind(fields[5]), float_at(6), float_at(7)},
            .batch_invariant = bool(fields[8] & 1),
            .fine_scales = bool(fields[8] & 2),
            .row_scales_only = bool(fields[8] & 8),
            .weight_only = bool(fields[8] & 16),
            .staged_hidden = bool(fields[8] & 32),
            .extra = std::span(fields).subspan(9)};
  }
};

}  // namespace fp8moe::bindings
