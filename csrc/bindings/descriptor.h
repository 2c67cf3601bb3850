// The integers that describe a packed operand. The Python package writes them.
#pragma once

#include <bit>
#include <span>

#include "bindings/tensors.h"
#include "common/dense/arguments.h"

namespace fp8moe::bindings {

enum class Backend : int64_t { kReference, kSm90, kSm80, kTriton };

struct Descriptor {
  Backend backend;
  int experts;
  int output_width;
  int input_width;
  int intermediate_size;  // 0 for a plain weight
  Activation activation;
  bool batch_invariant;
  bool fine_scales;
  bool weight_only;
  bool staged_intermediate;
  std::span<const int64_t> extra;  // the back end's own
  ForcedDense forced_dense;        // the last fields, if a flag says so

  // The dense kernels choose their order of summing by the batch's size.
  ForcedDense dense_choice() const { return batch_invariant ? ForcedDense{.is_dense = 0} : forced_dense; }

  static Descriptor parse(const std::vector<int64_t>& fields) {
    require(fields.size() >= kExtra, "descriptor: expected at least ", int(kExtra), " integers, got ", fields.size());
    const auto is_size = [&](Field field) { return fields[field] >= 0 && fields[field] <= INT32_MAX; };
    require(is_size(kExperts) && is_size(kOutputWidth) && is_size(kInputWidth) && is_size(kIntermediateSize) &&
                fields[kKind] >= 0 && fields[kKind] < kActivationKinds,
            "descriptor: expected one made by a pack op");
    const auto float_at = [&](Field field) { return std::bit_cast<float>(uint32_t(fields[field])); };
    const auto has = [&](Flag flag) { return (fields[kFlags] & flag) != 0; };
    std::span extra = std::span(fields).subspan(kExtra);
    const ForcedDense forced_dense = has(kForcedDense) ? take_forced_dense(extra) : ForcedDense{};
    return {.backend = Backend(fields[kBackend]),
            .experts = int(fields[kExperts]),
            .output_width = int(fields[kOutputWidth]),
            .input_width = int(fields[kInputWidth]),
            .intermediate_size = int(fields[kIntermediateSize]),
            .activation = {ActivationKind(fields[kKind]), float_at(kLimit), float_at(kAlpha), float_at(kBeta),
                           float_at(kGateSoftcap), float_at(kUpSoftcap)},
            .batch_invariant = has(kBatchInvariant),
            .fine_scales = has(kFineScales),
            .weight_only = has(kWeightOnly),
            .staged_intermediate = has(kStagedIntermediate),
            .extra = extra,
            .forced_dense = forced_dense};
  }

 private:
  enum Field {
    kBackend,
    kExperts,
    kOutputWidth,
    kInputWidth,
    kIntermediateSize,
    kKind,
    kFlags,
    kLimit,
    kAlpha,
    kBeta,
    kGateSoftcap,
    kUpSoftcap,
    kExtra,
  };

  enum Flag {
    kBatchInvariant = 1,
    kFineScales = 2,
    kWeightOnly = 8,
    kStagedIntermediate = 16,
    kForcedDense = 32,
  };

  static ForcedDense take_forced_dense(std::span<const int64_t>& extra) {
    constexpr size_t kFields = sizeof(ForcedDense) / sizeof(int64_t);
    require(extra.size() >= kFields, "descriptor: expected one made by a pack op");
    const auto own = extra.last<kFields>();
    extra = extra.first(extra.size() - kFields);
    return {own[0], own[1], own[2], own[3], own[4]};
  }
};

}  // namespace fp8moe::bindings
