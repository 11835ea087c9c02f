// Integers that order logits and their tokens, so that the result of a reduction does not depend on its
// order.
#pragma once

#include "kernels/sampling/abi.hpp"

namespace stretto::abi::sampling {

constexpr unsigned kSign = 1U << (kWordBits - 1);
constexpr unsigned kInfinityBits = 0x7F800000U;

/// An integer that is ordered as the numbers are. NaN comes last.
constexpr unsigned key_of(float value) {
  const auto bits = __builtin_bit_cast(unsigned, value);
  if ((bits & ~kSign) > kInfinityBits) return ~0U;
  return bits > kSign ? ~bits : bits | kSign;
}
constexpr float value_of(unsigned key) {
  return __builtin_bit_cast(float, key >= kSign ? key & ~kSign : ~key);
}

/// An integer that is larger for a larger value, and then for an earlier token. It is never zero.
constexpr Bits rank_of(float value, int token) {
  return Bits{key_of(value)} << kWordBits | ~static_cast<unsigned>(token);
}
constexpr int token_in(Bits rank) { return static_cast<int>(~static_cast<unsigned>(rank)); }
constexpr unsigned key_in(Bits rank) { return static_cast<unsigned>(rank >> kWordBits); }

}  // namespace stretto::abi::sampling
