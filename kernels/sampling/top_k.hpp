// Lists the largest logits of one row in falling order. Host and device code share this file.
//
// The GEMM has found the largest logit of each block of columns. Each step takes the best of the blocks'
// candidates, and reads only that block again for its next one. So most logits are never read.
#pragma once

#include "kernels/sampling/ranks.hpp"

namespace stretto::abi::sampling {

/// `Team` has the `for_each` and `max` that sampler.hpp describes.
template <class Team>
constexpr void list_top_k(const TopK& params, Index row) {
  const float* const raw = params.raw.row(row);
  Bits* const candidates = params.candidates + row * params.blocks;
  Team::for_each(params.blocks, [&](int block) {
    candidates[block] =
        rank_of(params.largest.at(row, block), static_cast<int>(params.first_largest.at(row, block)));
  });
  for (int place = 0; place < params.k; ++place) {
    const Bits best = Team::max(params.blocks, [&](int block) { return candidates[block]; });
    const int token = token_in(best);
    const int block = token / params.block_tokens;
    const int first = block * params.block_tokens;
    const int left = params.vocabulary - first;
    const Bits next = Team::max(left < params.block_tokens ? left : params.block_tokens, [&](int offset) {
      const Bits rank = rank_of(raw[first + offset], first + offset);
      return rank < best ? rank : 0;
    });
    Team::for_each(1, [&](int /*first*/) {
      candidates[block] = next;
      params.tokens[place * params.tokens_pitch + row] = token;
      params.raw_of_tokens.row(place)[row] = raw[token];
    });
  }
}

}  // namespace stretto::abi::sampling
