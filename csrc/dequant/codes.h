// How a 32-bit word holds 8-bit or 4-bit codes, so that a few logic operations turn it into pairs of bf16 numbers.
//
// A minifloat's bits are only moved: its sign to bf16's sign, and the rest to the foot of the exponent and the head of
// the mantissa. That is exact for zeros and subnormals too, but leaves the value a fixed power of two too small.
//
// No shifted copies of that bit pattern tile a word. So some pairs are the XOR of two shifts, which costs nothing
// since masking is a three-input operation anyway, and `encode` solves for the word that gives the wanted codes.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "common/math.h"
#include "ptx/bits.h"

namespace fp8moe::dequant {

template <int kCodeBits, int kExponentBits>
struct Minifloat {
  static constexpr int kBits = kCodeBits;
  static constexpr int kPairs = 16 / kBits;  // in a word
  static constexpr int kShift = 7 - (kBits - 1 - kExponentBits);
  static constexpr uint32_t kMagnitudes = 0x10001u * ((1 << (kBits - 1)) - 1) << kShift;
  static constexpr uint32_t kMask = kMagnitudes | 0x80008000;
  static constexpr int kVectorRows = 4;  // whose words lie together
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;

  // The code that one half of a pair holds.
  static constexpr uint32_t code_in(uint32_t half, int /*index*/) {
    return half >> 15 << (kBits - 1) | (half & 0x7fff) >> kShift;
  }
};

struct E4m3 : Minifloat<8, 4> {
  static FP8MOE_HOST_DEVICE constexpr uint32_t pair(uint32_t word, int index) {
    const uint32_t rotated = std::rotl(word, 8);
    return (index == 0 ? word : rotated ^ rotated << 4) & kMask;
  }
};

struct E2m1 : Minifloat<4, 2> {
  static FP8MOE_HOST_DEVICE constexpr uint32_t pair(uint32_t word, int index) {
    const uint32_t shifted = ptx::shift_and_flip<2>(word);
    const uint32_t choices[] = {word, std::rotl(word, 12), shifted ^ ptx::shift_and_flip<6>(word),
                                shifted ^ std::rotl(word, 8)};
    return choices[index] & kMask;
  }
};

// FP4 laid out for FP8 tensor cores. A nibble's low three bits are a magnitude, which indexes a table of eight bytes,
// and the top bits are signs, placed where those bytes need them. Signs then lie twice as far apart as their
// magnitudes, so bf16 takes 13 instructions a word, where E2m1 takes 8.
struct IndexedE2m1 : Minifloat<4, 2> {
  static constexpr int kVectorRows = 2;  // of one fragment, as W4A8 has no registers to hold the other's

  // Which of a word's codes the bytes of each half are, counted from the half's first.
  static FP8MOE_HOST_DEVICE constexpr uint32_t order_of(int half) { return half ? 0x3021 : 0x3120; }

  // Codes 0 to 3 or 4 to 7, as the table's entries with their signs.
  static FP8MOE_HOST_DEVICE uint32_t look_up(uint32_t word, int half, uint32_t low, uint32_t high) {
    const uint32_t indices = ptx::select_bits(0x77777777, word, 0);
    return ptx::select_bytes(low, high, half ? ptx::move_down(indices) : indices) |
           ((half ? ptx::shift_and_flip<4>(word) : word) & 0x80808080);
  }

  static FP8MOE_HOST_DEVICE constexpr uint32_t pair(uint32_t word, int index) {
    const uint32_t spread = ptx::select_bytes(word, 0, 0x2130), shifted = ptx::shift_and_flip<2>(spread);
    const uint32_t middle = ptx::select_bits(0x80088008, word, shifted);
    const uint32_t ends = ptx::select_bits(0x88008800, ptx::shift_and_flip<4>(word),
                                           ptx::select_bits(0x001c001c, shifted, std::rotl(spread, 10)));
    const uint32_t choices[] = {ends << 4, middle, std::rotr(middle, 4), ends};
    return choices[index] & kMask;
  }
};

// Unsigned integers, at the foot of the mantissa. That counts in equal steps through eight bits, so odd pairs need no
// shift of their own, and are 16 times too large.
struct Uint4 {
  static constexpr int kBits = 4;
  static constexpr int kPairs = 4;
  static constexpr int kVectorRows = 4;

  static FP8MOE_HOST_DEVICE constexpr uint32_t mask(int index) { return 0x000f000f << index % 2 * kBits; }
  static FP8MOE_HOST_DEVICE constexpr uint32_t shifted(uint32_t word, int index) { return word >> index / 2 * 8; }
  static FP8MOE_HOST_DEVICE constexpr uint32_t pair(uint32_t word, int index) {
    return shifted(word, index) & mask(index);
  }
  static constexpr uint32_t code_in(uint32_t half, int index) { return half >> index % 2 * kBits; }
};

// A minifloat pair in fp16, whose exponent is three bits shorter.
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
    codes |= Codes::code_in(half, i / 2) << i * Codes::kBits;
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
