// Brings a group of a token's codes from their natural order to that of layout.h.
#pragma once

#include "quant/group.cuh"
#include "sm90/w4a8/layout.h"

namespace fp8moe::sm90::w4a8 {

// Each half of the warp holds one group, and a lane eight of its columns: two for each word of one span.
class TokenOrder {
 public:
  FP8MOE_DEVICE explicit TokenOrder(uint32_t lane) : is_odd_span_(lane / 4 % 2) {
    const uint32_t parity = lane % 2, half = lane / 2 % 2, span = lane / 4 % 4;
    const uint32_t order = Codes::order_of(half);
    kept_ = parity ? 0x7632 : 0x5410;
    merged_ = (order + (order & 0x2222)) ^ parity * 0x4444;
    offset = token_offset(word_of_step(parity, span), span / 2 * 2, half);
  }

  // Neighbouring lanes trade pairs to make whole halves of two words. Then neighbouring spans trade one of those, which
  // leaves each lane eight consecutive bytes.
  FP8MOE_DEVICE uint2 arrange(uint2 codes) const {
    const uint32_t own = ptx::select_bytes(codes.x, codes.y, kept_);
    const uint32_t other = __shfl_xor_sync(~0u, ptx::select_bytes(codes.x, codes.y, kept_ ^ 0x2222), 1);
    const uint32_t kept = ptx::select_bytes(own, other, merged_);
    const uint32_t traded = __shfl_xor_sync(~0u, ptx::select_bytes(own, other, merged_ + 0x2222), 4);
    return is_odd_span_ ? uint2{traded, kept} : uint2{kept, traded};
  }

  uint32_t offset;  // of those bytes, within the group

 private:
  bool is_odd_span_;
  uint32_t kept_;
  uint32_t merged_;
};

}  // namespace fp8moe::sm90::w4a8
