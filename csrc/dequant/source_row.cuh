// One row of a checkpoint's matrix, as the packer stores it. It is read by the element, since it may have any strides.
#pragma once

#include "dequant/arguments.h"

namespace fp8moe::dequant {

// Float scales arrive relative to their row's largest. Smaller ones than this could overflow the accumulators, whose
// unit they become, and count as zero.
constexpr float kSmallestScale = 0x1p-80f;

template <class Decoder>
class RowElements {
 protected:
  using Codes = Decoder::Codes;
  using Scale = Decoder::Scale;

  FP8MOE_DEVICE RowElements(const PackParams& params, int expert, int row)
      : params_(params), expert_(expert), row_(row) {}

  FP8MOE_DEVICE uint32_t code(int column) const {
    constexpr int kPerByte = 8 / Codes::kBits;
    return at<uint8_t>(params_.codes, row_, column / kPerByte) >> column % kPerByte * Codes::kBits &
           ((1 << Codes::kBits) - 1);
  }

  // Padding repeats the last one.
  template <class T>
  FP8MOE_DEVICE T in_grid(const Strided& grid, int column) const {
    return at<T>(grid, row_ / params_.scale_height, min(column, params_.columns - 1) / params_.scale_width);
  }

  FP8MOE_DEVICE Scale scale(int column) const { return in_grid<Scale>(params_.scales, column); }

  // The whole warp calls this.
  FP8MOE_DEVICE int largest(auto value_at) const {
    uint32_t most = 0;
    for (int column = threadIdx.x % 32; column < params_.columns; column += 32)
      most = max(most, uint32_t(value_at(column)));
    return __reduce_max_sync(~0u, most);
  }

  const PackParams& params_;

 private:
  template <class T>
  FP8MOE_DEVICE T at(const Strided& array, int row, int column) const {
    return static_cast<const T*>(
        array.data)[expert_ * array.expert_stride + row * array.row_stride + column * array.column_stride];
  }

  int expert_;
  int row_;
};

template <class Decoder>
class SourceRow : RowElements<Decoder> {
 public:
  int exponent = 0;  // of the largest scale among the blocks that are not all zero, if the decoder has one

  FP8MOE_DEVICE SourceRow(const PackParams& params, int expert, int row) : RowElements<Decoder>(params, expert, row) {
    if constexpr (kHasRowExponents<Decoder>) {
      exponent = this->largest(
          [&](int column) { return this->code(column) << (33 - Decoder::Codes::kBits) ? this->scale(column) : 0; });
    }
  }

  FP8MOE_DEVICE uint32_t stored_code(int column) const {
    return column >= this->params_.columns || has_zero_scale(column) ? 0 : this->code(column);
  }

  FP8MOE_DEVICE Decoder::Scale stored_scale(int column) const {
    if constexpr (Decoder::kScaling == Scaling::kExponent) {
      return Decoder::store(this->scale(column), exponent);
    } else if constexpr (Decoder::kScaling == Scaling::kE4m3) {
      return Decoder::store(this->scale(column));
    } else {
      return has_zero_scale(column) ? 0.0f : this->scale(column);
    }
  }

 private:
  FP8MOE_DEVICE bool has_zero_scale(int column) const {
    if constexpr (Decoder::kScaling == Scaling::kFloat) return this->scale(column) < kSmallestScale;
    if constexpr (Decoder::kScaling == Scaling::kE4m3) return (this->scale(column) & 0x7f) == 0;
    return false;
  }
};

// No stored scale is zero, so a group that counts as zero gets the middle code for its zero point and all its codes.
template <class Decoder>
  requires kHasRecords<Decoder>
class SourceRow<Decoder> : RowElements<Decoder> {
 public:
  int exponent;

  FP8MOE_DEVICE SourceRow(const PackParams& params, int expert, int row) : RowElements<Decoder>(params, expert, row) {
    exponent = this->largest([&](int column) {
      return this->code(column) == zero_point(column) ? 0 : __float_as_uint(fabsf(this->scale(column))) >> 23;
    });
  }

  // No code equals a zero point of 16, so then padding is only finite.
  FP8MOE_DEVICE uint32_t stored_code(int column) const {
    if (is_zero(column)) return Decoder::kMiddleCode;
    return column < this->params_.columns ? this->code(column) : min(zero_point(column), 15u);
  }

  FP8MOE_DEVICE uint16_t stored_scale(int column) const {
    return Decoder::store(is_zero(column) ? 1.0f : relative_scale(column));
  }

  FP8MOE_DEVICE uint16_t stored_zero_point(int column) const {
    return Decoder::store_zero_point(is_zero(column) ? Decoder::kMiddleCode : zero_point(column));
  }

 private:
  FP8MOE_DEVICE uint32_t zero_point(int column) const {
    const Strided& grid = this->params_.zero_points;
    return grid.data ? this->template in_grid<uint8_t>(grid, column) : Decoder::kMiddleCode;
  }

  FP8MOE_DEVICE float relative_scale(int column) const { return ldexpf(this->scale(column), 127 - exponent); }

  // Only a group of zeros can have a scale above the row's exponent.
  FP8MOE_DEVICE bool is_zero(int column) const {
    const float size = fabsf(relative_scale(column));
    return size < 1.0f / (1 << Decoder::kOctaves) || size >= 2;
  }
};

}  // namespace fp8moe::dequant
