// The counter-based generator Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2,
// 3".
#pragma once

#include "kernels/sampling/abi.hpp"

namespace stretto::abi::sampling {

constexpr int kPhiloxWords = 4;

struct Words {
  unsigned at[kPhiloxWords];
};

constexpr Words philox(Bits key, Words counter) {
  auto low_key = static_cast<unsigned>(key);
  auto high_key = static_cast<unsigned>(key >> kWordBits);
  for (int round = 0; round < 10; ++round) {
    const Bits first = Bits{0xD2511F53U} * counter.at[0];
    const Bits second = Bits{0xCD9E8D57U} * counter.at[2];
    counter = {
        {static_cast<unsigned>(second >> kWordBits) ^ counter.at[1] ^ low_key, static_cast<unsigned>(second),
         static_cast<unsigned>(first >> kWordBits) ^ counter.at[3] ^ high_key, static_cast<unsigned>(first)}};
    low_key += 0x9E3779B9U;
    high_key += 0xBB67AE85U;
  }
  return counter;
}

/// A number in (0, 1). It is finest near zero, where the rarest tokens are drawn.
constexpr float open_uniform(unsigned bits) {
  constexpr float kBelowOne = 1 - 0x1p-24F;
  const float uniform = (static_cast<float>(bits) + 0.5F) * 0x1p-32F;
  return uniform < kBelowOne ? uniform : kBelowOne;
}

}  // namespace stretto::abi::sampling
