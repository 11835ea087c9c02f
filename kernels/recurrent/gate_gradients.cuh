// The last step of the gradients kernel: one warp turns a head's sums into the gradients of its gates.
//
// The log decay of token t scales each path from before t to t or later. So its gradient adds up just those
// paths, and no terms that would cancel, such as a token's weight on its own output.
#pragma once

#include "kernels/common/view.cuh"
#include "kernels/recurrent/fragments.cuh"

namespace stretto::device::recurrent {

/// The sum of `value` over the lanes before this one, or else over those after it.
template <bool kBefore>
STRETTO_DEVICE float sum_over_other_lanes(float value) {
  const auto from = [](float own, int distance) {
    const float other =
        kBefore ? __shfl_up_sync(kAllLanes, own, distance) : __shfl_down_sync(kAllLanes, own, distance);
    return (kBefore ? lane_index() : abi::kWarpLanes - 1 - lane_index()) >= distance ? other : 0.0F;
  };
#pragma unroll
  for (int distance = 1; distance < abi::kWarpLanes; distance *= 2) value += from(value, distance);
  return from(value, 1);
}

/// A lane takes two adjacent rows.
template <int kRank = 1, class AnyGates, int kReaders>
STRETTO_DEVICE void store_gate_gradients(const GateViews& gradients, bool has_own_beta, const AnyGates& gates,
                                         const HeadSums<kReaders>& sums, const Chunk& chunk, int head) {
  const auto store_first = [&](const abi::View& view, int row, float value) {
    if (view.data != nullptr && row < chunk.tokens() && row % kRank == 0)
      store_element(view, view.offset(chunk.span.batch, (chunk.first + row) / kRank, head), value);
  };
  // It stores the sum over each token's rows.
  const auto store = [&](const abi::View& view, const float(&values)[2]) {
    if constexpr (kRank > 1) {
      store_first(view, 2 * lane_index(), combine_lanes<Combine::Sum, 1, kRank / 2>(values[0] + values[1]));
    } else {
      for (int i = 0; i < 2; ++i) store_first(view, 2 * lane_index() + i, values[i]);
    }
  };
  float of_beta[2];
  float from_state[2] = {};
  float leaving[2] = {};  // What starts at a token, less what ends there.
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i;
    float to_tokens = 0;
#pragma unroll
    for (int index = 0; index < kReaders; ++index) {
      const auto& reader = sums.readers[index];
      from_state[i] += reader.from_state[token];
      leaving[i] -= reader.from_tokens[token];
#pragma unroll
      for (int warp = 0; warp < kGroupWarps; ++warp) to_tokens += reader.to_tokens[warp][token];
    }
    if constexpr (requires { gates.key_norm; }) to_tokens *= gates.key_norm[token];
    const float to_later = to_tokens + sums.to_state[token];
    leaving[i] += gates.beta[token] * to_later;
    of_beta[i] = has_own_beta ? to_later : to_later + sums.own_beta[token];
  }
  const int first = 2 * lane_index();
  store(gradients.beta, of_beta);
  store(gradients.own_beta, {sums.own_beta[first], sums.own_beta[first + 1]});
  store(gradients.skip, {sums.skip[first], sums.skip[first + 1]});
  float past_chunk = 0;
#pragma unroll
  for (const float part : sums.past_chunk) past_chunk += part;
  const float both = past_chunk * exp2f(gates.exponent[kChunkTokens - 1]) +
                     sum_over_other_lanes<true>(leaving[0] + leaving[1]) +
                     sum_over_other_lanes<false>(from_state[0] + from_state[1]) + from_state[1];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i;
    const float gradient = both + (i == 0 ? from_state[0] : leaving[0]);
    store_first(gradients.log_decay, token, gates.is_clamped[token] ? 0.0F : gradient);
  }
}

}  // namespace stretto::device::recurrent
