// How a 32-bit word holds FP8 or FP4 codes, so that a few logic operations turn it into pairs of bf16 numbers.
//
// A code's bits are only moved: its sign to bf16's sign, and the rest to the foot of the exponent and the head of the
// mantissa. That is exact for zeros and subnormals too, but leaves the value a fixed power of two too small.
//
// No shifted copies of that bit pattern tile a word. So some pairs are the XOR of two shifts, which costs nothing
// since masking is a three-input operation anyway, and `encode` solves for the word that gives the wanted codes.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "common/math.h"

namespace fp8moe::dequant {

template <int kCodeBits, int kExponentBits>
struct Minifloat {
  static constexpr int kBits = kCodeBits;
  static constexpr int kPairs = 16 / kBits;  // in a word
  static constexpr int kShift = 7 - (kBits - 1 - kExponentBits);
  static constexpr uint32_t kMagnitudes = 0x10001u * ((1 << (kBits - 1)) - 1) << kShift;
  static constexpr uint32_t kMask = kMagnitudes | 0x80008000;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
};

struct E4m3 : Minifloat<8, 4> {
  static FP8MOE_HOST_DEVICE constexpr uint32_t pair(uint32_t word, int index) {
    const uint32_t rotated = std::rotl(word, 8);
    return (index == 0 ? word : rotated ^ rotated << 4) & kMask;
  }
};

struct E2m1 : Minifloat<4, 2> {
  static FP8MOE_HOST_DEVICE constexpr uint32_t pair(uint32_t word, int index) {
    const uint32_t choices[] = {word, std::rotl(word, 12), word << 2 ^ word << 6, word << 2 ^ std::rotl(word, 8)};
    return choices[index] & kMask;
  }
};

// The same pair in fp16, whose exponent is three bits shorter.
template <class Codes>
FP8MOE_HOST_DEVICE constexpr uint32_t fp16_pair(uint32_t word, int index) {
  const uint32_t pair = Codes::pair(word, index);
  return pair + 7 * (pair & Codes::kMagnitudes);
}

// The codes that a word's pairs hold, the first in the lowest bits.
template <class Codes>
constexpr uint32_t codes_of(uint32_t word) {
  uint32_t codes = 0;
  for (int i = 0; i < 2 * Codes::kPairs; ++i) {
    const uint32_t half = Codes::pair(word, i / 2) >> i % 2 * 16 & 0xffff;
    codes |= (half >> 15 << (Codes::kBits - 1) | (half & 0x7fff) >> Codes::kShift) << i * Codes::kBits;
  }
  return codes;
}

// For each bit of the codes, the word that gives it alone: Gauss-Jordan elimination, as `codes_of` is linear in XOR.
// It does not compile if some codes have no word.
template <class Codes>
consteval std::array<uint32_t, 32> words_of_bits() {
  std::array<uint32_t, 32> words;
  for (int bit = 0; bit < 32; ++bit) words[bit] = 1u << bit;
  for (int bit = 0; bit < 32; ++bit) {
    const auto has_bit = [&](int index) { return codes_of<Codes>(words[index]) >> bit & 1; };
    int pivot = bit;
    while (!has_bit(pivot)) ++pivot;
    std::swap(words[bit], words[pivot]);
    for (int other = 0; other < 32; ++other) {
      if (other != bit && has_bit(other)) words[other] ^= words[bit];
    }
  }
  return words;
}

template <class Codes>
FP8MOE_HOST_DEVICE uint32_t encode(uint32_t codes) {
  constexpr std::array<uint32_t, 32> kWords = words_of_bits<Codes>();
  uint32_t word = 0;
  for (int bit = 0; bit < 32; ++bit) word ^= codes >> bit & 1 ? kWords[bit] : 0;
  return word;
}

}  // namespace fp8moe::dequant
