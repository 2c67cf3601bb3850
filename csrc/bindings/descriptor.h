// The integers that describe a packed operand. The Python package writes them.
#pragma once

#include <bit>
#include <span>

#include "bindings/tensors.h"
#include "dense/arguments.h"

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
  ForcedDense forced_dense;        // the last fields, if a flag says so

  // The dense kernels choose their order of summing by the batch's size.
  ForcedDense dense_choice() const { return batch_invariant ? ForcedDense{.is_dense = 0} : forced_dense; }

  static Descriptor parse(const std::vector<int64_t>& fields) {
    require(fields.size() >= 9, "descriptor: expected at least 9 integers, got ", fields.size());
    const auto float_at = [&](int index) { return std::bit_cast<float>(uint32_t(fields[index])); };
    std::span extra = std::span(fields).subspan(9);
    const ForcedDense forced_dense = fields[8] & 64 ? take_forced_dense(extra) : ForcedDense{};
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
            .extra = extra,
            .forced_dense = forced_dense};
  }

 private:
  static ForcedDense take_forced_dense(std::span<const int64_t>& extra) {
    constexpr size_t kFields = sizeof(ForcedDense) / sizeof(int64_t);
    require(extra.size() >= kFields, "descriptor: expected one made by a pack op");
    const auto own = extra.last<kFields>();
    extra = extra.first(extra.size() - kFields);
    return {own[0], own[1], own[2], own[3], own[4]};
  }
};

}  // namespace fp8moe::bindings
